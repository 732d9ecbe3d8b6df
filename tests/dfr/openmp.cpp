// How tasks share the CPUs with their OpenMP regions.
#include <dlfcn.h>

#include <thread>

#include "common.hpp"

namespace {

/// The library with the loops.
struct Loops {
    Session session;
    void *library = dlopen(LOOPS, RTLD_NOW | RTLD_LOCAL);
    void (*region)() = reinterpret_cast<void (*)()>(dlsym(library, "region"));
    std::atomic<int> &peak = *static_cast<std::atomic<int> *>(dlsym(library, "peak"));

    // OpenMP's threads end when they please.
    Loops() { check_leaks = false; }

    /// The team of a task that has the machine to itself.
    int lone_team() const {
        Circuit call;
        return await(task(region, nullptr, task(seven, nullptr)));
    }

    /// Gives the smallest team among `width` tasks that become ready together.
    int run_wide(int width) const {
        Circuit call;
        Gate gate;
        void *root = task(gated, &gate);
        std::vector<void *> tasks;
        for (int i = 0; i < width; i++) tasks.push_back(task(region, nullptr, root));
        // Uneven, so that tasks of several depths are ready at once.
        for (int i = 0; i < width; i += 3) task(region, nullptr, task(region, nullptr, tasks[i]));
        gate.open();
        int smallest = INT_MAX;
        for (void *future : tasks) smallest = std::min<int>(smallest, await(future));
        return smallest;
    }
};

/// By default there is a task thread for each.
int usable_cpus() {
    unsetenv("DFR_NUM_THREADS"), unsetenv("OMP_NUM_THREADS");
    return std::stoi(output_of([] { std::printf("%d", threads_started()); }));
}

}  // namespace

CASE(regions_fill_the_machine_and_no_more) {
    const int cpus = usable_cpus();
    Loops loops;
    CHECK_EQ(loops.lone_team(), cpus);
    std::thread other([&] { loops.run_wide(cpus + 1); });
    const int smallest = loops.run_wide(4 * cpus);
    other.join();
    CHECK_EQ(smallest, 1);
    CHECK_EQ(loops.peak, cpus);
}

// Both of these show a team that is too large only if the threads keep a usual pace, so they retry.
CASE(the_first_task_leaves_room_for_those_that_follow) {
    const int cpus = usable_cpus();
    Loops loops;
    loops.lone_team();
    const auto first_team = [&] {
        Circuit call;
        void *source = task(seven, nullptr), *first = task(loops.region, nullptr, source);
        // Long enough for a thread to wake, as when a circuit copies a tensor.
        for (const double until = now_ms() + 0.3; now_ms() < until;) sched_yield();
        for (int i = 1; i < cpus; i++) task(loops.region, nullptr, source);
        return await(first);
    };
    EVENTUALLY(first_team() == 1 && first_team() == 1 && first_team() == 1 && first_team() == 1);
}

CASE(a_lone_task_beside_a_crowd_gets_one_core) {
    const int cpus = usable_cpus();
    Loops loops;
    const auto largest_team = [&] {
        Circuit call;
        Gate gate;
        void *root = task(gated, &gate);
        std::vector<void *> chain{root};
        for (int i = 0; i < 6; i++) chain.push_back(task(loops.region, nullptr, chain.back()));
        for (int i = 0; i < 12 * cpus; i++) task(loops.region, nullptr, chain[1]);
        gate.open();
        uint64_t largest = 0;
        for (size_t i = 3; i < chain.size(); i++) largest = std::max(largest, await(chain[i]));
        return largest;
    };
    EVENTUALLY(largest_team() == 1);
}

CASE(a_given_team_size_is_kept) {
    const int cpus = usable_cpus();
    setenv("OMP_NUM_THREADS", "2", 1);
    Loops loops;
    const int smallest = loops.run_wide(4 * cpus);
    CHECK_EQ(smallest, 2);
    CHECK(loops.peak <= std::max(cpus, 2));
}

CASE(given_task_threads_divide_the_cpus) {
    const int cpus = usable_cpus();
    Loops loops;
    for (const int threads : {1, 2, 2 * cpus}) {
        setenv("DFR_NUM_THREADS", std::to_string(threads).c_str(), 1);
        CHECK_EQ(loops.lone_team(), std::max(cpus / threads, 1));
        _dfr_terminate();
    }
}

CASE(an_awaiting_task_lends_its_cores) {
    const int cpus = usable_cpus();
    Loops loops;
    Circuit call;
    std::atomic<void *> other{};
    void *waiter = task(reinterpret_cast<void (*)()>(dlsym(loops.library, "await_then_region")), &other);
    settle();
    other = task(loops.region, nullptr, task(seven, nullptr));
    CHECK(await(waiter) >= 1);
    CHECK(loops.peak <= cpus);
}
