// Runs random programs on a worker, one for each of its clients.
#pragma once

#include <list>
#include <thread>

#include "client.hpp"

namespace test {

class Runner {
  public:
    /// Children killed from outside.
    uint32_t kills = 0;

    Runner(uint64_t seed, const Recipe &recipe)
        : first(describe(seed, Generator::make(seed, recipe))), worker(config(first), UNSTARTED) {
        auto *victims = share<std::atomic<int>>(worker, recipe, 2 * MOST_CHILDREN);
        for (uint64_t i = 0; i < recipe.clients; i++) {
            uint64_t own = seed + (i << 32);
            // A drain would wait for the long tasks.
            bool uses_job = recipe.has_long_tasks || scramble(own) % 3 == 0;
            clients.emplace_back(worker, own, i ? Generator::make(own, recipe, &first) : first, uses_job, victims);
        }
        if (recipe.has_long_tasks) gate = share<Gate>(worker, recipe, 1);
        DistStatus status = dist_worker_init(worker);
        has_served = status == DIST_SERVED;
        if (!has_served) CHECK_OK(status);
    }

    void run() {
        if (has_served) return;
        uint64_t arena_before = worker.counters().arena_in_use;
        if (gate) start_long_tasks();
        std::vector<std::thread> others;
        for (auto other = ++clients.begin(); other != clients.end(); ++other) others.emplace_back([other] { other->run(); });
        clients.front().run();
        for (std::thread &other : others) other.join();
        if (gate) gate->open(), worker.drain();

        uint32_t killed = 0;
        for (const Client &client : clients) kills += client.kills, killed += client.killed_ops();
        if (killed > kills) FAIL("%u kills ended %u tasks", kills, killed);
        EVENTUALLY(worker.counters().arena_in_use == arena_before && worker.counters().staging_in_use == 0);
        DistCounters counters = worker.counters();
        CHECK_EQ(counters.succeeded + counters.failed + counters.cancelled, counters.submitted);
    }

  private:
    const Program first;
    /// They outlive the worker, whose tasks they run.
    std::list<Client> clients;
    Worker worker;
    Gate *gate = nullptr;
    bool has_served;

    static Program describe(uint64_t seed, Program program) {
        std::snprintf(context, sizeof context, "DISTWORKER_TEST_SEED=%llu (level %d, %u threads, %u subs, %u chips, window %u, helping %d)",
                      (unsigned long long)seed, program.level, program.threads, program.subs, program.chips, program.window, program.helping);
        return program;
    }

    static Config config(const Program &program) {
        uint32_t spare = program.recipe.has_long_tasks;
        Config config(program.threads + spare, program.subs + spare, program.chips + spare);
        config.level = program.level;
        config.window = program.window ? program.window + 6 * spare : 0;
        config.flags = program.helping ? 0 : DIST_CONFIG_NO_HELPING;
        if (program.level > 3 && !program.recipe.board) config.num_hosts = program.recipe.hosts;
        config.copy_bytes = copy_bytes(program);
        return config;
    }

    /// On the first host, they take the workers that no program pins a task to.
    void start_long_tasks() {
        for (DistWorkerType type : {THREAD, SUB, CHIP}) worker.submit(gated(type, gate).pin(first.workers(type)));
        gate->await(3);
        for (DistWorkerType type : {THREAD, SUB, CHIP}) worker.submit(nop(type).group(first.workers(type) + 1).pin(0));
    }
};

/// The seed to run alone, if the environment names one; else 0.
inline uint64_t chosen_seed() {
    const char *text = std::getenv("DISTWORKER_TEST_SEED");
    return text ? std::strtoull(text, nullptr, 10) : 0;
}

inline void run_programs(uint64_t first_seed, uint64_t count, const Recipe &recipe) {
    if (chosen_seed()) first_seed = chosen_seed(), count = 1;
    for (uint64_t seed = first_seed; seed < first_seed + count; seed++) Runner(seed, recipe).run();
}

}  // namespace test
