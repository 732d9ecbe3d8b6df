// Buffers whose size only the task knows, and tasks that take them.
#include "results.hpp"

#include <sys/resource.h>
#include <sys/wait.h>

#include "common.hpp"

namespace {

constexpr size_t MIB = 1 << 20, ROOM = 4 * MIB;

Config tight(DistWorkerType type, uint32_t count) { return pool(type, count).set(&Config::result_bytes, ROOM); }

/// Nothing is counted, and one result can have all the room.
void check_all_freed(Handle w, DistWorkerType type) {
    CHECK(w.counters().results == 0 && w.counters().result_bytes_in_use == 0);
    Result whole(w, returning(type, ROOM, 'w'));
    CHECK_OK(w.wait(whole.task));
}

bool try_cancel(Handle w, const Result &result) {
    bool cancelled = false;
    CHECK_OK(dist_worker_try_cancel(w, result.raw, &cancelled));
    return cancelled;
}

}  // namespace

TYPED_CASE(a_result_of_any_size_comes_back) {
    Worker w(tight(type, 2));
    {
        std::vector<Result> results;
        const size_t sizes[] = {0, 1, 96, 97, 256, 257, 32768, 32769, MIB + 1};
        for (size_t size : sizes) results.emplace_back(w, returning(type, size, char(results.size())));
        Result none(w, nop(type));
        CHECK_OK(w.drain());
        for (size_t i = 0; i < results.size(); i++) {
            CHECK_OK(results[i].status());
            CHECK(results[i].holds(sizes[i], char(i)));
            CHECK_EQ(uintptr_t(results[i].bytes().data()) % (sizes[i] > 96 ? 256 : 16), 0);
        }
        CHECK(none.is_empty() && w.counters().results == 10 && w.counters().result_bytes_in_use > MIB);
    }
    check_all_freed(w, type);
}

TYPED_CASE(a_later_task_gets_the_same_bytes_without_a_copy) {
    Worker w(pool(type, 2));
    Gate *gate = w.gate();
    const void **seen = w.alloc<const void *>(2);
    Result first(w, Task(type, {}, [gate](Call call) { return gate->pass(), give(call, MIB, 'a'); }));
    auto look = [](Call call) { *arg<const void *>(call, 1) = call->num_args == 2 && call->args[0].bytes == MIB ? arg(call) : nullptr; };
    w.submit(Task(type, {first, out(seen)}, look));
    Result mixed(w, joining(THREAD, {first, in("b"), first}));
    CHECK(!dist_result_is_ready(first.raw));
    CHECK_ERROR(first.status(), DIST_NOT_READY, "has not ended");
    gate->open();
    CHECK_OK(w.drain());
    CHECK_OK(w.run(Task(type, {in(first.bytes().data(), MIB), out(seen + 1)}, look)));
    CHECK(seen[0] == first.bytes().data() && seen[1] == seen[0]);
    CHECK(mixed.bytes() == std::string(MIB, 'b') + 'c' + std::string(MIB, 'b'));
}

TYPED_CASE(a_chain_whose_handles_are_released_at_once_needs_little_room) {
    Worker w(tight(type, 2).set(&Config::window, 2));
    std::vector<Result> last;
    last.emplace_back(w, returning(type, 300000, 0));
    for (int i = 0; i < 100; i++) {
        Result next(w, joining(type, {last[0]}));
        last.clear();
        last.push_back(std::move(next));
    }
    CHECK_OK(w.drain());
    CHECK(last[0].holds(300000, 100));
    last.clear();
    check_all_freed(w, type);
}

CHILD_CASE(a_child_that_runs_ahead_waits_for_its_inputs_to_be_freed) {
    Worker w(tight(type, 1));
    const DistTaskId gate = w.event();
    std::vector<Result> last;
    last.emplace_back(w, returning(type, MIB, 0).after(gate));
    for (int i = 0; i < 100; i++) {
        Result next(w, joining(type, {last[0]}));
        last.clear();
        last.push_back(std::move(next));
    }
    w.complete(gate);
    CHECK_OK(w.drain());
    CHECK(last[0].holds(MIB, 100));
}

TYPED_CASE(random_graphs_give_what_plain_calls_do) {
    Worker w(pool(type, 3));
    std::vector<Result> results;
    std::vector<std::string> expected;
    unsigned seed = 1;
    for (int i = 0; i < 2000; i++) {
        const DistWorkerType where = rand_r(&seed) % 4 ? type : THREAD;
        auto recent = [&] { return i - 1 - rand_r(&seed) % std::min(i, 6); };
        const int a = i ? recent() : 0, b = i ? recent() : 0;
        if (i == 0 || expected[a].size() + expected[b].size() > 50000) {
            expected.emplace_back(rand_r(&seed) % 200, char(i));
            results.emplace_back(w, returning(where, expected[i].size(), char(i)));
            continue;
        }
        expected.push_back(expected[a] + expected[b]);
        for (char &byte : expected[i]) byte++;
        results.push_back(Result(w, joining(where, {results[a], results[b]})));
        if (i > 8 && i % 3) results[i - 8].release();
    }
    CHECK_OK(w.drain());
    for (size_t i = 0; i < results.size(); i++) CHECK(!results[i].raw || results[i].bytes() == expected[i]);
}

