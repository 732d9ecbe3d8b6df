// Single-slot mailboxes, against a parent and a child that are written here from the offsets.
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <atomic>

#include "common.hpp"

namespace {

enum { IDLE, READY, DONE, SHUTDOWN };

template <class T> T *shared(size_t bytes = 4096) {
    return (T *)mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
}

struct Slot : DistMailbox {
    explicit Slot(DistWorkerType type) : DistMailbox{sizeof(DistMailbox), shared<void>(), type, 0, 0} {}
    std::atomic<int> &field(size_t offset) const { return at<std::atomic<int>>(memory, offset); }
    std::atomic<int> &error() const { return field(worker_type == CHIP ? 4 : 24); }

    template <class Body> void fork_child(Body body) {
        int pid = fork();
        if (pid == 0) prctl(PR_SET_PDEATHSIG, SIGKILL), _exit(body());
        peer_pid = pid;
    }
    int reap() const {
        int status = -1;
        waitpid(peer_pid, &status, 0);
        return WEXITSTATUS(status);
    }

    /// A foreign child, which answers with what `run` gives.
    template <class Run> void fork_foreign(Run run) {
        fork_child([&] {
            for (; field(0) != SHUTDOWN; usleep(100))
                if (field(0) == READY) error() = run(*this), field(0) = DONE;
            return 0;
        });
    }

    /// As a foreign parent.
    int ask() const {
        field(0) = READY;
        EVENTUALLY(field(0) == DONE);
        field(0) = IDLE;
        return error();
    }

    void serve(const Config &config, DistTaskFn function = [](Call) { return 1; }, void *user = nullptr) {
        fork_child([&] {
            Worker w(config, UNSTARTED);
            w.add("function", function, user);
            return dist_worker_serve_mailbox(w, this);
        });
    }
};

DistStatus submit_sub(Handle w, int32_t id, const Task &options = Task(SUB), size_t members = 1) {
    DistWorkerPayload payloads[3] = {};
    for (auto &payload : payloads) payload.callable_id = id;
    return dist_worker_submit_payloads(w, options.get(), payloads, members, nullptr);
}

}  // namespace

CASE(a_foreign_parent_drives_our_sub_worker) {
    Slot slot(SUB);
    int *calls = shared<int>();
    slot.serve(Config(), [](Call call) -> int32_t { return ++*(int *)call->user == 2; }, calls);
    slot.field(4) = 1;
    CHECK_EQ(slot.ask(), 0);
    CHECK_EQ(slot.ask(), 2);
    slot.field(4) = 2;
    CHECK_EQ(slot.ask(), 1);
    slot.field(0) = SHUTDOWN;
    CHECK(slot.reap() == DIST_OK && *calls == 2);
}

CASE(a_foreign_parent_drives_our_chip) {
    Slot slot(CHIP);
    float *data = shared<float>();
    ChipJob job = ChipJob(callable("chain")).tensor(data, 1).tensor(data + 1, 1).scalar(4);
    slot.serve(level_2());
    CHECK_EQ(slot.ask(), 1);
    data[0] = 3;
    at<const void *>(slot.memory, 8) = job.blob.data();
    at<DistChipArgs>(slot.memory, 64) = job.args;
    CHECK(slot.ask() == 0 && data[1] == 12);
    slot.field(0) = SHUTDOWN;
    CHECK_EQ(slot.reap(), DIST_OK);
}

CASE(a_chip_that_cannot_start_says_so) {
    Slot slot(CHIP);
    slot.serve(level_2().set(&Config::platform, &*"a5sim").set(&Config::pto_root, &*FIXTURES));
    CHECK(slot.reap() == DIST_UNSUPPORTED && slot.error() == 99 && slot.field(0) == IDLE);
    DistChipProcess *process = nullptr;
    CHECK_OK(dist_chip_process_attach(&slot, &process));
    CHECK_ERROR(dist_chip_process_run(process, ChipJob("").get()), DIST_WORKER_DIED, "could not start");
    dist_chip_process_destroy(process);
}

