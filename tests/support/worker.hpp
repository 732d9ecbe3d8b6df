// Terse builders over the C API. Methods that return no status check it themselves.
#pragma once

#include <initializer_list>
#include <type_traits>
#include <vector>

#include "gate.hpp"

namespace test {

using Call = const DistCall *;

inline DistArg tile(const void *ptr, size_t bytes, size_t rows, size_t stride, DistAccess access) {
    DistArg arg{};
    arg.ptr = const_cast<void *>(ptr);
    arg.bytes = bytes;
    arg.rows = rows;
    arg.stride = stride;
    arg.access = access;
    return arg;
}

template <class T> DistArg in(const T *ptr, size_t count = 1) { return tile(ptr, sizeof(T) * count, 0, 0, DIST_IN); }
template <class T> DistArg out(T *ptr, size_t count = 1) { return tile(ptr, sizeof(T) * count, 0, 0, DIST_OUT); }
template <class T> DistArg inout(T *ptr, size_t count = 1) { return tile(ptr, sizeof(T) * count, 0, 0, DIST_INOUT); }
template <class T> DistArg commute(T *ptr, size_t count = 1) { return tile(ptr, sizeof(T) * count, 0, 0, DIST_COMMUTE); }
template <class T> DistArg reduce(uint32_t access, T *ptr, size_t count = 1) {
    DistArg arg = inout(ptr, count);
    arg.access = access;
    return arg;
}
/// Asks for a new buffer.
inline DistArg fresh(size_t bytes) { return tile(nullptr, bytes, 0, 0, DIST_OUT); }

inline DistArg no_copy(DistArg arg) {
    arg.flags |= DIST_ARG_NO_COPY;
    return arg;
}

/// Argument `index` of a running task.
template <class T = int> T *arg(Call call, size_t index = 0) { return static_cast<T *>(call->args[index].ptr); }

/// `{ .size = sizeof(T) }`.
template <class T> T sized() {
    T value{};
    value.size = sizeof value;
    return value;
}

struct Config : DistWorkerConfig {
    Config(uint32_t threads = 2, uint32_t subs = 0, size_t chips = 0) : DistWorkerConfig(sized<DistWorkerConfig>()) {
        num_threads = threads;
        num_sub_workers = subs;
        num_devices = chips;
        arena_bytes = staging_bytes = 64 << 20;
#ifdef UNDER_QEMU
        // The emulator takes seconds to map the default, which is the size of the machine's memory.
        result_bytes = 1 << 30;
#endif
    }

    template <class T, class V> Config &set(T DistWorkerConfig::*field, V value) {
        this->*field = T(value);
        return *this;
    }
};

/// `count` workers of one type; beside children, two threads.
inline Config pool(DistWorkerType type, uint32_t count) {
    return Config(type == THREAD ? count : 2, type == SUB ? count : 0, type == CHIP ? count : 0);
}

/// Callable 0 of every Worker. It runs a lambda that travels in the parameters, which works in a
/// forked child because code has the same address there.
inline int32_t run_closure(Call call) { return (*static_cast<const DistTaskFn *>(call->params))(call); }

class Task {
  public:
    DistTask raw = sized<DistTask>();
    /// After a submit, these hold the addresses of new buffers.
    std::vector<DistArg> args;

    /// A registered callable; or, with the defaults, the options of an event or a launch.
    explicit Task(DistWorkerType type = CHIP, int32_t callable = 0, std::initializer_list<DistArg> list = {});

    /// A lambda `(Call)` that captures plain values, and returns a status or nothing.
    template <class Body, class = std::enable_if_t<std::is_class_v<Body>>>
    Task(DistWorkerType type, std::initializer_list<DistArg> list, Body body) : Task(type, 0, list) {
        static_assert(std::is_trivially_copyable_v<Body>);
        struct Closure {
            DistTaskFn invoke;
            Body body;
        };
        DistTaskFn invoke = [](Call call) -> int32_t {
            const Body &body = static_cast<const Closure *>(call->params)->body;
            if constexpr (std::is_void_v<decltype(body(call))>) return body(call), 0;
            else return body(call);
        };
        params(Closure{invoke, body});
    }

    Task(const Task &) = default;
    Task &operator=(const Task &) = default;
    ~Task();

    Task &params(const void *data, size_t bytes);
    template <class T> Task &params(const T &value) { return params(&value, sizeof value); }
    Task &after(DistTaskId task);
    Task &pin(uint32_t index) { return raw.flags |= DIST_TASK_PINNED, raw.worker_index = index, *this; }
    Task &on(uint32_t host) { return raw.flags |= DIST_TASK_ON_HOST, raw.host = host, *this; }
    Task &group(uint32_t size) { return raw.group_size = size, *this; }
    Task &split() { return raw.flags |= DIST_TASK_SPLIT_ARGS, *this; }
    Task &job(DistJob *job) { return raw.job = job, *this; }
    Task &notify() { return raw.flags |= DIST_TASK_NOTIFY, *this; }
    Task &priority(int32_t value) { return raw.priority = value, *this; }
    Task &timeout(uint64_t ms) { return raw.timeout_ms = ms, *this; }
    Task &retries(uint32_t count) { return raw.max_retries = count, *this; }
    Task &on_complete(DistCompletionFn fn, void *user) { return raw.on_complete = fn, raw.on_complete_user = user, *this; }

    /// Valid until this task is changed or ends.
    const DistTask *get() const;

