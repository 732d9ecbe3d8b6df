// The library in its host: threads, forks, exit, the environment, traces and misuse.
#include <dlfcn.h>

#include <fstream>
#include <sstream>
#include <thread>

#include "common.hpp"

namespace dfr = mlir::concretelang::dfr;

/// Exported, so that a trace can name it.
extern "C" void named_work_function(uint64_t *out, const uint64_t *in) { *out = *in; }

namespace {

std::string take_file(const std::string &path) {
    std::stringstream text;
    text << std::ifstream(path).rdbuf();
    std::remove(path.c_str());
    return text.str();
}

}  // namespace

CASE(threads_start_at_the_first_task_and_again_after_terminate) {
    setenv("DFR_NUM_THREADS", "3", 1);
    const int at_first = count_threads();
    void *kept = nullptr;
    for (int round = 0; round < 3; round++) {
        _dfr_terminate();
        dfr::_dfr_set_required(true);
        _dfr_try_initialize();
        _dfr_register_work_function(work(seven));
        dfr::_dfr_register_lib(dlopen(nullptr, RTLD_LAZY));
        dfr::_dfr_run_remote_scheduler();
        Circuit{};
        _dfr_stop(1);
        EVENTUALLY(count_threads() == at_first);
        CHECK_EQ(threads_started(), 3);
        // Outside a call, so it outlives the threads that made it.
        kept = kept ? task(increment, nullptr, kept) : task(seven, nullptr);
    }
    _dfr_terminate();
    CHECK_EQ(await(kept), 9);
}

CASE(terminate_spares_a_call_on_another_thread) {
    Session session;
    Gate gate;
    std::thread caller([&] {
        Circuit call;
        CHECK_EQ(await(task(increment, nullptr, task(gated, &gate))), 1);
    });
    gate.await();
    _dfr_terminate();
    gate.open();
    caller.join();
}

CASE(every_generation_starts) {
    Session session;
    int context;
    const auto old_start = reinterpret_cast<void (*)(int64_t, void *)>(dlsym(RTLD_DEFAULT, "_dfr_start"));
    for (void *given : {static_cast<void *>(&context), static_cast<void *>(nullptr)}) {
        old_start(0, given), _dfr_stop(0);
        old_start(1, given);
        CHECK_EQ(await(task(seven, nullptr)), 7);
        _dfr_stop(1);
    }
    CHECK(!dfr::_dfr_use_omp() && !dfr::_dfr_is_jit());
    _dfr_start(1, true, &context), _dfr_stop(1);
    CHECK(dfr::_dfr_use_omp());
    dfr::_dfr_set_use_omp(false), dfr::_dfr_set_jit(true);
    CHECK(!dfr::_dfr_use_omp() && dfr::_dfr_is_jit());
    CHECK(dfr::_dfr_is_root_node() && !dfr::_dfr_is_distributed());
}

CASE(idle_threads_sleep) {
    Session session;
    Circuit call;
    small_call();
    const auto wake_ups = [] {
        rusage usage;
        getrusage(RUSAGE_SELF, &usage);
        const double cpu_before = now_ms(CLOCK_PROCESS_CPUTIME_ID);
        const long before = usage.ru_nvcsw;
        sleep_ms(100);
        getrusage(RUSAGE_SELF, &usage);
        return now_ms(CLOCK_PROCESS_CPUTIME_ID) - cpu_before < 5 ? usage.ru_nvcsw - before : 100;
    };
    EVENTUALLY(wake_ups() <= 1);
}

CASE(a_forked_child_starts_its_own_threads) {
    Session session;
    setenv("DFR_NUM_THREADS", "3", 1);
    Gate gate;
    Circuit call;
    void *done = task(seven, nullptr), *unfinished = task(gated, &gate);
    await(done);
    output_of([&] {
        CHECK_EQ(await(task(increment, nullptr, done)), 8);
        _dfr_deallocate_future(done);
        _dfr_deallocate_future(unfinished);
        _dfr_stop(1);
        output_of(small_call);
        _dfr_terminate();
        EVENTUALLY(count_threads() == 1);
    });
    CHECK_ABORTS("unfinished when this process was forked", await(unfinished));
    CHECK_ABORTS("unfinished when this process was forked", task(increment, nullptr, unfinished));
    gate.open();
}

