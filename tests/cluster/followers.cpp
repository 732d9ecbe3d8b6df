// Tasks that are sent behind their predecessors, and then recalled, cancelled or looked at.
#include "common.hpp"

using namespace test;

namespace {

/// Large enough to draw a task to the host that has it.
struct Block {
    long value, rest[4095];
};

Task set(DistArg where, long value, std::initializer_list<DistArg> more = {}) {
    Task task(THREAD, {where}, [value](Call call) { *arg<long>(call) = value; });
    task.args.insert(task.args.end(), more);
    return task;
}

Task copy(DistArg to, DistArg from) {
    return Task(THREAD, {to, from}, [](Call call) { *arg<long>(call) = *arg<long>(call, 1); });
}

/// Returns when the hosts have been sent all that they can be, and have obeyed it.
void catch_up(Handle worker) {
    for (int round = 0; round < 2; round++) info(worker, 0);
}

}  // namespace

HOSTS_CASE(a_reader_leaves_a_busy_host_though_a_writer_follows_it) {
    if (!on_hosts(are_ranks, 4)) return;
    for (int level : {4, 5}) {
        Count *runs = shared<Count>();
        Gate *gates = shared<Gate>(4);
        Worker worker(pod(4, 1, 0, 0, level).set(&Config::pod_size, 2 * (level - 4)).set(&Config::flags, 0), UNSTARTED);
        if (has_served(worker)) continue;
        Block *block = worker.alloc<Block>();
        long *words = worker.alloc<long>(2);
        for (bool waits_for_both : {false, true}) {
            Gate *gate = &gates[waits_for_both];
            worker.submit(Task(THREAD, {out(block)}, [runs](Call call) { *arg<long>(call) = 9, runs->add(); }).on(3));
            runs->await(1 + waits_for_both);
            // Their workers are all taken, with two more tasks to do.
            for (uint32_t host : {2, 3, 2, 3}) worker.submit(gated(THREAD, gate).on(host));
            const DistTaskId slow = worker.submit(until_stopped(THREAD, gate + 2, {out(&words[0])}).on(2));
            const DistTaskId reader = worker.submit(copy(out(&words[1]), in(block)));
            worker.submit((waits_for_both ? set(out(block), 10, {in(&words[0])}) : set(out(block), 10)).on(2));
            CHECK_OK(worker.wait(reader));
            CHECK_EQ(words[1], 9);
            gate->open();
            CHECK_OK(dist_worker_cancel(worker, slow));
            CHECK_STATUS(worker.drain(), DIST_CANCELLED);
            if (!waits_for_both) CHECK_EQ(block->value, 10);
        }
    }
}

HOSTS_CASE(a_cancelled_follower_gives_its_buffers_back_at_once) {
    if (!on_hosts(are_ranks, 4)) return;
    for (int level : {4, 5, 6})
        for (uint32_t host : {0, 1, 3}) {
            Gate *gate = shared<Gate>();
            Worker worker(pod(4, 2, 0, 0, level).set(&Config::flags, 0), UNSTARTED);
            if (has_served(worker)) continue;
            long *words = worker.alloc<long>(5), &link = words[0], &input = words[1], &output = words[2];
            input = 1;
            const DistTaskId first = worker.submit(until_stopped(THREAD, gate, {out(&link)}).on(host));
            const DistTaskId second = worker.submit(set(out(&output), 5, {in(&link), in(&input)}).on(host));
            catch_up(worker);
            CHECK_OK(dist_worker_cancel(worker, second));
            CHECK_STATUS(worker.wait(second), DIST_CANCELLED);
            input = 2, output = 7;
            worker.submit(copy(out(&words[3]), in(&input)).on(host));
            CHECK_OK(worker.run(copy(out(&words[4]), in(&input)).on((host + 2) % 4)));
            CHECK_OK(dist_worker_cancel(worker, first));
            CHECK_STATUS(worker.drain(), DIST_CANCELLED);
            CHECK(words[3] == 2 && words[4] == 2 && output == 7);
        }
}

CASE(an_argument_that_is_not_copied_is_ordered_after_one_that_is) {
    if (!on_ranks(2)) return;
    Gate *gate = shared<Gate>();
    Worker worker(pod(2, 2));
    long word = 0, result = 0;
    DistArg token = in(&word);
    token.flags = DIST_ARG_NO_COPY;
    worker.submit(Task(THREAD, {inout(&word)}, [gate](Call) { return gate->pass(), 1; }).on(1));
    const DistTaskId second = worker.submit(set(out(&result), 7, {token}).on(1));
    catch_up(worker);
    gate->open();
    CHECK_STATUS(worker.wait(second), DIST_CANCELLED);
    CHECK_STATUS(worker.drain(), DIST_TASK_FAILED);
}

CASE(a_callback_sees_its_result_though_a_writer_follows) {
    if (!on_ranks(2)) return;
    Gate *gate = shared<Gate>();
    Worker worker(pod(2));
    static long word, seen;
    const Task first(THREAD, {out(&word)}, [gate](Call call) { gate->pass(), *arg<long>(call) = 42; });
    worker.submit(Task(first).on(1).on_complete([](void *, DistTaskId, DistStatus, const char *) { seen = word; }, nullptr));
    worker.submit(set(inout(&word), 43).on(1));
    catch_up(worker);
    gate->open();
    CHECK_OK(worker.drain());
    CHECK(seen == 42 && word == 43);
}

CASE(a_poll_in_a_callback_does_not_pass_stale_bytes_for_results) {
    if (!on_ranks(2)) return;
    Gate *gate = shared<Gate>();
    Worker worker(pod(2));
    static long word, link;
    static DistTaskId other;
    static DistStatus status;
    other = worker.submit(set(out(&word), 42).on(1));
    worker.submit(gated(THREAD, gate, {in(&word), out(&link)}).on(1));
    gate->await();
    catch_up(worker);
    const auto look = [](void *worker, DistTaskId, DistStatus, const char *) { status = dist_worker_poll(static_cast<DistWorker *>(worker), other); };
    const DistTaskId last = worker.submit(Task(THREAD, {in(&link)}, [](Call) {}).on(0).on_complete(look, static_cast<DistWorker *>(worker)));
    CHECK_OK(dist_worker_cancel(worker, last));
    CHECK_STATUS(status, DIST_NOT_READY);
    gate->open();
    CHECK_STATUS(worker.drain(), DIST_CANCELLED);
    CHECK_EQ(word, 42);
}