  private:
    std::vector<char> param_bytes;
    std::vector<DistTaskId> predecessors;
    mutable DistTask view;
};

// Kept out of line: inlining the vectors into every case would treble the time to compile.
#define TEST_OUTLINE_ __attribute__((noinline)) inline
TEST_OUTLINE_ Task::Task(DistWorkerType type, int32_t callable, std::initializer_list<DistArg> list) : args(list), view() {
    raw.worker_type = type;
    raw.callable_id = callable;
}
TEST_OUTLINE_ Task::~Task() {}
TEST_OUTLINE_ Task &Task::params(const void *data, size_t bytes) {
    param_bytes.assign(static_cast<const char *>(data), static_cast<const char *>(data) + bytes);
    return *this;
}
TEST_OUTLINE_ Task &Task::after(DistTaskId task) { return predecessors.push_back(task), *this; }
TEST_OUTLINE_ const DistTask *Task::get() const {
    view = raw;
    view.args = const_cast<DistArg *>(args.data());
    view.num_args = args.size();
    view.params = param_bytes.data();
    view.params_bytes = param_bytes.size();
    view.after = predecessors.data();
    view.num_after = predecessors.size();
    return &view;
}

/// A task that does nothing, one that fails with the text "boom", and one that waits at a gate.
TEST_OUTLINE_ Task nop(DistWorkerType type, std::initializer_list<DistArg> args = {}) {
    return Task(type, args, [](Call) {});
}
TEST_OUTLINE_ Task failing(DistWorkerType type, std::initializer_list<DistArg> args = {}) {
    return Task(type, args, [](Call call) { return dist_call_fail(call, "boom"); });
}
TEST_OUTLINE_ Task gated(DistWorkerType type, Gate *gate, std::initializer_list<DistArg> args = {}) {
    return Task(type, args, [gate](Call) { gate->pass(); });
}

/// Makes a failed check in a helper name the line of its caller.
struct Here {
    const char *file;
    int line;
    Here(const char *file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}
    void ok(DistStatus status, const char *what) const { check_status(status, DIST_OK, what, file, line); }
};

/// A borrowed worker, which a lambda can capture.
struct Handle {
    DistWorker *raw = nullptr;
    operator DistWorker *() const { return raw; }

    int32_t add(const char *name, DistTaskFn fn, void *user = nullptr, Here here = {}) const {
        int32_t id = -1;
        here.ok(dist_worker_register(raw, name, fn, user, &id), "register");
        return id;
    }
    void init(Here here = {}) const { here.ok(dist_worker_init(raw), "init"); }

    template <class T = int> T *alloc(size_t count = 1, Here here = {}) const {
        void *ptr = nullptr;
        here.ok(dist_worker_alloc(raw, sizeof(T) * count, &ptr), "alloc");
        return static_cast<T *>(ptr);
    }
    Gate *gate() const { return alloc<Gate>(); }

    TEST_OUTLINE_ DistTaskId submit(const Task &task, Here here = {}) const {
        DistTaskId id = 0;
        here.ok(dist_worker_submit(raw, task.get(), &id), "submit");
        return id;
    }
    DistStatus try_submit(const Task &task) const { return dist_worker_submit(raw, task.get(), nullptr); }
    TEST_OUTLINE_ DistTaskId event(const Task &options = Task(), Here here = {}) const {
        DistTaskId id = 0;
        here.ok(dist_worker_submit_event(raw, options.get(), &id), "submit_event");
        return id;
    }
    void complete(DistTaskId event, const char *failure = nullptr, Here here = {}) const {
        here.ok(dist_worker_complete_event(raw, event, failure), "complete_event");
    }

    /// Timed, so they never run a task on the caller, and a hang becomes DIST_NOT_READY.
    DistStatus wait(DistTaskId task) const { return dist_worker_wait(raw, task, PATIENCE_MS); }
    DistStatus drain() const { return dist_worker_drain_for(raw, PATIENCE_MS); }
    DistStatus run(const Task &task, Here here = {}) const { return wait(submit(task, here)); }
    DistStatus poll(DistTaskId task) const { return dist_worker_poll(raw, task); }

    DistCounters counters() const {
        auto counters = sized<DistCounters>();
        CHECK_OK(dist_worker_counters(raw, &counters));
        return counters;
    }

    /// Waits until the child has a process.
    TEST_OUTLINE_ int pid(DistWorkerType type, uint32_t index = 0) const {
        int32_t pid = 0;
        EVENTUALLY(dist_worker_child_pid(raw, type, index, &pid) == DIST_OK);
        CHECK(pid > 1);
        return pid;
    }
};

/// An owned job.
struct Job {
    DistJob *raw = nullptr;
    operator DistJob *() const { return raw; }

    explicit Job(DistWorker *worker, const char *name = nullptr, Here here = {}) {
        DistJobConfig config{sizeof config, name};
        here.ok(dist_job_create(worker, name ? &config : nullptr, &raw), "job_create");
    }
    Job(const Job &) = delete;
    ~Job() { destroy(); }

    /// Timed, as a worker's is.
    DistStatus wait() const { return dist_job_wait(raw, PATIENCE_MS); }
    void destroy() {
        dist_job_destroy(raw);
        raw = nullptr;
    }
};

/// Tells a Worker to leave `init` to the test.
constexpr struct Unstarted {
} UNSTARTED;

/// An owned worker.
struct Worker : Handle {
    TEST_OUTLINE_ Worker(const DistWorkerConfig &config, Unstarted, Here here = {}) {
        here.ok(dist_worker_create(&config, &raw), "create");
        CHECK_EQ(add("closure", run_closure), 0);
    }
    explicit Worker(const DistWorkerConfig &config = Config(), Here here = {}) : Worker(config, UNSTARTED, here) { init(here); }
    Worker(const Worker &) = delete;
    ~Worker() { destroy(); }

    void destroy() {
        dist_worker_destroy(raw);
        raw = nullptr;
    }
};

}  // namespace test
