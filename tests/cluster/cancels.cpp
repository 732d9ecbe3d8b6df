// Random programs with slow tasks and cancels: what has succeeded has the serial result.
#include "common.hpp"
#include "program.hpp"

using namespace test;

namespace {

constexpr size_t WORDS = 24, TASKS = 60;

void run(Handle worker, uint64_t *words, uint32_t hosts, uint64_t seed) {
    std::snprintf(context, sizeof context, "seed %llu", (unsigned long long)seed);
    Random random{seed};
    std::vector<uint64_t> model(words, words + WORDS);
    std::vector<std::vector<DistArg>> uses;
    std::vector<DistTaskId> ids;
    for (uint64_t salt = 0; salt < TASKS; salt++) {
        const uint32_t pause = random.percent(8) ? 7000 : 0;
        Task task(random.percent(30) ? SUB : THREAD, {}, [salt, pause](Call call) {
            if (pause) sleep_us(pause);
            compute(call->args, call->num_args, salt);
        });
        for (uint32_t left = random.between(1, 3); left; left--) {
            const DistAccess access = random.percent(50) ? DIST_IN : random.percent(70) ? DIST_OUT : DIST_INOUT;
            task.args.push_back(tile(words + random.below(WORDS - 1), 8 * random.between(1, 2), 0, 0, access));
        }
        if (random.percent(50)) task.on(hosts - 1 - random.below(2));
        ids.push_back(worker.submit(task));
        uses.push_back(task.args);
        if (random.percent(10)) sleep_us(300);
        if (!random.percent(6)) continue;
        const DistTaskId victim = ids[salt - random.below(std::min<uint32_t>(salt + 1, 6))];
        CHECK_OK(dist_worker_cancel(worker, victim));
        if (random.percent(50)) CHECK(worker.wait(victim) != DIST_NOT_READY);
    }
    bool is_poison[WORDS] = {};
    for (uint64_t salt = 0; salt < TASKS; salt++) {
        const DistStatus status = worker.wait(ids[salt]);
        if (status != DIST_CANCELLED) CHECK_OK(status);
        for (bool is_output : {false, true})
            for (const DistArg &it : uses[salt])
                for (size_t at = static_cast<uint64_t *>(it.ptr) - words, end = at + it.bytes / 8; at < end; at++) {
                    if (!is_output && it.access != DIST_OUT) CHECK(!is_poison[at] || status == DIST_CANCELLED);
                    if (is_output && it.access != DIST_IN) is_poison[at] = status != DIST_OK;
                }
        for (DistArg &it : uses[salt]) it.ptr = &model[static_cast<uint64_t *>(it.ptr) - words];
        if (status == DIST_OK) compute(uses[salt].data(), uses[salt].size(), salt);
    }
    CHECK(worker.drain() != DIST_NOT_READY);
    for (size_t at = 0; at < WORDS; at++)
        if (!is_poison[at]) CHECK_EQ(words[at], model[at]);
}

void run_at_each_level(uint64_t count) {
    for (int level : {4, 5, 6}) {
        Worker worker(pod(4, 1, 1, 0, level).set(&Config::flags, 0), UNSTARTED);
        if (has_served(worker)) continue;
        uint64_t *words = worker.alloc<uint64_t>(WORDS);
        for (uint64_t seed = 0; seed < count; seed++) run(worker, words, 4, 100000 * level + seed);
    }
}

}  // namespace

HOSTS_CASE(leave_the_serial_result) {
    if (on_hosts(are_ranks, 4)) run_at_each_level(12);
}

FULL_CASE(leave_the_serial_result_of_many_programs) {
    if (on_ranks(4)) run_at_each_level(500);
}
