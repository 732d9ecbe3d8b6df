// Waiting between a test and its tasks. In arena memory these work across processes.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>

#include <atomic>
#include <climits>

#include "cases.hpp"

namespace test {

/// How long something that must happen may take, on a loaded machine, before it counts as a hang.
constexpr int PATIENCE_MS = 20000;

inline double now_ms(clockid_t clock = CLOCK_MONOTONIC) {
    timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

inline void sleep_us(long us) {
    timespec left = {us / 1000000, us % 1000000 * 1000};
    while (nanosleep(&left, &left) != 0) {}
}

inline void sleep_ms(long ms) { sleep_us(ms * 1000); }

/// Gives something that must not happen the time to happen. Load can only hide a bug here, never
/// fail a sound library.
inline void settle() { sleep_ms(40); }

/// Polls a condition until it holds.
#define EVENTUALLY(...)                                                                      \
    for (double end_ = ::test::now_ms() + ::test::PATIENCE_MS; !(__VA_ARGS__); ::test::sleep_us(300)) \
        if (::test::now_ms() > end_) FAIL("never came true: %s", #__VA_ARGS__)

/// A number that only grows, and can be slept on. Zeroed memory is a valid one.
class Count {
  public:
    operator uint32_t() const { return value.load(); }

    /// Returns the number before.
    __attribute__((noinline)) uint32_t add() {
        uint32_t before = value.fetch_add(1);
        syscall(SYS_futex, &value, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
        return before;
    }

    __attribute__((noinline)) void await(uint32_t least, const char *file = __builtin_FILE(),
                                         int line = __builtin_LINE()) {
        double end = now_ms() + PATIENCE_MS;
        for (uint32_t seen; (seen = value.load()) < least;) {
            if (now_ms() > end) fail(file, line, "a count stayed at %u, short of %u", seen, least);
            timespec slice = {1, 0};
            syscall(SYS_futex, &value, FUTEX_WAIT, seen, &slice, nullptr, 0);
        }
    }

    /// A barrier: returns once `parties` have called it.
    void meet(uint32_t parties, const char *file = __builtin_FILE(), int line = __builtin_LINE()) {
        add();
        await(parties, file, line);
    }

  private:
    std::atomic<uint32_t> value{0};
};

/// Holds tasks in the middle of their run until the test opens it.
struct Gate {
    Count arrived, opened;
    /// The process that arrived last.
    std::atomic<int> pid{0};

    /// For the task: says that it has started, and sleeps until the gate is open.
    void pass(const char *file = __builtin_FILE(), int line = __builtin_LINE()) {
        pid = getpid();
        arrived.add();
        opened.await(1, file, line);
    }

    /// For the test: sleeps until that many tasks have arrived.
    void await(uint32_t tasks = 1, const char *file = __builtin_FILE(), int line = __builtin_LINE()) {
        arrived.await(tasks, file, line);
    }

    void open() { opened.add(); }
};

}  // namespace test
