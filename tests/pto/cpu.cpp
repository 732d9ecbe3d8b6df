// host_build_graph callables on platform cpu.
#include <glob.h>

#include "common.hpp"

namespace {

/// Runs `body` on a chip in this process, on a forked one and on a spawned one.
template <class Body> void everywhere(Body body) {
    for (auto &config : {pool(CHIP, 1), pool(CHIP, 1).set(&Config::flags, DIST_CONFIG_SPAWN), level_2()}) {
        std::snprintf(context, sizeof context, "level %d, flags %u", config.level, config.flags);
        Worker w(config);
        body(w);
    }
}

ChipJob diamond(const float *a, const float *b, float *f) {
    return ChipJob(callable("diamond", {IN, IN, OUT})).tensor(a, 2).tensor(b, 2).tensor(f, 2);
}

ChipJob mistake(int which, void *tensor) { return ChipJob(callable("mistake")).tensor(tensor, 4).scalar(which); }

}  // namespace

CASE(tensors_order_callables_made_after_init) {
    everywhere([](Handle w) {
        float a[] = {1, 2}, b[] = {3, 4}, g[2] = {}, *f = w.alloc<float>(2);
        Gate *gate = w.gate();
        DistTaskId event = w.event(Task(CHIP, 0, {inout(gate)}));
        CHECK_OK(diamond(a, b, f).submit(w, Task(CHIP, 0, {in(gate)})));
        CHECK_OK(diamond(f, a, g).submit(w));
        w.submit(Task(THREAD, {out(a, 2)}, [](Call call) { arg<float>(call)[0] = arg<float>(call)[1] = 0; }));
        w.complete(event);
        CHECK_OK(w.drain());
        CHECK(f[0] == 7 && f[1] == 14 && g[0] == 15 && g[1] == 44);
    });
}

CASE(tensors_with_a_signature_stay_on_the_cpu_device) {
    Worker w(pool(CHIP, 1), UNSTARTED);
    auto memory = sized<DistDeviceMemory>();
    memory.runtime = "cpu";
    CHECK_OK(dist_worker_set_device_memory(w, &memory));
    w.init();
    float step = 2, total = 1, *shared = w.alloc<float>(1);
    const ChipJob job(callable("chain", {IN, DIST_DIRECTION_INOUT}));
    for (int i = 0; i < 20; i++) CHECK_OK(ChipJob(job).tensor(&step, 1).tensor(&total, 1).scalar(5).submit(w));
    // The chip sees the arena as it is.
    CHECK_OK(ChipJob(job).tensor(&total, 1).tensor(shared, 1).scalar(1).run(w));
    CHECK(total == 201 && *shared == 201);
    CHECK_OK(ChipJob(callable("chain")).tensor(&step, 1).tensor(&total, 1).scalar(1).run(w));
    CHECK_EQ(total, 203);
    CHECK(w.counters().bytes_to_devices == 8 && w.counters().bytes_from_devices == 4);
}

CASE(a_kernel_task_does_not_move_tensors_to_the_device) {
    Worker w(pool(CHIP, 1), UNSTARTED);
    const int32_t run_kernel = w.add("kernel", dist_kernel_task_run);
    w.init();
    auto kernel = sized<DistKernelTask>();
    char params[1024];
    size_t bytes;
    kernel.path = "/missing.o", kernel.runtime = "cpu";
    CHECK_OK(dist_kernel_task_pack(&kernel, params, sizeof params, &bytes));
    // Even one that fails chooses the worker's runtime.
    CHECK_STATUS(w.run(Task(CHIP, run_kernel).params(params, bytes)), DIST_TASK_FAILED);
    // As in PyPTO, only a token orders the reader.
    float step = 2, total = 1, seen = 0;
    int *token = w.alloc();
    const ChipJob job(callable("chain", {IN, DIST_DIRECTION_INOUT}));
    CHECK_OK(ChipJob(job).tensor(&step, 1).tensor(&total, 1).scalar(5).submit(w, Task(CHIP, 0, {out(token)})));
    CHECK_OK(w.run(Task(THREAD, {in(token)}, [total = &total, seen = &seen](Call) { *seen = *total; })));
    CHECK_EQ(seen, 11);
}

CASE(only_written_tensors_keep_callables_apart) {
    Worker w(pool(CHIP, 1));
    float a[] = {1, 2}, f[2], g[2];
    DistTaskId event = w.event(), free = 0, held = 0;
    CHECK_OK(diamond(a, a, f).submit(w, Task(CHIP).after(event)));
    CHECK_OK(diamond(a, a, g).submit(w, Task(CHIP), &free));
    CHECK_OK(w.wait(free));
    CHECK_OK(ChipJob(callable("diamond")).tensor(a, 2).tensor(a, 2).tensor(g, 2).submit(w, Task(CHIP), &held));
    CHECK_STATUS(dist_worker_wait(w, held, 50), DIST_NOT_READY);
    w.complete(event);
    CHECK_OK(w.drain());
}