TYPED_CASE(a_failed_task_hands_over_its_result_and_cancels_its_takers_for_good) {
    Worker w(tight(type, 1));
    {
        Gate *gate = w.gate();
        w.submit(gated(type, gate));
        Result failed(w, raising(type, 5000)), early(w, joining(type, {failed}));
        gate->open();
        CHECK_ERROR(w.drain(), DIST_TASK_FAILED, "boom");
        CHECK_OK(w.drain());
        CHECK_ERROR(failed.status(), DIST_TASK_FAILED, "boom");
        CHECK(failed.holds(5000, 'x'));
        Result late(w, joining(type, {failed})), later(w, joining(THREAD, {early}));
        Result urgent(w, joining(type, {failed}).priority(1));
        CHECK_ERROR(w.drain(), DIST_CANCELLED, "boom");
        for (const Result *taker : {&early, &late, &later, &urgent}) {
            CHECK_ERROR(taker->status(), DIST_CANCELLED, "boom");
            CHECK(!std::strstr(std::strstr(dist_last_error(), "because") + 1, "because") && taker->is_empty());
        }
    }
    check_all_freed(w, type);
}

CHILD_CASE(a_child_that_is_killed_at_any_moment_leaks_nothing) {
    Worker w(tight(type, 2));
    Count *rounds = w.alloc<Count>();
    for (int kills = 0; kills < 20; kills++) {
        const uint32_t before = *rounds;
        Result doomed(w, Task(type, {}, [rounds](Call call) {
            void *data;
            for (size_t i = 0;; i++, rounds->add()) CHECK_OK(dist_call_result_alloc(call, i % 2 ? 30000 : MIB - 1, &data));
        }).pin(0));
        EVENTUALLY(*rounds > before + 2);
        CHECK_EQ(kill(w.pid(type), SIGKILL), 0);
        CHECK_EQ(w.drain(), DIST_WORKER_DIED);
        CHECK(doomed.status() == DIST_WORKER_DIED && doomed.is_empty() && w.counters().result_bytes_in_use == 0);
    }
    check_all_freed(w, type);
    std::vector<Result> small;
    for (size_t i = 0; i < (ROOM + ROOM / 8) / 32768 - ROOM / 65536; i++) small.emplace_back(w, returning(type, 32768, 's'));
    CHECK_OK(w.drain());
}

TYPED_CASE(a_cancelled_or_late_task_has_no_result) {
    Worker w(tight(type, 1));
    {
        Count *arrived = w.alloc<Count>();
        Task stubborn(type, {}, [arrived](Call call) { give(call, MIB, 's'), arrived->add(), run_until_stopped(call); });
        Result cancelled(w, stubborn);
        EVENTUALLY(*arrived == 1);
        CHECK_OK(dist_worker_cancel(w, cancelled.task));
        Result late(w, stubborn.timeout(50));
        CHECK_EQ(w.drain(), DIST_CANCELLED);
        CHECK(cancelled.is_empty() && late.is_empty() && late.status() == DIST_TIMEOUT && w.counters().result_bytes_in_use == 0);
    }
    check_all_freed(w, type);
}

TYPED_CASE(a_retry_begins_with_no_result) {
    Worker w(tight(type, 1));
    Count *attempts = w.alloc<Count>();
    Result result(w, Task(type, {}, [attempts](Call call) { return attempts->add() < 3 ? give(call, ROOM, 'x') + 1 : 0; }).retries(3));
    CHECK_OK(w.wait(result.task));
    CHECK(result.is_empty());
    result.release();
    check_all_freed(w, type);
}

TYPED_CASE(there_is_no_room_beyond_result_bytes) {
    Worker w(tight(type, 1));
    Result kept(w, returning(type, 3 * MIB, 'k'));
    CHECK_OK(w.drain());
    for (size_t size : {2 * MIB, SIZE_MAX - 1, SIZE_MAX}) {
        Result refused(w, returning(type, size, 'r'));
        CHECK_ERROR(w.drain(), DIST_TASK_FAILED, "raise `result_bytes`");
        CHECK(refused.is_empty());
    }
    kept.release();
    check_all_freed(w, type);
}

CASE(a_small_arena_under_a_limit_leaves_room_for_results) {
    const rlimit limit{1 << 30, 1 << 30};
    CHECK_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
    Worker w(pool(SUB, 1).set(&Config::arena_bytes, 1));
    Result result(w, returning(SUB, 8 * MIB, 'a'));
    CHECK_OK(w.drain());
}

