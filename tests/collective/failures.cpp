// Where other libraries hang: ranks that disagree, and ranks that are missing, dead or stopped.
#include <sys/mman.h>
#include <sys/resource.h>

#include <fstream>
#include <sstream>
#include <thread>

#include "common.hpp"

TYPED_CASE(every_rank_is_told_of_a_disagreement) {
    Worker w(pool(type, 3));
    CHECK_OK(w.run(Task(type, {}, [](Call call) {
        static thread_local float x[30000], y[30000];
        DistComm *comm = comm_of(call);
        auto differ = [&](auto field, auto value, const char *text) {
            DistCollective reduce = collective(DIST_REDUCE, DIST_FLOAT32, 4, x, y);
            if (call->rank == 2) reduce.*field = value;
            CHECK_ERROR(run(comm, reduce), DIST_INVALID_ARGUMENT, text);
        };
        differ(&DistCollective::pattern, DIST_ALL_GATHER, "collective: rank 0 has reduce and rank 2 has all-gather");
        differ(&DistCollective::count, 30000, "count: rank 0 has 4 and rank 2 has 30000");
        differ(&DistCollective::count, 0, "count: rank 0 has 4 and rank 2 has 0");
        differ(&DistCollective::dtype, DIST_INT32, "data type: rank 0 has float32 and rank 2 has int32");
        differ(&DistCollective::op, DIST_OP_MAX, "operation: rank 0 has sum and rank 2 has max");
        differ(&DistCollective::root, 1, "root: rank 0 has 0 and rank 2 has 1");

        DistPart parts[] = {{0, 1}, {1, call->rank == 2 ? 5u : 1u}, {6, 1}};
        DistCollective gather = collective(DIST_ALL_GATHER, DIST_FLOAT32, 1, x, y);
        gather.recv_parts = parts;
        CHECK_ERROR(run(comm, gather), DIST_INVALID_ARGUMENT, "rank 1 sends 1 to rank 2, which expects 5");

        DistTransfer message = transfer(x, call->rank ? 7u : 30000u, DIST_FLOAT32, 1 - call->rank, call->rank == 0);
        if (call->rank < 2) {
            CHECK_ERROR(dist_comm_exchange(comm, &message, 1, nullptr), DIST_INVALID_ARGUMENT,
                        "rank 0 sends 30000 of float32 and rank 1 expects 7 of float32");
            message.count = 1, x[0] = call->rank ? 0 : 5;
            CHECK_OK(dist_comm_exchange(comm, &message, 1, nullptr));
            CHECK(x[0] == 5);
        }
        CHECK_OK(barrier(comm));
    }).group(3)));
}

CASE(bad_calls_are_refused) {
    DistComm *comm = join("alone", 0, 1), *none = comm;
    int x = 0;
    DistPart part{0, 1};
    DistCollective call = collective(DIST_BROADCAST, DIST_INT32, 1, &x, &x);
    auto with = [&](auto field, auto value) {
        DistCollective changed = call;
        return changed.*field = value, run(comm, changed);
    };
    CHECK_ERROR(with(&DistCollective::pattern, 8), DIST_INVALID_ARGUMENT, "no DistPattern");
    CHECK_ERROR(with(&DistCollective::dtype, -1), DIST_INVALID_ARGUMENT, "no DistDataType");
    CHECK_ERROR(with(&DistCollective::op, 4), DIST_INVALID_ARGUMENT, "no DistReduceOp");
    CHECK_ERROR(with(&DistCollective::root, 1), DIST_INVALID_ARGUMENT, "`root` is 1");
    CHECK_ERROR(with(&DistCollective::count, UINT64_MAX), DIST_INVALID_ARGUMENT, "limit");
    CHECK_ERROR(with(&DistCollective::recv, nullptr), DIST_INVALID_ARGUMENT, "`recv` is NULL");
    CHECK_ERROR(with(&DistCollective::send_parts, &part), DIST_INVALID_ARGUMENT, "`send_parts`");
    CHECK_ERROR(run(nullptr, call), DIST_INVALID_ARGUMENT, "`comm` is NULL");
    DistTransfer message = transfer(&x, 1, DIST_INT32, 0, true);
    CHECK_ERROR(dist_comm_exchange(comm, &message, 1, nullptr), DIST_INVALID_ARGUMENT, "sends itself");
    message.peer = 1;
    CHECK_ERROR(dist_comm_exchange(comm, &message, 1, nullptr), DIST_INVALID_ARGUMENT, "`peer` is 1");
    message.reserved = 1;
    CHECK_ERROR(dist_comm_exchange(comm, &message, 1, nullptr), DIST_INVALID_ARGUMENT, "`reserved`");
    message.flags = 2;
    CHECK_ERROR(dist_comm_exchange(comm, &message, 1, nullptr), DIST_INVALID_ARGUMENT, "unknown bit");
    CHECK_ERROR(try_join(meeting("x", 2, 2, 1), &none), DIST_INVALID_ARGUMENT, "`rank` is 2");
    CHECK_ERROR(try_join(meeting("x", 0, DIST_MAX_RANKS + 1, 1), &none), DIST_INVALID_ARGUMENT, "limit");
    CHECK_ERROR(try_join(meeting(std::string(81, 'x').c_str(), 0, 2, 1), &none), DIST_INVALID_ARGUMENT, "limit");
    auto join_with = [&](auto field, auto value) {
        DistCommConfig config = meeting("x", 0, 1, 1);
        return config.*field = value, try_join(config, &none);
    };
    CHECK_ERROR(dist_comm_join(nullptr, &none), DIST_INVALID_ARGUMENT, "`config` is NULL");
    CHECK_ERROR(join_with(&DistCommConfig::size, 0), DIST_INVALID_ARGUMENT, "size");
    CHECK_ERROR(join_with(&DistCommConfig::name, nullptr), DIST_INVALID_ARGUMENT, "`name` is NULL");
    CHECK_ERROR(join_with(&DistCommConfig::flags, 2), DIST_INVALID_ARGUMENT, "unknown bit");
    CHECK_ERROR(join_with(&DistCommConfig::mpi_comm, 1), DIST_INVALID_ARGUMENT, "`mpi_comm` is set without DIST_COMM_MPI");
    CHECK_ERROR(join_with(&DistCommConfig::host_name, "a"), DIST_INVALID_ARGUMENT, "`host_name` is set without DIST_COMM_MPI");
    CHECK(!none);
    dist_comm_destroy(comm);
}