CASE(independent_callables_take_turns_on_a_chip) {
    everywhere([](Handle w) {
        float step = 2, totals[40] = {};
        ChipJob job(callable("chain", {IN, DIST_DIRECTION_INOUT}));
        for (float &total : totals) CHECK_OK(ChipJob(job).tensor(&step, 1).tensor(&total, 1).scalar(200).submit(w));
        CHECK_OK(w.drain());
        for (float total : totals) CHECK_EQ(total, 400);
    });
}

CASE(nested_and_replayed_callables_wait_for_one_that_is_running) {
    // Long kernels, so that the chip's thread has to wait for those that other threads run.
    constexpr uint32_t COUNT = 1 << 21;
    Worker w(level_2().set(&Config::num_threads, 4));
    float *a = w.alloc<float>(COUNT), *results = w.alloc<float>(3 * COUNT);
    a[0] = 2;
    ChipJob job(callable("diamond", {IN, IN, OUT}));
    auto submit = [&](int which) {
        CHECK_OK(ChipJob(job).tensor(a, COUNT).tensor(a, COUNT).tensor(results + which * COUNT, COUNT).submit(w));
    };
    DistGraph *graph = nullptr;
    CHECK_OK(dist_worker_capture_begin(w));
    submit(1);
    CHECK_OK(dist_worker_capture_end(w, &graph));
    for (int round = 0; round < 6; round++) {
        submit(0);
        sleep_ms(1);
        CHECK_OK(dist_graph_launch(graph, nullptr, nullptr, 0, nullptr));
        w.submit(Task(THREAD, {in(a, COUNT), out(results + 2 * COUNT, COUNT)}, [&](Call) { submit(2); }));
        CHECK_OK(w.drain());
    }
    for (int which = 0; which < 3; which++) CHECK_EQ(results[which * COUNT], 8);
    dist_graph_destroy(graph);
}

CASE(a_staged_output_keeps_what_is_not_written) {
    Worker w(pool(CHIP, 1));
    int report[] = {0, 0, 77};
    CHECK_OK(ChipJob(callable("census", {OUT})).tensor(report, 3).run(w));
    CHECK(report[0] == w.pid(CHIP) && report[2] == 77);
}

CASE(a_graph_may_outgrow_the_window_and_the_guards) {
    everywhere([](Handle w) {
        float step = 2, total = 1;
        CHECK_OK(ChipJob(callable("chain")).tensor(&step, 1).tensor(&total, 1).scalar(20000).run(w));
        CHECK_EQ(total, 40001);
    });
}

CASE(callables_are_known_by_their_bytes) {
    everywhere([](Handle w) {
        int report[2];
        ChipJob job(callable("census"));
        job.tensor(report, 2);
        auto runs = [&](ChipJob &job) { return CHECK_OK(job.run(w)), report[1]; };
        ChipJob copy = job;
        CHECK(runs(job) == 1 && runs(copy) == 2);
        // The unused end of the name: other bytes at the same address.
        for (int variant = 1; variant <= 2 * DIST_MAX_LOADED_CALLABLES; variant++) {
            at<int>(job.blob.data(), 100) = variant;
            CHECK_EQ(runs(job), 1);
            CHECK_EQ(runs(copy), 2 + variant);
        }
        CHECK(w.counters().arena_in_use <= DIST_MAX_LOADED_CALLABLES * (job.blob.size() + 64));
    });
}

CASE(a_group_gives_each_chip_its_payload) {
    Worker w(pool(CHIP, 2));
    int report[2];
    float a[] = {1, 2}, f[2];
    ChipJob jobs[] = {diamond(a, a, f), ChipJob(callable("census")).tensor(report, 2)};
    DistWorkerPayload payloads[] = {*jobs[0].get(), *jobs[1].get()};
    Task options = Task(CHIP, 0, {fresh(8)}).pin(0);
    CHECK_OK(dist_worker_submit_payloads(w, options.get(), payloads, 2, nullptr));
    CHECK_OK(dist_worker_free(w, options.args[0].ptr));
    CHECK_OK(w.drain());
    CHECK(options.args[0].ptr && f[1] == 8 && report[0] == w.pid(CHIP, 1));
}

