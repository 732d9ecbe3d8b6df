// Promise 3: a failure reaches the caller, and takes with it only what needed its output.
#include "common.hpp"

TYPED_CASE(the_error_names_the_callable_the_worker_and_the_cause) {
    Worker w(pool(type, 2), UNSTARTED);
    int32_t with_text = w.add("factorise", [](Call call) { return dist_call_fail(call, "pivot 3 is negative"); });
    int32_t with_code = w.add("solve", [](Call) { return -4711; });
    w.init();
    CHECK_ERROR(w.run(Task(type, with_text)), DIST_TASK_FAILED, "pivot 3 is negative");
    CHECK_ERROR(w.run(Task(type, with_code)), DIST_TASK_FAILED, "-4711");
    CHECK_CONTAINS(dist_last_error(), "solve");
    CHECK_ERROR(w.drain(), DIST_TASK_FAILED, "pivot 3 is negative");
    CHECK_CONTAINS(dist_last_error(), "factorise");
    CHECK_CONTAINS(dist_last_error(), word_for(type));
    CHECK_OK(w.drain());
}

TYPED_CASE(the_first_text_stands_and_success_drops_it) {
    Worker w(pool(type, 1));
    CHECK_OK(w.run(Task(type, {}, [](Call call) { CHECK_EQ(dist_call_fail(call, "dropped"), 1); })));
    CHECK_STATUS(w.run(Task(type, {}, [](Call call) { return dist_call_fail(call, nullptr); })), DIST_TASK_FAILED);
    CHECK(!std::strstr(dist_last_error(), "dropped"));
    CHECK_ERROR(w.run(Task(type, {}, [](Call call) {
        Thread([=] { dist_call_fail(call, "earlier"); }).join();
        return dist_call_fail(call, "later");
    })), DIST_TASK_FAILED, "earlier");
    CHECK(!std::strstr(dist_last_error(), "later"));
}

TYPED_CASE(a_long_text_is_cut_and_any_bytes_are_safe) {
    Worker w(pool(type, 1));
    CHECK_STATUS(w.run(Task(type, {}, [](Call call) {
        char text[3 * DIST_MAX_MESSAGE_BYTES] = {};
        std::memset(text, '#', sizeof text - 1);
        return dist_call_fail(call, text);
    })), DIST_TASK_FAILED);
    size_t kept = std::strspn(std::strstr(dist_last_error(), "###"), "#");
    CHECK(kept > DIST_MAX_MESSAGE_BYTES - 8 && kept <= DIST_MAX_MESSAGE_BYTES);
    CHECK_ERROR(w.run(Task(type, {}, [](Call call) { return dist_call_fail(call, "\xff%s{} caf\xc3\xa9"); })),
                DIST_TASK_FAILED, "%s{} caf\xc3\xa9");
}

TYPED_CASE(dependants_are_cancelled_and_the_others_finish) {
    Worker w(pool(type, 1));
    int *x = w.alloc(5);
    Gate *gate = w.gate();
    Count *runs = w.alloc<Count>();
    w.submit(gated(type, gate, {inout(x)}));
    DistTaskId failed = w.submit(failing(type, {inout(x), in(x + 1)}));
    DistTaskId reader = w.submit(counting(type, runs, {in(x), out(x + 2)}));
    DistTaskId indirect = w.submit(counting(type, runs, {in(x + 2)}));
    DistTaskId follower = w.submit(counting(type, runs).after(failed));
    DistTaskId after_read = w.submit(store(type, x + 1, 1));
    DistTaskId unrelated = w.submit(store(type, x + 3, 3));
    DistTaskId after_write = w.submit(store(type, x, 4));
    DistTaskId healed = w.submit(copy(type, x, x + 4));
    gate->open();
    for (DistTaskId id : {reader, indirect, follower}) CHECK_STATUS(w.wait(id), DIST_CANCELLED);
    for (DistTaskId id : {after_read, unrelated, after_write, healed}) CHECK_OK(w.wait(id));
    CHECK_ERROR(w.drain(), DIST_TASK_FAILED, "boom");
    CHECK_EQ(*runs, 0);
    CHECK(x[1] == 1 && x[3] == 3 && x[4] == 4);
}

TYPED_CASE(a_dependant_is_cancelled_however_late_it_comes) {
    Worker w(pool(type, 2).set(&Config::window, 16));
    int *x = w.alloc(2);
    DistTaskId failed = w.submit(failing(type, {out(x)}));
    for (int i = 0; i < 5000; i++) w.submit(increment(type, x + 1));
    CHECK_STATUS(w.run(nop(type, {in(x)})), DIST_CANCELLED);
    CHECK_STATUS(w.run(nop(type).after(failed)), DIST_CANCELLED);
    CHECK_ERROR(w.wait(failed), DIST_TASK_FAILED, "boom");
}