static Task waits_for_rank_1(DistWorkerType type, int32_t (*other)(Call)) {
    return Task(type, {}, [=](Call call) {
        if (call->rank == 1) return other(call);
        return barrier(comm_of(call)) ? dist_call_fail(call, dist_last_error()) : 0;
    }).group(3);
}

TYPED_CASE(a_member_that_returns_or_fails_is_named) {
    Worker w(pool(type, 3));
    CHECK_ERROR(w.run(waits_for_rank_1(type, [](Call) { return 0; })), DIST_TASK_FAILED, "rank 1 has left");
    CHECK_ERROR(w.run(waits_for_rank_1(type, [](Call call) { return dist_call_fail(call, "boom"); })), DIST_TASK_FAILED, "boom");
    if (type != THREAD)
        CHECK_ERROR(w.run(waits_for_rank_1(type, [](Call) { return raise(SIGKILL); })), DIST_WORKER_DIED, "SIGKILL");
    CHECK_OK(w.run(waits_for_rank_1(type, [](Call call) { return int32_t(barrier(comm_of(call))); })));
}

TYPED_CASE(a_late_member_is_named_to_all_and_waited_for_asleep) {
    Worker w(pool(type, 3));
    Count *given_up = w.alloc<Count>();
    CHECK_OK(w.run(Task(type, {}, [=](Call call) {
        static thread_local char bytes[100000];
        DistCollective sum = collective(DIST_ALL_REDUCE, DIST_INT8, sizeof bytes, bytes, bytes);
        if (call->rank == 2) given_up->meet(3);
        rusage before, after;
        getrusage(RUSAGE_THREAD, &before);
        CHECK_ERROR(run(comm_of(call), sum, call->rank ? PATIENCE_MS : 200), DIST_TIMEOUT,
                    "rank 0 has waited 200 ms in its all-reduce for rank");
        getrusage(RUSAGE_THREAD, &after);
        CHECK_CONTAINS(dist_last_error(), "rank 2");
        if (call->rank == 0) CHECK(after.ru_nvcsw > before.ru_nvcsw);
        CHECK_ERROR(barrier(comm_of(call)), DIST_TIMEOUT, "the communicator is broken");
        if (call->rank != 2) given_up->meet(3);
    }).group(3)));
}