CASE(the_number_of_results_is_bounded) {
    Worker w(tight(THREAD, 1));
    std::vector<Result> kept;
    for (int i = 0; i < 32768; i++) kept.emplace_back(w, nop(THREAD));
    Task task = nop(THREAD);
    DistResult *refused = kept[0].raw;
    task.raw.results = &refused;
    CHECK_ERROR(w.try_submit(task), DIST_OUT_OF_MEMORY, "the limit is 32768");
    CHECK(!refused);
}

TYPED_CASE(each_member_of_a_group_has_its_own) {
    Worker w(pool(type, 3));
    auto ranks = group_results(w, Task(type, {}, [](Call call) { return give(call, 100 * call->rank + 1, char('a' + call->rank)); }).group(3));
    auto split = group_results(w, joining(type, {ranks[2], in("x"), ranks[1], in("y"), ranks[0], ranks[0]}).group(3).split());
    w.submit(Task(type, {ranks[0], ranks[1]}, [](Call call) { CHECK(call->num_args == 1 && *arg<char>(call) == char('a' + call->rank)); }).group(2).split());
    CHECK_OK(w.drain());
    CHECK(ranks[0].holds(1, 'a') && ranks[1].holds(101, 'b') && ranks[2].holds(201, 'c'));
    CHECK(split[0].bytes() == std::string(201, 'd') + 'y' && split[1].bytes() == std::string(101, 'c') + 'z' && split[2].holds(2, 'b'));
}

TYPED_CASE(nested_tasks_pass_results_on) {
    Worker w(pool(type, 2));
    Result outer(w, returning(type, 200, 'a'));
    Handle handle = w;
    DistArg ready = outer;
    Result parent(w, Task(THREAD, {outer}, [=](Call call) {
        Result first(handle, joining(type, {ready})), second(handle, joining(type, {first}));
        CHECK_OK(dist_worker_wait(handle, second.task, 0));
        CHECK_OK(dist_call_result_set(call, second.bytes().data(), second.bytes().size()));
    }));
    CHECK_OK(w.drain());
    CHECK(parent.holds(200, 'c'));
}

TYPED_CASE(new_buffers_and_callbacks_work_beside_results) {
    Worker w(pool(type, 1));
    struct Seen {
        DistResult *result = nullptr;
        DistStatus status = DIST_NOT_READY;
    } seen;
    Task task(type, {fresh(4)}, [](Call call) { return *arg(call) = 7, give(call, 1, 'a'); });
    task.on_complete([](void *user, DistTaskId, DistStatus, const char *) { static_cast<Seen *>(user)->status = dist_result_status(static_cast<Seen *>(user)->result); }, &seen);
    task.raw.results = &seen.result;
    CHECK_OK(w.run(task));
    CHECK(seen.status == DIST_OK && *static_cast<int *>(task.args[0].ptr) == 7);
    dist_result_release(seen.result);
}

TYPED_CASE(try_cancel_stops_only_what_has_not_started_and_kills_nothing) {
    Worker w(pool(type, 1));
    Gate *gate = w.gate();
    Count *runs = w.alloc<Count>(), *others = w.alloc<Count>();
    Result running(w, gated(type, gate));
    EVENTUALLY(dist_result_has_started(running.raw));
    Result queued(w, counting(type, runs).retries(2)), waiting(w, counting(type, runs, {running})), taker(w, counting(type, runs, {queued}));
    w.submit(counting(type, others));
    CHECK(!try_cancel(w, running) && try_cancel(w, queued) && try_cancel(w, waiting) && !dist_result_has_started(queued.raw));
    gate->open();
    CHECK_EQ(w.drain(), DIST_CANCELLED);
    CHECK(running.status() == DIST_OK && queued.status() == DIST_CANCELLED && waiting.status() == DIST_CANCELLED && taker.status() == DIST_CANCELLED);
    CHECK(*runs == 0 && *others == 1 && !try_cancel(w, running));

    uint32_t spared = 0;
    for (int i = 0; i < 3000; i++) {
        Result raced(w, counting(type, runs));
        for (volatile int spin = 0; spin < i % 50 * 20; spin = spin + 1) {}
        const bool is_cancelled = try_cancel(w, raced);
        CHECK_EQ(w.drain(), is_cancelled ? DIST_CANCELLED : DIST_OK);
        spared += !is_cancelled;
    }
    CHECK(*runs == spared && w.counters().respawned == 0);
}