CASE(forks_amid_other_threads_calls) {
    Session session;
    std::atomic<bool> is_over{false};
    std::thread caller([&] {
        for (int round = 1; !is_over; round++) {
            small_call();
            if (round % 16 == 0) _dfr_terminate();
        }
    });
    for (int i = 0; i < 40; i++) output_of([] { small_call(), _exit(0); });
    is_over = true;
    caller.join();
}

/// What is set up once in a process must not be inherited half done. Each round is a fresh process.
static void fork_amid_first_calls(int rounds) {
    for (int round = 0; round < rounds; round++) {
        output_of([] {
            std::thread caller(small_call);
            for (int i = 0; i < 4; i++) {
                if (fork() == 0) alarm(PATIENCE_MS / 2000), small_call(), _exit(0);
            }
            caller.join();
            for (int status; wait(&status) > 0;) CHECK_EQ(status, 0);
        });
    }
}

CASE(forks_amid_the_first_call) { fork_amid_first_calls(50); }
FULL_CASE(forks_amid_many_first_calls) { fork_amid_first_calls(4000); }

CASE(the_exit_status_survives) {
    const auto status_of = [](const std::function<void()> &body) { return in_child(body).status; };
    CHECK_EQ(status_of([] { small_call(), _dfr_terminate(), std::exit(3); }), 3 << 8);
    CHECK_EQ(status_of([] { std::atexit(_dfr_terminate), small_call(), std::exit(4); }), 4 << 8);
    const auto quit = [](uint64_t *) { std::exit(5); };
    CHECK_EQ(status_of([&] { std::atexit(_dfr_terminate), await(task(+quit, nullptr)); }), 5 << 8);
    CHECK_EQ(status_of([] { execl(WRAPPED, WRAPPED, "argument", nullptr); }), 42 << 8);
}

CASE(silly_settings_get_a_message_and_the_default) {
    unsetenv("DFR_NUM_THREADS");
    const auto count = [] { std::printf("%d threads", threads_started()); };
    const std::string normal = output_of(count);
    const auto with = [&](const char *name, const char *value) {
        return output_of([&] { setenv(name, value, 1), count(); });
    };
    for (const char *name : {"DFR_NUM_THREADS", "OMP_NUM_THREADS", "DFR_LAZY_KEY_TRANSFER", "CONCRETELANG_TIMING_ENABLED"}) {
        for (const char *value : {"-1", "many", "99999999999999999999", "2.5", "\xff"}) {
            const std::string text = with(name, value);
            CHECK_CONTAINS(text.c_str(), (name + std::string(" is \"")).c_str());
            CHECK_CONTAINS(text.c_str(), ("\n" + normal).c_str());
        }
        CHECK(with(name, "") == normal);
    }
    CHECK_CONTAINS(with("DFR_NUM_THREADS", "0").c_str(), "from 1 to 1024");
    CHECK_CONTAINS(with("HPX_CONFIG_FILE", "hpx.ini").c_str(), "ignored");
    CHECK_CONTAINS(with("CONCRETELANG_TIMING_ENABLED", "True").c_str(), "circuit call: 2 tasks, time 0.");
    CHECK(with("OMP_NUM_THREADS", "2,1") == normal && with("DFR_LAZY_KEY_TRANSFER", "On") == normal);
}

CASE(debugging_calls_print_lines) {
    const std::string text = output_of([] {
        setenv("DFR_NUM_THREADS", "1", 1);
        const auto report = [](uint64_t *out) {
            _dfr_debug_print_task("sum", 2, 1);
            *out = _dfr_debug_get_worker_id() + _dfr_debug_get_node_id();
        };
        std::printf("first\n");
        _dfr_print_debug(await(task(+report, nullptr)) + 40);
        CHECK(_dfr_debug_get_worker_id() == SIZE_MAX);
    });
    CHECK_CONTAINS(text.c_str(), "first\ntask \"sum\": 2 inputs, 1 outputs, on node 0, worker 0\n_dfr_print_debug: 40\n");
}

