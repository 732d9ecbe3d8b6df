// Helpers that several topics share.
#pragma once

#include <pthread.h>
#include <signal.h>

#include "harness.hpp"

using namespace test;

/// Runs a lambda on another thread, until `join` or the end of the scope.
class Thread {
  public:
    template <class Body>
    explicit Thread(Body body) {
        auto start = [](void *copy) -> void * {
            (*static_cast<Body *>(copy))();
            delete static_cast<Body *>(copy);
            return nullptr;
        };
        CHECK_EQ(pthread_create(&thread, nullptr, start, new Body(body)), 0);
    }
    Thread(const Thread &) = delete;
    ~Thread() { join(); }

    void join() {
        if (!joined) pthread_join(thread, nullptr);
        joined = true;
    }

  private:
    pthread_t thread;
    bool joined = false;
};

inline int thread_id() { return int(syscall(SYS_gettid)); }

/// The most tasks that were ever between `enter` and `leave` at once.
struct Peak {
    std::atomic<int> now{0}, most{0};

    void enter() {
        int count = ++now;
        for (int seen = most; seen < count && !most.compare_exchange_weak(seen, count);) {}
    }
    void leave() { --now; }
};

/// Keeps its CPU, as a short computation does.
inline void spin_us(double us) {
    for (double end = now_ms() + us / 1000; now_ms() < end;) {}
}

inline void run_until_stopped(Call call) { EVENTUALLY(dist_call_should_stop(call)); }

/// Arrives at the gate and then ends only when it is asked to, or killed.
TEST_OUTLINE_ Task stoppable(DistWorkerType type, Gate *gate, std::initializer_list<DistArg> args = {}) {
    return Task(type, args, [gate](Call call) {
        gate->pid = getpid();
        gate->arrived.add();
        run_until_stopped(call);
    });
}

TEST_OUTLINE_ Task counting(DistWorkerType type, Count *runs, std::initializer_list<DistArg> args = {}) {
    return Task(type, args, [runs](Call) { runs->add(); });
}

TEST_OUTLINE_ Task store(DistWorkerType type, int *to, int value) {
    return Task(type, {out(to)}, [value](Call call) { *arg(call) = value; });
}

TEST_OUTLINE_ Task copy(DistWorkerType type, const int *from, int *to) {
    return Task(type, {in(from), out(to)}, [](Call call) { *arg(call, 1) = *arg(call, 0); });
}

/// Appends a decimal digit, so that the number spells the order in which tasks ran.
TEST_OUTLINE_ Task append(DistWorkerType type, int *to, int digit) {
    return Task(type, {inout(to)}, [digit](Call call) { *arg(call) = *arg(call) * 10 + digit; });
}

TEST_OUTLINE_ Task increment(DistWorkerType type, int *number) {
    return Task(type, {inout(number)}, [](Call call) { ++*arg(call); });
}

/// Ends only if `parties` tasks run at the same time.
TEST_OUTLINE_ Task meeting(DistWorkerType type, Count *barrier, uint32_t parties, std::initializer_list<DistArg> args = {}) {
    return Task(type, args, [=](Call) { barrier->meet(parties); });
}

/// The word by which errors and dumps name a worker of the type.
inline const char *word_for(DistWorkerType type) { return type == THREAD ? "thread" : type == SUB ? "sub" : "chip"; }

/// Keeps the log for as long as it lives.
class Log {
  public:
    explicit Log(DistLogLevel level) {
        auto sink = [](void *user, int32_t level, const char *message) {
            Log &log = *static_cast<Log *>(user);
            pthread_mutex_lock(&log.lock);
            size_t used = std::strlen(log.text);
            std::snprintf(log.text + used, sizeof log.text - used, "%s\n", message);
            log.lines[level]++;
            pthread_mutex_unlock(&log.lock);
        };
        CHECK_OK(dist_set_log_sink(sink, this, level));
    }
    ~Log() { CHECK_OK(dist_set_log_sink(nullptr, nullptr, DIST_LOG_WARN)); }

    bool has(const char *part) {
        pthread_mutex_lock(&lock);
        bool found = std::strstr(text, part);
        pthread_mutex_unlock(&lock);
        return found;
    }

    /// By level.
    std::atomic<int> lines[DIST_LOG_DEBUG + 1] = {};

  private:
    pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    char text[1 << 16] = "";
};
