// What the factorisations share to make their matrices and to check their factors.
#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

/// In [-0.5, 0.5).
inline double noise(uint64_t seed) {
    seed *= 0x9e3779b97f4a7c15;
    seed = (seed ^ (seed >> 32)) * 0xbf58476d1ce4e5b9;
    return double(int64_t(seed)) * 0x1p-64;
}

inline double relative_error(const std::vector<double> &found, const std::vector<double> &expected) {
    double error = 0, norm = 0;
    for (size_t i = 0; i < expected.size(); i++) {
        error += (expected[i] - found[i]) * (expected[i] - found[i]);
        norm += expected[i] * expected[i];
    }
    return std::sqrt(error / norm);
}