CASE(a_trace_names_the_work_functions) {
    const std::string prefix = "dfr-trace-" + std::to_string(getpid());
    for (const bool terminates : {true, false}) {
        output_of([&] {
            setenv("DISTWORKER_TRACE", prefix.c_str(), 1);
            _dfr_start(1, false, nullptr);
            void *first = task(+[](uint64_t *out) { *out = 1; }, nullptr);
            await(first);
            await(task(named_work_function, nullptr, first));
            if (terminates) _dfr_stop(1), _dfr_terminate(), _exit(0);
        });
        const std::string timeline = take_file(prefix + ".json");
        CHECK_CONTAINS(timeline.c_str(), "\"named_work_function\"");
        CHECK_CONTAINS(timeline.c_str(), "\"dfr_abi+0x");
        CHECK_CONTAINS(take_file(prefix + ".dot").c_str(), "->");
        CHECK_CONTAINS(take_file(prefix + ".txt").c_str(), "named_work_function");
    }
}

CASE(a_circuit_may_be_closed_and_another_take_its_address) {
    const std::string prefix = "dfr-trace-" + std::to_string(getpid());
    setenv("DISTWORKER_TRACE", prefix.c_str(), 1);
    small_call();
    for (const auto &[file, name] : {std::pair(FIRST, "first_circuit"), std::pair(OTHER, "other_circuit")}) {
        void *library = dlopen(file, RTLD_NOW);
        dfr::_dfr_register_lib(library);
        _dfr_start(1, false, nullptr);
        CHECK_EQ(await(task(reinterpret_cast<void (*)()>(dlsym(library, name)), nullptr)), 1);
        _dfr_stop(1);
        dlclose(library);
    }
    _dfr_terminate();
    take_file(prefix + ".json"), take_file(prefix + ".dot");
    const std::string summary = take_file(prefix + ".txt");
    CHECK_CONTAINS(summary.c_str(), "first_circuit");
    CHECK_CONTAINS(summary.c_str(), "other_circuit");
}

CASE(misuse_prints_its_cause_and_aborts) {
    void *out;
    alignas(8) char junk[128] = {};
    CHECK_ABORTS("_dfr_await_future: the argument is NULL", await(nullptr));
    CHECK_ABORTS("_dfr_deallocate_future: the argument is NULL", _dfr_deallocate_future(nullptr));
    CHECK_ABORTS("is no future", await(junk));
    CHECK_ABORTS("a task's input is NULL", task(increment, nullptr, nullptr));
    CHECK_ABORTS("cell is NULL", _dfr_make_ready_future(nullptr, 1));
    CHECK_ABORTS("work function is NULL", _dfr_create_async_task(nullptr, nullptr, 0, 0));
    CHECK_ABORTS("output is NULL", _dfr_create_async_task(work(seven), nullptr, 0, 1, nullptr, WORD, SCALAR));
    CHECK_ABORTS("type word 0x7", _dfr_create_async_task(work(seven), nullptr, 0, 1, &out, WORD, size_t(7)));
    CHECK_ABORTS("size of 8", _dfr_create_async_task(work(seven), nullptr, 0, 1, &out, WORD, TENSOR));
    CHECK_ABORTS("no memory for an output", _dfr_create_async_task(work(seven), nullptr, 0, 1, &out, SIZE_MAX, SCALAR));
    CHECK_ABORTS("inputs; the limit is 1048576", _dfr_create_async_task(work(seven), nullptr, SIZE_MAX, 0));
    CHECK_ABORTS("dropped before", Gate gate; out = task(gated, &gate); _dfr_deallocate_future(out); _dfr_deallocate_future(out));
    const auto drop_after_the_stop = [&] {
        Gate gate;
        {
            Circuit call;
            await(out = task(seven, nullptr));
            const auto reader = [](uint64_t *to, uint64_t *, Gate *held) { gated(to, held); };
            std::thread([&] { task(+reader, &gate, out); }).join();
        }
        _dfr_deallocate_future(out);
    };
    CHECK_ABORTS("its circuit call has stopped", drop_after_the_stop());
    const auto follows_a_stranger = [](uint64_t *, void *stranger) { task(increment, nullptr, stranger); };
    CHECK_ABORTS("only its siblings", setenv("DFR_NUM_THREADS", "2", 1); Gate gate; await(task(+follows_a_stranger, task(gated, &gate))));
    const auto awaits_itself = [](uint64_t *, std::atomic<void *> *self) {
        EVENTUALLY(self->load());
        await(*self);
    };
    CHECK_ABORTS("cannot end before", std::atomic<void *> self{}; self = task(+awaits_itself, &self); await(self));
}