CASE(a_captured_callable_is_replayed) {
    Worker w(pool(CHIP, 1));
    float step = 2, total = 0;
    DistGraph *graph = nullptr;
    CHECK_OK(dist_worker_capture_begin(w));
    CHECK_OK(ChipJob(callable("chain")).tensor(&step, 1).tensor(&total, 1).scalar(3).submit(w));
    CHECK_OK(dist_worker_capture_end(w, &graph));
    for (int i = 0; i < 5; i++) CHECK_OK(dist_graph_launch(graph, nullptr, nullptr, 0, nullptr));
    CHECK_OK(w.drain());
    CHECK_EQ(total, 30);
    dist_graph_destroy(graph);
}

CASE(mistakes_fail_the_task) {
    const char *texts[] = {"cycle: 0 -> 1 -> 2 -> 0", "cycle: 1 -> 1", "add_successor: there is no task 3",
                           "there is no task -1", "func_id 9 is unknown; the callable has [0, 1, 2]", "17 arguments",
                           "mistake: the orchestration returned -5", "not in a device buffer", "device_free",
                           "byte 101 of a device buffer that has 100", "byte 17 of tensor 0", "wrote past the end"};
    everywhere([&](Handle w) {
        int tensor[4] = {};
        for (int which = 1; which <= 12; which++) CHECK_ERROR(mistake(which, tensor).run(w), DIST_TASK_FAILED, texts[which - 1]);
        CHECK_EQ(tensor[0], 0);
        CHECK_OK(mistake(0, tensor).run(w));
        CHECK_EQ(tensor[3], -1);
        CHECK_ERROR(ChipJob(callable("absent")).run(w), DIST_TASK_FAILED, "does not export \"absent\"");
        CHECK_ERROR(ChipJob(chip("f", "", {core("text")})).run(w), DIST_TASK_FAILED, "func_id 0: it is not a shared object");
        CHECK_ERROR(ChipJob(chip("f", "\177ELF", {})).run(w), DIST_TASK_FAILED, "orchestration: it cannot be loaded");
    });
}

CASE(a_crash_or_a_timeout_names_the_kernel) {
    Worker w(pool(CHIP, 1));
    int tensor[4];
    CHECK_ERROR(mistake(13, tensor).run(w), DIST_WORKER_DIED,
                "(SIGSEGV), in kernel func_id 2 (task 3 of the callable), by a write past the end");
    CHECK_ERROR(mistake(15, tensor).run(w), DIST_WORKER_DIED, "(SIGABRT), in the orchestration");
    CHECK_ERROR(mistake(16, tensor).run(w), DIST_WORKER_DIED, "(SIGSEGV), in kernel func_id 2 (task 4 of");
    CHECK_OK(mistake(0, tensor).run(w));
    CHECK_ERROR(mistake(14, tensor).run(w, Task(CHIP).timeout(1000)), DIST_TIMEOUT, "in kernel func_id 2 (task 3 of");
    CHECK_OK(mistake(0, tensor).run(w));
}

CASE(profiling_writes_a_swimlane_for_each_run) {
    Scratch scratch;
    Worker w(pool(CHIP, 1));
    float a[] = {1, 2}, f[2];
    ChipJob job = diamond(a, a, f);
    CHECK_OK(job.run(w));
    job.payload.enable_profiling = true;
    for (int i = 0; i < 2; i++) CHECK_OK(job.run(w));
    glob_t found;
    CHECK_EQ(glob("outputs/perf_swimlane_????????_??????.json", 0, nullptr, &found), 0);
    CHECK_EQ(found.gl_pathc, 2);
    std::string text = slurp(found.gl_pathv[0]);
    for (auto part : {R"("task_id":2,"func_id":1,)", R"("core_type":"aic")", R"("fanout_count":1,"fanout":[0])"})
        CHECK_CONTAINS(text.c_str(), part);
    globfree(&found);
}

CASE(a_chip_process_runs_without_a_graph) {
    for (int level : {3, 2}) {
        DistChipProcess *process = nullptr;
        Config config = Config().set(&Config::level, level);
        CHECK_OK(dist_chip_process_create(&config, &process));
        int report[4];
        CHECK_STATUS(dist_chip_process_run(process, mistake(level == 3 ? 13 : 7, report).get()),
                     level == 3 ? DIST_WORKER_DIED : DIST_TASK_FAILED);
        CHECK_OK(dist_chip_process_run(process, ChipJob(callable("census")).tensor(report, 2).get()));
        CHECK_EQ(report[0] == getpid(), level == 2);
        CHECK_ERROR(dist_chip_process_run(process, nullptr), DIST_INVALID_ARGUMENT, "payload");
        dist_chip_process_destroy(process);
    }
}
