// Recursive searches. Every call is a task, which starts one for each of its children, waits for
// them and adds up their results. There is no cut-off below which calls are plain.
#pragma once

#include "harness.hpp"

#define RECURSION_USAGE "fib, queens [n=] [samples=]"

/// A call of the naive Fibonacci function.
struct Fib {
    static constexpr size_t MAX_CHILDREN = 2, DEFAULT_N = 24, MAX_N = 40;

    uint32_t n;

    static Fib root(size_t n) { return {uint32_t(n)}; }
    /// What the call adds to the results of its children.
    uint64_t value() const { return n == 1; }

    template <class Visit>
    void for_each_child(Visit visit) const {
        if (n < 2) return;
        visit(Fib{n - 1});
        visit(Fib{n - 2});
    }
};

/// A board with a queen in each of its first `placed` rows. The search counts the full boards.
struct Queens {
    static constexpr size_t MAX_CHILDREN = 14, DEFAULT_N = 10, MAX_N = MAX_CHILDREN;

    int8_t side, placed, columns[MAX_N];

    static Queens root(size_t n) { return {int8_t(n), 0, {}}; }
    uint64_t value() const { return placed == side; }

    template <class Visit>
    void for_each_child(Visit visit) const {
        for (int8_t column = 0; placed < side && column < side; column++) {
            if (is_attacked(column)) continue;
            Queens next = *this;
            next.columns[next.placed++] = column;
            visit(next);
        }
    }

private:
    bool is_attacked(int column) const {
        for (int row = 0; row < placed; row++) {
            const int across = columns[row] - column, down = placed - row;
            if (across == 0 || across == down || across == -down) return true;
        }
        return false;
    }
};

/// The results of a call's children, which tasks fill in.
template <class Call>
class Parts {
public:
    uint64_t *add() { return &values_[count_++]; }

    uint64_t total(const Call &call) const {
        uint64_t sum = call.value();
        for (size_t i = 0; i < count_; i++) sum += values_[i];
        return sum;
    }

private:
    uint64_t values_[Call::MAX_CHILDREN];
    size_t count_ = 0;
};

template <class Call>
uint64_t search_serially(const Call &call, size_t &calls) {
    uint64_t sum = call.value();
    calls++;
    call.for_each_child([&](const Call &child) { sum += search_serially(child, calls); });
    return sum;
}

template <class Call, class Search>
void benchmark_search(Options &options, Search search) {
    const size_t n = options.count("n", Call::DEFAULT_N), samples = options.count("samples", 3);
    if (n > Call::MAX_N) options.refuse("n is at most " + std::to_string(Call::MAX_N));
    options.refuse_unread();
    size_t calls = 0;
    const Call root = Call::root(n);
    const uint64_t expected = search_serially(root, calls);
    report("ns_per_task", time_per_task(samples, calls, [&] { expect(search(root), expected); }));
}

inline bool is_recursion(const Options &options) {
    return options.name == "fib" || options.name == "queens";
}

/// Times `search`, which gives the result of either kind of root.
template <class Search>
void benchmark_recursion(Options &options, Search search) {
    if (options.name == "fib")
        benchmark_search<Fib>(options, search);
    else
        benchmark_search<Queens>(options, search);
}
