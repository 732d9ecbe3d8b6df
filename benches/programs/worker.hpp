// A distworker worker set up from a command line, through the C API alone.
#pragma once

#include <distworker/distworker.h>

#include "harness.hpp"

inline void check(DistStatus status) {
    if (status != DIST_OK) fail(std::string(dist_status_name(status)) + ": " + dist_last_error());
}

inline DistArg make_arg(void *ptr, size_t bytes, DistAccess access) {
    DistArg arg{};
    arg.ptr = ptr;
    arg.bytes = bytes;
    arg.access = access;
    return arg;
}

template <class T>
const T &params_of(const DistCall *call) {
    return *static_cast<const T *>(call->params);
}

template <class T>
DistTask with_params(DistTask task, const T &params) {
    task.params = &params;
    task.params_bytes = sizeof params;
    return task;
}

inline std::string mode_or(const Options &options, const char *otherwise) {
    return options.mode.empty() ? otherwise : options.mode;
}

/// Where the tasks run: the mode, `workers=` and `window=`.
struct Pool {
    DistWorkerType type;
    size_t workers, window;

    Pool(Options &options, const std::string &mode, size_t default_workers = allowed_cpus().size())
        : type(mode == "children" ? DIST_WORKER_SUB
               : mode == "chips"  ? DIST_WORKER_CHIP
                                  : DIST_WORKER_THREAD),
          workers(options.count("workers", default_workers)),
          window(options.count("window", 0, 0)) {
        if (type == DIST_WORKER_THREAD && mode != "threads")
            options.refuse("no mode is called " + mode);
    }

    DistWorkerConfig config() const {
        DistWorkerConfig config{};
        config.size = sizeof config;
        config.window = uint32_t(window);
        if (type == DIST_WORKER_THREAD) config.num_threads = uint32_t(workers);
        if (type == DIST_WORKER_SUB) config.num_sub_workers = uint32_t(workers);
        if (type == DIST_WORKER_CHIP) config.num_devices = workers;
        return config;
    }
};

/// A started worker whose callables have the ids 0, 1, ... in the order given.
class Worker {
public:
    Worker(const Pool &pool, std::initializer_list<DistTaskFn> functions) : type_(pool.type) {
        const DistWorkerConfig config = pool.config();
        check(dist_worker_create(&config, &handle_));
        int32_t id = -1;
        for (DistTaskFn function : functions) {
            const std::string name = "task" + std::to_string(id + 1);
            check(dist_worker_register(handle_, name.c_str(), function, nullptr, &id));
        }
        check(dist_worker_init(handle_));
    }
    Worker(const Worker &) = delete;
    ~Worker() { dist_worker_destroy(handle_); }

    operator DistWorker *() const { return handle_; }

    template <class T>
    T *allocate(size_t count) {
        void *memory;
        check(dist_worker_alloc(handle_, count * sizeof(T), &memory));
        return static_cast<T *>(memory);
    }

    DistTask task(int32_t callable, DistArg *args, size_t num_args) const {
        DistTask task{};
        task.size = sizeof task;
        task.worker_type = type_;
        task.callable_id = callable;
        task.args = args;
        task.num_args = num_args;
        return task;
    }

    DistTaskId submit(const DistTask &task) {
        DistTaskId id;
        check(dist_worker_submit(handle_, &task, &id));
        return id;
    }

    void drain() { check(dist_worker_drain(handle_)); }

private:
    DistWorkerType type_;
    DistWorker *handle_ = nullptr;
};
