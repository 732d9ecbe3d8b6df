// Random graphs of scalars and memrefs, against the same functions called one by one. This program
// runs under LeakSanitizer, and with `--full` under valgrind as well.
#include <algorithm>
#include <array>
#include <deque>
#include <mutex>
#include <random>
#include <thread>
#include <utility>

#include "common.hpp"

namespace {

constexpr size_t MOST_INPUTS = 12, MOST_OUTPUTS = 4, MOST_VALUES = MOST_INPUTS + MOST_OUTPUTS;

/// A scalar has rank 0. Every extent of a memref is 2, so it has 2^rank elements.
using Rank = size_t;
size_t size_of(Rank rank) { return rank == 0 ? WORD : 24 + 16 * rank; }
size_t type_of(Rank rank) { return rank == 0 ? SCALAR : TENSOR; }

uint64_t mix(uint64_t state, uint64_t value) { return (state ^ value) * 0x9e3779b97f4a7c15 + (state >> 29); }

/// Makes a cell hold the value `seed`. A circuit's own copy has `aligned` equal to `allocated`.
void write_value(void *cell, Rank rank, uint64_t seed, bool is_copy) {
    auto *words = static_cast<uint64_t *>(cell);
    if (rank == 0) return void(*words = seed);
    Vector data = new_vector(size_t(1) << rank);
    if (is_copy) data.aligned = data.allocated;
    std::memcpy(cell, &data, 24);
    for (size_t i = 0; i < rank; i++) words[3 + i] = 2, words[3 + rank + i] = size_t(1) << (rank - 1 - i);
    for (size_t i = 0; i < size_t(1) << rank; i++) data.aligned[i] = seed + i;
}

uint64_t read_value(const void *cell, Rank rank) {
    if (rank == 0) return *static_cast<const uint64_t *>(cell);
    const uint64_t *data = static_cast<const Vector *>(cell)->aligned;
    for (size_t i = 0; i < size_t(1) << rank; i++) CHECK_EQ(data[i], data[0] + i);
    CHECK_EQ(static_cast<const uint64_t *>(cell)[2 + 2 * rank], 1);
    return data[0];
}

/// A task's context.
struct Plan {
    uint64_t salt;
    size_t outputs;
    /// Outputs first.
    std::vector<Rank> ranks;
    std::atomic<int> runs{0};
};

void perform(void *const *cells, Plan *plan) {
    plan->runs++;
    uint64_t state = plan->salt;
    for (size_t i = plan->outputs; i < plan->ranks.size(); i++) state = mix(state, read_value(cells[i], plan->ranks[i]));
    for (size_t i = 0; i < plan->outputs; i++) {
        CHECK_EQ(reinterpret_cast<uintptr_t>(cells[i]) % 512, 0);
        write_value(cells[i], plan->ranks[i], mix(state, i), false);
    }
    if (plan->salt % 64 == 0) sleep_us(200);
}

template <size_t>
using Pointer = void *;
template <size_t... I>
void entry(Pointer<I>... cells, Plan *plan) {
    void *const all[] = {cells..., nullptr};
    perform(all, plan);
}
template <size_t... I>
WorkFunction entry_for(std::index_sequence<I...>) {
    return work(entry<I...>);
}
/// By the number of cells.
template <size_t... N>
std::array<WorkFunction, sizeof...(N)> make_entries(std::index_sequence<N...>) {
    return {entry_for(std::make_index_sequence<N>())...};
}
const auto entries = make_entries(std::make_index_sequence<MOST_VALUES + 1>());

/// Passes all the words, of which the library reads as many as it needs.
template <size_t... I>
void create(bool in_groups, Plan &plan, const size_t *words, std::index_sequence<I...>) {
    const size_t values = plan.ranks.size();
    (in_groups ? _dfr_create_async_task_vec : _dfr_create_async_task)(entries[values], &plan, values - plan.outputs,
                                                                      plan.outputs, words[I]...);
}

struct Value {
    void *future;
    Rank rank;
    uint64_t expected;
    bool is_output;
    /// The data of a memref output, once it has been awaited.
    void *ours = nullptr;
};

void run_graph(uint64_t seed) {
    std::mt19937_64 random(seed);
    const auto below = [&](size_t limit) { return size_t(random() % limit); };
    const auto any_rank = [&] { return below(2) ? 0 : 1 + below(4); };
    std::vector<Value> live;
    std::vector<void *> results;
    std::deque<Plan> plans;
    const auto check = [&](Value &value) {
        void *cell = _dfr_await_future(value.future);
        if (read_value(cell, value.rank) != value.expected) FAIL("a wrong value with seed %lu", seed);
        if (value.is_output && value.rank != 0 && !value.ours) {
            results.push_back(value.ours = static_cast<Vector *>(cell)->allocated);
        }
    };
    const auto add_task = [&] {
        Plan &plan = plans.emplace_back();
        plan.salt = random(), plan.outputs = below(MOST_OUTPUTS + 1);
        const bool in_groups = below(4) == 0;
        size_t words[4 * MOST_VALUES] = {}, *word = words;
        void *futures[MOST_OUTPUTS], *addresses[MOST_VALUES];
        const auto pass = [&](void *address, Rank rank) {
            void *&member = addresses[plan.ranks.size()] = address;
            if (in_groups) *word++ = 1;
            *word++ = reinterpret_cast<size_t>(in_groups ? &member : member);
            *word++ = size_of(rank), *word++ = type_of(rank);
            plan.ranks.push_back(rank);
        };
        for (size_t i = 0; i < plan.outputs; i++) pass(&futures[i], any_rank());
        uint64_t state = plan.salt;
        for (size_t left = live.empty() ? 0 : below(MOST_INPUTS + 1); left > 0; left--) {
            const Value &input = live[below(live.size())];
            pass(input.future, input.rank);
            state = mix(state, input.expected);
        }
        create(in_groups, plan, words, std::make_index_sequence<4 * MOST_VALUES>());
        for (size_t i = 0; i < plan.outputs; i++) live.push_back({futures[i], plan.ranks[i], mix(state, i), true});
    };

    // Outside a call nothing is freed for the caller, so it has to drop every future.
    const bool is_in_call = below(8) != 0;
    if (is_in_call) _dfr_start(1, false, nullptr);
    const size_t eagerness = below(8);
    for (size_t steps = below(400); steps > 0; steps--) {
        if (below(5) == 0) {
            const Rank rank = any_rank();
            const uint64_t value = random();
            void *cell = std::malloc(size_of(rank));
            write_value(cell, rank, value, true);
            live.push_back({_dfr_make_ready_future(cell, rank != 0), rank, value, false});
        } else {
            add_task();
        }
        if (below(30) == 0 && !live.empty()) check(live[below(live.size())]);
        for (size_t left = below(eagerness + 1); left > 0 && !live.empty(); left--) {
            std::swap(live[below(live.size())], live.back());
            _dfr_deallocate_future(live.back().future);
            live.pop_back();
        }
    }
    for (Value &value : live) {
        if (below(2)) check(value);
        if (!value.is_output || !is_in_call) _dfr_deallocate_future(value.future);
    }
    if (is_in_call) _dfr_stop(1);
    for (Plan &plan : plans) {
        if (is_in_call) CHECK_EQ(plan.runs, 1);
        EVENTUALLY(plan.runs == 1);
    }
    if (!is_in_call) {
        // Its tasks may still be reading the plans and the results.
        static std::mutex mutex;
        static auto &kept = *new std::deque<std::pair<std::deque<Plan>, std::vector<void *>>>;
        const std::lock_guard<std::mutex> lock(mutex);
        kept.emplace_back(std::move(plans), std::move(results));
        return;
    }
    for (void *data : results) std::free(data);
}

}  // namespace

CASE(one_call_at_a_time) {
    for (const char *threads : {"1", "2", "5"}) {
        Session session;
        setenv("DFR_NUM_THREADS", threads, 1);
        for (uint64_t seed = 0; seed < 60; seed++) run_graph(1000 * *threads + seed);
    }
}

CASE(overlapping_calls) {
    Session session;
    setenv("DFR_NUM_THREADS", "3", 1);
    std::vector<std::thread> callers;
    for (uint64_t caller = 0; caller < 4; caller++) {
        callers.emplace_back([caller] {
            for (uint64_t seed = 0; seed < 40; seed++) {
                run_graph(1000 * caller + seed);
                if (seed % 8 == 0) _dfr_terminate();
            }
        });
    }
    for (std::thread &caller : callers) caller.join();
}
