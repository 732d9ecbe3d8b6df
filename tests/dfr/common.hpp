#pragma once

#include <malloc.h>

#include <functional>
#include <string>
#include <tuple>
#include <vector>

#include "abi.hpp"
#include "leaks.hpp"

using namespace test;

/// A memref cell.
template <size_t rank>
struct Memref {
    uint64_t *allocated, *aligned;
    int64_t offset, sizes[rank], strides[rank];
};
using Vector = Memref<1>;

/// Fresh data, as a work function allocates it: `aligned` is past the start.
inline Vector new_vector(size_t size) {
    auto *start = static_cast<uint64_t *>(std::malloc(8 * size + 64));
    auto *aligned = reinterpret_cast<uint64_t *>((reinterpret_cast<uintptr_t>(start) | 63) + 1);
    return {start, aligned, 0, {int64_t(size)}, {1}};
}

inline void *ready(uint64_t value) {
    auto *cell = static_cast<uint64_t *>(std::malloc(WORD));
    *cell = value;
    return _dfr_make_ready_future(cell, 0);
}

inline uint64_t await(void *future) { return *static_cast<uint64_t *>(_dfr_await_future(future)); }

/// A task with one scalar output and scalar inputs.
template <class F, class... In>
void *task(F *function, void *context, In... inputs) {
    void *out = nullptr;
    std::apply(
        [&](auto... words) {
            _dfr_create_async_task(work(function), context, sizeof...(In), 1, &out, WORD, SCALAR, words...);
        },
        std::tuple_cat(std::make_tuple(inputs, WORD, SCALAR)...));
    return out;
}

inline void seven(uint64_t *out) { *out = 7; }
inline void increment(uint64_t *out, const uint64_t *in) { *out = *in + 1; }
/// Gives 0 once the gate is open.
inline void gated(uint64_t *out, Gate *gate) {
    gate->pass();
    *out = 0;
}

/// One circuit call.
struct Circuit {
    Circuit() { _dfr_start(1, false, nullptr); }
    ~Circuit() { _dfr_stop(1); }
};

/// Ends the runtime with the case, after which the harness checks that nothing is left.
struct Session {
    ~Session() { _dfr_terminate(); }
};

inline void small_call() {
    Circuit call;
    CHECK_EQ(await(task(increment, nullptr, task(seven, nullptr))), 8);
}

/// The task threads that a call starts. One more thread supervises them.
inline int threads_started() {
    const int before = count_threads();
    small_call();
    return count_threads() - before - 1;
}

inline long long heap_in_use() {
    const struct mallinfo2 info = mallinfo2();
    return info.uordblks + info.hblkhd;
}

struct Outcome {
    int status;
    /// Standard output and standard error.
    std::string text;
};

/// Runs `body` in a forked child, which then calls `exit(0)`.
inline Outcome in_child(const std::function<void()> &body) {
    int ends[2];
    CHECK_EQ(pipe(ends), 0);
    const pid_t child = fork();
    if (child == 0) {
        alarm(PATIENCE_MS / 1000);
        dup2(ends[1], 1), dup2(ends[1], 2);
        body();
        std::exit(0);
    }
    close(ends[1]);
    Outcome outcome{};
    char part[256];
    for (ssize_t bytes; (bytes = read(ends[0], part, sizeof part)) > 0;) outcome.text.append(part, bytes);
    close(ends[0]);
    CHECK_EQ(waitpid(child, &outcome.status, 0), child);
    return outcome;
}

/// The same, for a child that must succeed. Gives what it printed.
inline std::string output_of(const std::function<void()> &body) {
    const Outcome outcome = in_child(body);
    if (outcome.status != 0) FAIL("the child ended with %#x: %s", outcome.status, outcome.text.c_str());
    return outcome.text;
}

#define CHECK_ABORTS(part, ...)                                                 \
    do {                                                                        \
        const Outcome outcome_ = in_child([&] { __VA_ARGS__; });                \
        CHECK_CONTAINS(outcome_.text.c_str(), part);                            \
        CHECK(WIFSIGNALED(outcome_.status) && WTERMSIG(outcome_.status) == SIGABRT); \
    } while (false)