CASE(poison_is_exact_to_the_byte) {
    Worker w;
    char *bytes = w.alloc<char>(256);
    w.submit(failing(THREAD, {tile(bytes, 8, 4, 32, DIST_OUT)}));
    CHECK_OK(w.run(nop(THREAD, {tile(bytes + 8, 24, 4, 32, DIST_IN)})));
    CHECK_OK(w.run(nop(THREAD, {out(bytes, 7)})));
    CHECK_OK(w.run(nop(THREAD, {in(bytes, 7)})));
    CHECK_STATUS(w.run(nop(THREAD, {in(bytes, 8)})), DIST_CANCELLED);
}

TYPED_CASE(a_cancelled_task_still_orders_its_neighbours) {
    Worker w(pool(type, 3));
    int *x = w.alloc(2);
    Gate *gate = w.gate();
    w.submit(gated(type, gate, {in(x)}));
    gate->await();
    CHECK_STATUS(w.run(failing(type, {out(x + 1)})), DIST_TASK_FAILED);
    w.submit(copy(type, x + 1, x));
    DistTaskId writer = w.submit(store(type, x, 5));
    settle();
    CHECK_EQ(*x, 0);
    gate->open();
    CHECK_OK(w.wait(writer));
}

CASE(drain_and_free_clear_poison) {
    Worker w(Config().set(&Config::arena_bytes, 4 << 20));
    const size_t bytes = 3 << 20;
    char *buffer = w.alloc<char>(bytes);
    w.submit(failing(THREAD, {out(buffer, bytes)}));
    CHECK_OK(dist_worker_free(w, buffer));
    buffer = w.alloc<char>(bytes);
    CHECK_OK(w.run(nop(THREAD, {in(buffer, bytes)})));

    DistTaskId failed = w.submit(failing(THREAD, {out(buffer, bytes)}));
    CHECK_STATUS(w.drain(), DIST_TASK_FAILED);
    CHECK_OK(w.run(nop(THREAD, {in(buffer, bytes)})));
    CHECK_STATUS(w.run(nop(THREAD).after(failed)), DIST_CANCELLED);
}

TYPED_CASE(drain_gives_the_first_failure_in_submit_order_not_in_time) {
    Worker w(pool(type, 2));
    Gate *gate = w.gate();
    w.submit(Task(type, {}, [=](Call call) { return gate->pass(), dist_call_fail(call, "submitted first"); }));
    CHECK_STATUS(w.run(failing(type)), DIST_TASK_FAILED);
    gate->open();
    CHECK_ERROR(w.drain(), DIST_TASK_FAILED, "submitted first");
}

CASE(a_failure_cancels_a_very_long_chain) {
    Worker w(Config().set(&Config::window, 200000));
    int *x = w.alloc();
    DistTaskId start = w.event(Task(CHIP, 0, {inout(x)}));
    Task step = increment(THREAD, x);
    for (int i = 0; i < 100000; i++) w.submit(step);
    w.complete(start, "no input");
    CHECK_ERROR(w.drain(), DIST_TASK_FAILED, "no input");
    CHECK_EQ(*x, 0);
    CHECK_EQ(w.counters().cancelled, 100000);
}

CASE(submit_refuses_past_the_limit_of_unreported_failures) {
    Worker w(Config().set(&Config::window, 64));
    Task task = failing(THREAD);
    int accepted = 0;
    DistStatus status;
    while ((status = w.try_submit(task)) == DIST_OK) CHECK(++accepted <= DIST_MAX_UNREPORTED_FAILURES + 65);
    CHECK_ERROR(status, DIST_TASK_FAILED, "drain");
    CHECK(accepted >= DIST_MAX_UNREPORTED_FAILURES);
    CHECK_ERROR(w.drain(), DIST_TASK_FAILED, "boom");
    CHECK_OK(w.run(nop(THREAD)));
}

CASE(the_last_error_is_per_thread_and_outlasts_successes) {
    Worker w;
    CHECK(*dist_last_error() == 0);
    CHECK_STATUS(w.run(failing(THREAD)), DIST_TASK_FAILED);
    const char *text = dist_last_error();
    Thread([&] {
        CHECK(*dist_last_error() == 0);
        CHECK_STATUS(dist_worker_scope_end(w), DIST_INVALID_ARGUMENT);
    }).join();
    CHECK_OK(w.run(nop(THREAD)));
    CHECK_CONTAINS(text, "boom");
}
