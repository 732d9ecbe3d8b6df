// Times two bodies that take turns. A ratio is the median of each round's own.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <vector>

#define MUST(call) ((call) == 0 ? (void)0 : (std::fprintf(stderr, "failed: %s\n", #call), std::exit(1)))

using Body = std::function<void()>;
inline int rounds = 15;

inline double nanoseconds(const Body &body) {
    const auto start = std::chrono::steady_clock::now();
    body();
    return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count();
}

inline double median(std::vector<double> values) {
    std::sort(values.begin(), values.end());
    return values[values.size() / 2];
}

struct Result {
    double ours, theirs, ratio;
};

inline Result compare(const Body &ours, const Body &theirs) {
    std::vector<double> a, b, ratios;
    for (int round = -1; round < rounds; round++) {
        const double one = nanoseconds(ours), other = nanoseconds(theirs);
        if (round >= 0) a.push_back(one), b.push_back(other), ratios.push_back(one / other);
    }
    return {median(a), median(b), median(ratios)};
}
