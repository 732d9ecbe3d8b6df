// graphs SHAPE TASKS keep|drop: the nanoseconds that one task takes, in the median circuit call.
// The program links to no runtime: whichever library is preloaded serves it.
//
// A call is timed from _dfr_start to _dfr_stop. With `keep` it drops no output, as compiled circuits
// never do; with `drop` it drops each after its last use.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <unistd.h>
#include <vector>

#include "../../tests/dfr/abi.hpp"

namespace {

bool drops;

void increment(uint64_t *out, const uint64_t *in) { *out = *in + 1; }
void add(uint64_t *out, const uint64_t *left, const uint64_t *right) { *out = *left + *right; }

void *zero() { return _dfr_make_ready_future(std::calloc(1, WORD), 0); }

void *next(void *in) {
    void *out;
    _dfr_create_async_task(work(increment), nullptr, 1, 1, &out, WORD, SCALAR, in, WORD, SCALAR);
    return out;
}

void done_with(void *future) {
    if (drops) _dfr_deallocate_future(future);
}

uint64_t result(void *future) {
    const uint64_t value = *static_cast<uint64_t *>(_dfr_await_future(future));
    done_with(future);
    return value;
}

/// Each of these makes about `tasks` tasks from `source`, and says whether the result is right.
bool chain(void *source, size_t tasks) {
    void *last = next(source);
    for (size_t i = 1; i < tasks; i++) {
        void *previous = last;
        last = next(previous);
        done_with(previous);
    }
    return result(last) == tasks;
}

bool fan_out(void *source, size_t tasks) {
    void *root = next(source);
    std::vector<void *> leaves(tasks - 1);
    for (void *&leaf : leaves) leaf = next(root);
    done_with(root);
    return std::all_of(leaves.begin(), leaves.end(), [](void *leaf) { return result(leaf) == 2; });
}

bool tree(void *source, size_t tasks) {
    std::vector<void *> nodes;
    nodes.reserve(tasks);
    while (nodes.size() < tasks / 2) nodes.push_back(next(source));
    for (size_t i = 0; i + 1 < nodes.size(); i += 2) {
        void *sum;
        _dfr_create_async_task(work(add), nullptr, 2, 1, &sum, WORD, SCALAR, nodes[i], WORD, SCALAR,
                               nodes[i + 1], WORD, SCALAR);
        nodes.push_back(sum);
        done_with(nodes[i]);
        done_with(nodes[i + 1]);
    }
    return result(nodes.back()) == tasks / 2;
}

}  // namespace

int main(int argc, char **argv) {
    const std::string shape = argc == 4 ? argv[1] : "";
    const auto graph = shape == "chain" ? chain : shape == "fan-out" ? fan_out : shape == "tree" ? tree : nullptr;
    const long tasks = graph ? std::atol(argv[2]) : 0;
    if (tasks < 2) return std::fputs("usage: graphs chain|fan-out|tree TASKS keep|drop\n", stderr), 2;
    drops = argv[3] == std::string("drop");

    using Clock = std::chrono::steady_clock;
    std::vector<double> times;
    Clock::time_point end;
    // The first call starts the runtime, and is left out.
    while (times.size() < 6 || Clock::now() < end) {
        const auto began = Clock::now();
        _dfr_start(1, false, nullptr);
        void *source = zero();
        const bool is_right = graph(source, tasks);
        _dfr_deallocate_future(source);
        _dfr_stop(1);
        if (!is_right) return std::fputs("wrong result\n", stderr), 1;
        if (times.empty()) end = Clock::now() + std::chrono::milliseconds(250);
        times.push_back(std::chrono::duration<double, std::nano>(Clock::now() - began).count());
    }
    std::sort(times.begin() + 1, times.end());
    std::printf("%.1f\n", times[(times.size() + 1) / 2] / tasks);
    std::fflush(stdout);
    // HPX's threads would otherwise outlive what they use.
    _exit(0);
}