/// Rank 1 gives up and returns as if nothing had happened. Rank 0 is held up in the middle of the same
/// call, by a fault on its buffer, while the next group runs on rank 1's worker.
CASE(a_late_member_never_reads_the_next_groups_data) {
    static int64_t *page;
    for (bool is_message : {false, true}) for (bool comes_in_time : {false, true}) {
        Worker w(pool(SUB, 3));
        Count *given_up = w.alloc<Count>();
        auto call_with = [=](Call call, int64_t own, int64_t *got, uint64_t ms) {
            if (!is_message) return run(comm_of(call), collective(DIST_ALL_GATHER, DIST_INT64, 1, &own, got), ms);
            const bool is_send = call->worker_index == 1;
            return exchange(comm_of(call), {transfer(is_send ? &own : got + 1, 1, DIST_INT64, 1 - call->rank, is_send)}, ms);
        };
        auto first = w.submit(Task(SUB, {}, [=](Call call) {
            int64_t got[2];
            if (call->rank == 1) {
                call_with(call, 101, got, comes_in_time ? 100 : 10);
                given_up->add();
                return;
            }
            page = static_cast<int64_t *>(mmap(nullptr, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
            signal(SIGSEGV, [](int) { sleep_ms(250), mprotect(page, 4096, PROT_READ | PROT_WRITE); });
            if (!comes_in_time) given_up->await(1);
            const DistStatus status = call_with(call, 100, page, PATIENCE_MS);
            if (!comes_in_time) CHECK(status == DIST_TIMEOUT || status == DIST_WORKER_DIED);
            if (status == DIST_OK) CHECK_EQ(page[1], 101);
        }).group(2).pin(0));
        CHECK_OK(w.run(Task(SUB, {}, [=](Call call) {
            int64_t got[2];
            CHECK_OK(call_with(call, 900, got, PATIENCE_MS));
        }).group(2).pin(1)));
        CHECK_OK(dist_worker_wait(w, first, PATIENCE_MS));
    }
}

CASE(a_dead_or_stopped_process_is_named) {
    std::string name = unique_name();
    for (int signal : {SIGKILL, SIGSTOP}) {
        pid_t pid = in_process([&] { join(name, 1, 2), raise(signal); });
        DistComm *comm = join(name, 0, 2);
        siginfo_t info;
        CHECK_EQ(waitid(P_PID, pid, &info, WEXITED | WSTOPPED | WNOWAIT), 0);
        std::string who = "rank 1 (pid " + std::to_string(pid) + (signal == SIGKILL ? ") died" : ", stopped");
        CHECK_ERROR(barrier(comm, signal == SIGKILL ? PATIENCE_MS : 50), signal == SIGKILL ? DIST_WORKER_DIED : DIST_TIMEOUT,
                    who.c_str());
        kill(pid, SIGKILL), waitpid(pid, nullptr, 0);
        dist_comm_destroy(comm);
    }
}

CASE(a_call_behind_another_threads_heeds_its_timeout_and_its_stop) {
    for (DistStatus status : {DIST_TIMEOUT, DIST_CANCELLED}) {
        DistComm *idle = nullptr;
        std::thread other([&] { idle = join(unique_name(), 1, 2); });
        DistComm *comm = join(unique_name(), 0, 2);
        other.join();

        const DistCollective call = collective(DIST_BARRIER, 0, 0);
        Count naps;
        std::thread first([&] {
            const DistCommWait wait{sizeof wait, PATIENCE_MS, [](void *naps) { return static_cast<Count *>(naps)->add(), false; }, &naps};
            CHECK_ERROR(dist_comm_run(comm, &call, &wait), status, "the communicator is broken");
        });
        naps.await(1);
        const DistCommWait wait{sizeof wait, 50, [](void *status) { return *static_cast<DistStatus *>(status) == DIST_CANCELLED; }, &status};
        CHECK_ERROR(dist_comm_run(comm, &call, &wait), status,
                    status == DIST_TIMEOUT ? "50 ms in its barrier for another thread's call" : "told to stop");
        first.join();
        dist_comm_destroy(comm), dist_comm_destroy(idle);
    }
}

static bool is_listening(const std::string &name) {
    std::stringstream sockets;
    sockets << std::ifstream("/proc/net/unix").rdbuf();
    return sockets.str().find("/" + name + "\n") != std::string::npos;
}

CASE(a_meeting_that_fails_says_why_to_all) {
    std::string name = unique_name();
    auto fails = [&](uint32_t rank, uint32_t size, uint64_t ms, DistStatus status, const char *text) {
        DistComm *comm;
        pid_t first = in_process([&] { CHECK_ERROR(try_join(meeting(name.c_str(), 1, 4, PATIENCE_MS), &comm), status, text); });
        EVENTUALLY(is_listening(name));
        CHECK_ERROR(try_join(meeting(name.c_str(), rank, size, ms), &comm), status, text);
        await_success(first);
    };
    fails(2, 4, 50, DIST_TIMEOUT, "rank 0, rank 3 did not come");
    fails(1, 4, PATIENCE_MS, DIST_INVALID_ARGUMENT, "rank 1 has come twice");
    fails(0, 3, PATIENCE_MS, DIST_INVALID_ARGUMENT, "rank 1 has 4 and rank 0 has 3");
}

CASE(a_killed_rank_leaves_nothing_and_can_be_replaced) {
    std::string name = unique_name();
    pid_t first = in_process([&] { join(name, 0, 3); });
    EVENTUALLY(is_listening(name));
    pid_t second = in_process([&] { CHECK_OK(barrier(join(name, 1, 3))); });
    kill(first, SIGKILL), waitpid(first, nullptr, 0);
    pid_t third = in_process([&] { CHECK_OK(barrier(join(name, 2, 3))); });
    DistComm *comm = join(name, 0, 3);
    CHECK_OK(barrier(comm));
    dist_comm_destroy(comm);
    await_success(second), await_success(third);
    CHECK(!is_listening(name));
}
