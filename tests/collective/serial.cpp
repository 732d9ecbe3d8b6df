// Each kind of rank gives the serial result, bit for bit.
#include <sys/mman.h>

#include "play.hpp"

static void in_groups(DistWorkerType type, uint64_t seed) {
    Worker w(pool(type, 5));
    auto *rooms = w.alloc<unsigned char>(5 * ROOM);
    for (uint32_t ranks = 1; ranks <= 5; ranks++)
        CHECK_OK(w.run(Task(type, {inout(rooms, 5 * ROOM)}, [=](Call call) {
            play(comm_of(call), call->rank, ranks, seed, rooms + call->rank * ROOM);
        }).group(ranks)));
}

static void by_name(uint64_t seed) {
    std::string name = unique_name();
    for (uint32_t ranks = 1; ranks <= 5; ranks++) {
        std::vector<pid_t> pids;
        for (uint32_t rank = 0; rank < ranks; rank++)
            pids.push_back(in_process([=] {
                DistComm *comm = join(name, rank, ranks);
                play(comm, rank, ranks, seed);
                dist_comm_destroy(comm);
            }));
        for (pid_t pid : pids) await_success(pid);
    }
}

CASE(groups_of_threads) { in_groups(THREAD, 1); }
CASE(groups_of_chips) { in_groups(CHIP, 2); }
CASE(unrelated_processes) { by_name(3); }

FULL_CASE(more_seeds) {
    for (uint64_t seed = 4; seed < 11; seed++) by_name(seed), in_groups(THREAD, seed), in_groups(SUB, seed);
}

TYPED_CASE(a_stream_of_groups_never_mixes_their_data) {
    Worker w(pool(type, 4));
    for (int task = 0; task < 400; task++)
        w.submit(Task(type, {}, [=](Call call) {
            for (int round = 0; round < task % 3; round++) {
                int value = task + round, size = call->group_size;
                CHECK_OK(run(comm_of(call), collective(DIST_ALL_REDUCE, DIST_INT32, 1, &value, &value)));
                CHECK_EQ(value, size * (task + round));
            }
        }).group(2 + task % 5 / 2));
    CHECK_OK(w.drain());
}

CASE(spawned_children_whose_writes_are_checked) {
    Worker w(pool(SUB, 3).set(&DistWorkerConfig::flags, DIST_CONFIG_SPAWN | DIST_CONFIG_CHECK_WRITES), UNSTARTED);
    int32_t callable = 0, sums[3] = {};
    CHECK_OK(dist_worker_register_symbol(w, SPAWNED, "sum_ranks", &callable));
    w.init();
    CHECK_OK(w.run(Task(SUB, callable, {out(sums, 3)}).group(3)));
    CHECK(sums[0] == 6 && sums[1] == 6 && sums[2] == 6);
}

FULL_CASE(more_than_two_to_the_31_elements) {
    constexpr size_t COUNT = (size_t(1) << 31) + 4099;
    for (DistWorkerType kind : {THREAD, SUB}) {
        Worker w(pool(kind, 2));
        DistTaskId task = w.submit(Task(kind, {}, [](Call call) {
            // Only the root's pages are written, so only those take memory.
            auto *bytes = static_cast<unsigned char *>(
                mmap(nullptr, COUNT, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
            CHECK(bytes != MAP_FAILED);
            const size_t marks[] = {0, COUNT / 2, size_t(1) << 31, COUNT - 1};
            for (size_t at : marks) bytes[at] = 3 + call->rank;
            CHECK_OK(run(comm_of(call), collective(DIST_REDUCE, DIST_UINT8, COUNT, bytes, bytes), 600000));
            for (size_t at : marks) CHECK_EQ(bytes[at], call->rank ? 4 : 7);
            munmap(bytes, COUNT);
        }).group(2));
        CHECK_OK(dist_worker_wait(w, task, 600000));
    }
}