CASE(our_child_leaves_with_its_parent) {
    Slot slot(SUB);
    slot.fork_child([] { return 0; });
    Worker w(Config(), UNSTARTED);
    CHECK_ERROR(dist_worker_serve_mailbox(w, &slot), DIST_WORKER_DIED, "has ended");
    slot.reap();
}

CASE(a_foreign_chip_is_given_the_payload) {
    Slot slot(CHIP);
    slot.fork_foreign([](Slot &slot) { return at<int>(slot.memory, 64 + 640); });
    DistChipProcess *process = nullptr;
    CHECK_OK(dist_chip_process_attach(&slot, &process));
    ChipJob job("blob");
    job.payload.block_dim = 6, job.payload.aicpu_thread_num = 2, job.payload.enable_profiling = true;
    CHECK_OK(dist_chip_process_run(process, job.scalar(0).get()));
    CHECK(at<void *>(slot.memory, 8) == job.blob.data() && slot.field(0) == IDLE && slot.field(64 + 1668) == 1);
    CHECK(slot.field(16) == 6 && slot.field(20) == 2 && slot.field(24) == 1);
    CHECK_STATUS(dist_chip_process_run(process, ChipJob("").scalar(1).get()), DIST_TASK_FAILED);
    job.get()->args = (void *)64;
    CHECK_ERROR(dist_chip_process_run(process, &job.payload), DIST_INVALID_ARGUMENT, "`args` is");
    kill(slot.peer_pid, SIGKILL);
    CHECK_ERROR(dist_chip_process_run(process, job.get()), DIST_WORKER_DIED, "has ended");
    dist_chip_process_destroy(process);
    slot.reap();
}

CASE(the_scheduler_drives_foreign_children) {
    auto *counts = shared<std::atomic<int>>();
    Slot slots[] = {Slot(SUB), Slot(SUB)};
    Worker w(Config(1), UNSTARTED);
    for (Slot &slot : slots) {
        // Callable 100 meets another member; 0 to 99 have to come in order.
        slot.fork_foreign([&](Slot &slot) {
            if (slot.field(4) != 100) return counts[0]++ == slot.field(4) ? 0 : 2;
            for (counts[1]++; counts[1] < 2;) usleep(100);
            return 0;
        });
        CHECK_OK(dist_worker_add_mailbox(w, &slot));
    }
    w.init();
    int token = 0;
    for (int id = 0; id < 100; id++) CHECK_OK(submit_sub(w, id, Task(SUB, 0, {inout(&token)})));
    CHECK_OK(submit_sub(w, 100, Task(SUB), 2));
    CHECK_ERROR(submit_sub(w, 100, Task(SUB), 3), DIST_INVALID_ARGUMENT, "has 2");
    CHECK_OK(w.drain());
    for (int id : {7, 8}) CHECK_OK(submit_sub(w, id, Task(SUB, 0, {inout(&token)}).pin(1)));
    CHECK_ERROR(w.drain(), DIST_TASK_FAILED, "sub worker 1: callable 7 failed");
    CHECK_EQ(counts[0], 101);
    for (Slot &slot : slots) CHECK_OK(dist_mailbox_shutdown(&slot)), CHECK_EQ(slot.reap(), 0);
}

CASE(a_silent_child_holds_up_nothing_else) {
    Slot silent(SUB);
    Worker w(Config(1), UNSTARTED);
    int32_t seen = 0;
    CHECK_OK(dist_worker_add_mailbox(w, &silent));
    auto note = [](Call call) { return *(int32_t *)call->user = ((DistWorkerPayload *)call->params)->callable_id, 0; };
    CHECK_OK(dist_worker_add_executor(w, DIST_WORKER_DIST, note, &seen));
    w.init();
    CHECK_ERROR(dist_worker_add_mailbox(w, &silent), DIST_INVALID_ARGUMENT, "before init");
    for (int i = 0; i < 3; i++) CHECK_OK(submit_sub(w, 0, Task(SUB).timeout(50)));
    CHECK_OK(submit_sub(w, 9, Task(DIST_WORKER_DIST)));
    CHECK_STATUS(w.drain(), DIST_TIMEOUT);
    CHECK_EQ(seen, 9);
    CHECK_OK(submit_sub(w, 0));
}

