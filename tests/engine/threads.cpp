// num_threads as a bound, and when a caller runs tasks itself.
#include <sched.h>

#include "common.hpp"

namespace {

/// Counts the tasks that run on the thread that made it.
struct OnCaller {
    int caller = thread_id();
    std::atomic<int> count{0};

    Task task() {
        return Task(THREAD, {}, [this](Call) {
            count += thread_id() == caller;
            sleep_us(50);
        });
    }
};

}  // namespace

CASE(num_threads_is_reached_and_never_passed) {
    for (uint32_t threads : {1, 2, 5}) {
        Worker w(Config(threads).set(&Config::window, 16));
        Count *barrier = w.alloc<Count>();
        for (uint32_t i = 0; i < threads; i++) w.submit(meeting(THREAD, barrier, threads));
        CHECK_OK(w.drain());

        Peak *peak = w.alloc<Peak>();
        auto *index_taken = w.alloc<std::atomic<bool>>(threads);
        Task task(THREAD, {}, [=](Call call) {
            peak->enter();
            CHECK(call->worker_index < threads && !index_taken[call->worker_index].exchange(true));
            sleep_us(50);
            index_taken[call->worker_index] = false;
            peak->leave();
        });
        auto caller = [&, task] {
            for (int i = 1; i <= 200; i++) {
                DistTaskId id = w.submit(task);
                if (i % 20 == 0) CHECK_OK(dist_worker_wait(w, id, 0));
            }
            CHECK_OK(dist_worker_drain(w));
        };
        { Thread a(caller), b(caller), c(caller); }
        CHECK(peak->most <= int(threads));
    }
}

CASE(pinned_tasks_and_groups_count_against_num_threads) {
    Worker w(Config(2).set(&Config::window, 8));
    Peak *peak = w.alloc<Peak>();
    for (uint32_t i = 0; i < 600; i++) {
        Task task(THREAD, {}, [=](Call) { peak->enter(), sleep_us(50), peak->leave(); });
        w.submit(i % 5 == 0 ? task.pin(i % 2) : i % 17 == 0 ? task.group(2) : task);
    }
    CHECK_OK(dist_worker_drain(w));
    CHECK_EQ(peak->most, 2);
}

CASE(the_default_is_the_cpus_that_the_process_may_use) {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    CHECK_EQ(sched_setaffinity(0, sizeof one, &one), 0);
    Worker w(Config(0));
    Peak *peak = w.alloc<Peak>();
    for (int i = 0; i < 50; i++) w.submit(Task(THREAD, {}, [=](Call) { peak->enter(), sleep_us(200), peak->leave(); }));
    CHECK_OK(dist_worker_drain(w));
    CHECK_EQ(peak->most, 1);
}

CASE(submit_poll_and_timed_waits_run_no_task) {
    Worker w(Config(2));
    OnCaller ran;
    DistTaskId last = 0;
    for (int i = 0; i < 300; i++) w.poll(last = w.submit(ran.task()));
    CHECK_OK(w.wait(last));
    for (int i = 0; i < 300; i++) w.submit(ran.task());
    CHECK_OK(w.drain());
    CHECK_EQ(ran.count, 0);
}

CASE(an_untimed_wait_helps) {
    Worker w(Config(2));
    OnCaller ran;
    EVENTUALLY([&] {
        for (int i = 0; i < 50; i++) w.submit(ran.task());
        CHECK_OK(dist_worker_drain(w));
        return ran.count > 0;
    }());
}

CASE(no_helping_keeps_every_task_off_the_caller) {
    Worker w(Config(2).set(&Config::flags, DIST_CONFIG_NO_HELPING).set(&Config::window, 4));
    OnCaller ran;
    for (int i = 1; i <= 500; i++) {
        DistTaskId id = w.submit(ran.task());
        if (i % 10 == 0) CHECK_OK(dist_worker_wait(w, id, 0));
        if (i % 25 == 0) CHECK_OK(dist_worker_drain(w));
    }
    CHECK_EQ(ran.count, 0);
}

CASE(a_caller_that_has_helped_leaves_every_thread_usable) {
    Worker w(Config(3));
    OnCaller ran;
    for (int round = 0; round < 20; round++) {
        DistTaskId middle = 0;
        for (int i = 0; i < 30; i++)
            if (DistTaskId id = w.submit(ran.task()); i == 10) middle = id;
        CHECK_OK(dist_worker_wait(w, middle, 0));
        Count *barrier = w.alloc<Count>();
        for (int i = 0; i < 3; i++) w.submit(meeting(THREAD, barrier, 3));
        barrier->await(3);
    }
}

CASE(a_thread_has_the_stack_that_was_asked_for) {
    Worker w(Config(1).set(&Config::thread_stack_bytes, 32 << 20));
    CHECK_OK(w.run(Task(THREAD, {}, [](Call) {
        volatile char large[24 << 20];
        for (size_t i = sizeof large; i > 0; i -= 4096) large[i - 1] = 1;
        CHECK_EQ(large[4095], 1);
    })));
}

CASE(a_stream_with_a_priority_keeps_its_order_and_its_failures) {
    Worker w(Config(1));
    Gate *gate = w.gate();
    int *digits = w.alloc(), *count = w.alloc(), *lost = w.alloc();
    w.submit(gated(THREAD, gate));
    gate->await();
    w.submit(append(THREAD, digits, 1));
    w.submit(failing(THREAD, {out(lost)}));
    for (int i = 0; i < 500; i++) w.submit(increment(THREAD, count).priority(3));
    // Each of these comes up before the task that it follows.
    for (int digit : {2, 3, 4}) w.submit(append(THREAD, digits, digit).priority(3));
    DistTaskId reader = w.submit(increment(THREAD, lost).priority(3));
    gate->open();
    CHECK_ERROR(w.wait(reader), DIST_CANCELLED, "boom");
    CHECK_STATUS(w.drain(), DIST_TASK_FAILED);
    CHECK_EQ(*digits, 1234);
    CHECK_EQ(*count, 500);
    CHECK_EQ(*lost, 0);
}