TYPED_CASE(the_first_task_of_a_launch_to_ask_gives_it_its_result) {
    Worker w(tight(type, 2));
    int *fails = w.alloc();
    DistGraph *graph = capture_raisers(w, Task(type), fails);
    for (int value : {'a', '\0', 'b'}) {
        *fails = value;
        Result result = launch_for_result(graph);
        CHECK_EQ(w.drain(), value ? DIST_TASK_FAILED : DIST_OK);
        CHECK(value ? result.holds(1000, char(value)) : result.is_empty());
    }
    const DistTaskId event = w.event();
    Result held = launch_for_result(graph, Task().after(event));
    CHECK(try_cancel(w, held));
    w.complete(event);
    CHECK(w.drain() == DIST_CANCELLED && held.is_empty());
    held.release();
    dist_graph_destroy(graph);
    check_all_freed(w, type);
}

CHILD_CASE(the_write_check_allows_a_result) {
    Worker w(pool(type, 1).set(&Config::flags, DIST_CONFIG_CHECK_WRITES));
    int *x = w.alloc();
    Result small(w, returning(type, 8, 'a')), large(w, returning(type, MIB, 'a')), both(w, joining(type, {small, large}));
    CHECK_OK(w.drain());
    CHECK(both.holds(MIB + 8, 'b'));
    Result stray(w, Task(type, {}, [x](Call) { *x = 1; }));
    CHECK_ERROR(w.drain(), DIST_TASK_FAILED, "did not declare");
}

CASE(a_result_outlives_its_worker_and_a_forked_copy) {
    Worker w(tight(SUB, 1));
    Result result(w, returning(SUB, 3 * MIB, 'a'));
    CHECK_OK(w.drain());
    const pid_t copy = fork();
    if (copy == 0) result.release(), _exit(0);
    CHECK_EQ(waitpid(copy, nullptr, 0), copy);
    Result other(w, returning(SUB, 3 * MIB, 'b'));
    CHECK_ERROR(w.drain(), DIST_TASK_FAILED, "no room");
    Result never(w, nop(SUB).after(w.event()));
    dist_result_retain(result.raw);
    dist_result_release(result.raw);
    w.destroy();
    CHECK(result.holds(3 * MIB, 'a') && never.status() == DIST_CANCELLED);
}

CASE(no_wait_refuses_a_task_at_a_full_window) {
    Worker w(Config().set(&Config::window, 1));
    const DistTaskId event = w.event();
    Task task = nop(THREAD);
    task.raw.flags = DIST_TASK_NO_WAIT;
    CHECK_ERROR(w.try_submit(task), DIST_NOT_READY, "window");
    w.complete(event);
    CHECK_OK(w.run(task));
    CHECK_EQ(w.counters().submitted, 2);
}

CASE(misuse_of_results_is_refused) {
    Worker w, other;
    Result result(w, nop(THREAD));
    CHECK_ERROR(w.run(returning(THREAD, 1, 'a')), DIST_TASK_FAILED, "without `results`");
    CHECK_ERROR(other.try_submit(nop(THREAD, {result})), DIST_INVALID_ARGUMENT, "another worker");
    DistArg written = result, null = result, internal = result;
    written.access = DIST_INOUT, null.ptr = nullptr, internal.flags = 4;
    CHECK_ERROR(w.try_submit(nop(THREAD, {written})), DIST_INVALID_ARGUMENT, "must be DIST_IN");
    CHECK_ERROR(w.try_submit(nop(THREAD, {null})), DIST_INVALID_ARGUMENT, "is NULL");
    CHECK_ERROR(w.try_submit(nop(THREAD, {internal})), DIST_INVALID_ARGUMENT, "unknown bit");
    CHECK_ERROR(w.try_submit(nop(THREAD, {result, internal})), DIST_INVALID_ARGUMENT, "unknown bit");

    DistResult *refused = nullptr;
    DistTaskId id;
    Task task = nop(THREAD), event;
    task.raw.results = event.raw.results = &refused;
    CHECK_ERROR(dist_worker_submit_event(w, event.get(), &id), DIST_INVALID_ARGUMENT, "result");
    task.args.resize(DIST_MAX_ARGS);
    CHECK_ERROR(w.try_submit(task), DIST_INVALID_ARGUMENT, "1 more for results");
    task.args.clear();
    CHECK_OK(dist_worker_capture_begin(w));
    CHECK_ERROR(w.try_submit(task), DIST_INVALID_ARGUMENT, "cannot be captured");
    DistGraph *graph = nullptr;
    CHECK_OK(dist_worker_capture_end(w, &graph));
    dist_graph_destroy(graph);
    CHECK(!refused && w.counters().results == 1);

    CHECK_ERROR(dist_result_status(nullptr), DIST_INVALID_ARGUMENT, "`result` is NULL");
    CHECK_ERROR(dist_call_result_set(nullptr, "", 0), DIST_INVALID_ARGUMENT, "`call` is NULL");
    CHECK(!dist_result_is_ready(nullptr) && !dist_result_has_started(nullptr));
    dist_result_retain(nullptr), dist_result_release(nullptr);
}