CASE(executors_are_asked_to_stop_when_a_member_fails) {
    Worker w(Config(1), UNSTARTED);
    Count started;
    auto member = [](Call call) {
        static_cast<Count *>(call->user)->meet(2);
        if (call->rank == 0) return dist_call_fail(call, "boom");
        EVENTUALLY(dist_call_should_stop(call));
        return 0;
    };
    for (int i = 0; i < 2; i++) CHECK_OK(dist_worker_add_executor(w, CHIP, member, &started));
    w.init();
    DistWorkerPayload payloads[2] = {};
    CHECK_OK(dist_worker_submit_payloads(w, Task(CHIP).get(), payloads, 2, nullptr));
    CHECK_ERROR(w.drain(), DIST_TASK_FAILED, "boom");
}

CASE(a_failed_member_does_not_wait_for_a_foreign_peer) {
    Gate *gate = shared<Gate>();
    Slot slots[] = {Slot(SUB), Slot(SUB)};
    Worker w(Config(1), UNSTARTED);
    // Callable 0 holds the first child at the gate, and fails in the second.
    slots[0].fork_foreign([=](Slot &slot) { return slot.field(4) == 0 ? gate->pass(), 0 : 0; });
    slots[1].fork_foreign([=](Slot &slot) { return slot.field(4) == 0 ? gate->await(), 2 : 0; });
    for (Slot &slot : slots) CHECK_OK(dist_worker_add_mailbox(w, &slot));
    w.init();
    CHECK_OK(submit_sub(w, 0, Task(SUB), 2));
    CHECK_ERROR(w.drain(), DIST_TASK_FAILED, "sub worker 1: callable 0 failed");
    // No task is given to the child that is still busy.
    for (int i = 0; i < 8; i++) CHECK_OK(submit_sub(w, 1));
    CHECK_OK(w.drain());
    gate->open();
    CHECK_OK(submit_sub(w, 1, Task(SUB), 2));
    CHECK_OK(w.drain());
    for (Slot &slot : slots) CHECK_OK(dist_mailbox_shutdown(&slot)), CHECK_EQ(slot.reap(), 0);
}

CASE(payloads_wait_for_an_executor_by_priority) {
    Worker w(Config(1), UNSTARTED);
    static Gate gate;
    static int order;
    auto note = [](Call call) { return gate.pass(), order = 10 * order + ((DistWorkerPayload *)call->params)->callable_id, 0; };
    CHECK_OK(dist_worker_add_executor(w, SUB, note, nullptr));
    w.init();
    CHECK_OK(submit_sub(w, 9));
    gate.await();
    for (int priority : {2, 4, 1, 3}) {
        CHECK_OK(submit_sub(w, priority, Task(SUB).priority(priority)));
        // The only thread hands the payload on before it runs this.
        CHECK_OK(w.run(nop(THREAD).priority(-1)));
    }
    gate.open();
    CHECK_OK(w.drain());
    CHECK_EQ(order, 94321);
}

CASE(bad_mailboxes_are_refused) {
    Worker w(pool(SUB, 1), UNSTARTED);
    Slot slot(SUB);
    CHECK_ERROR(dist_worker_add_mailbox(w, &slot), DIST_INVALID_ARGUMENT, "its own sub workers");
    slot.args_bytes = 4033;
    CHECK_ERROR(dist_mailbox_shutdown(&slot), DIST_INVALID_ARGUMENT, "4032");
    slot.memory = nullptr;
    CHECK_ERROR(dist_mailbox_shutdown(&slot), DIST_INVALID_ARGUMENT, "256 bytes");
}
