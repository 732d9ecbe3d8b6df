// Tiled Cholesky on OpenBLAS. The tiles of the lower triangle are stored one after another, each
// contiguous and column-major.
#pragma once

#include "graphs.hpp"

class Cholesky {
public:
    /// Loads OpenBLAS, so it must come before a runtime forks.
    Cholesky(size_t n, size_t tile);

    Graph graph() const;
    /// Writes the matrix A, which is the same every time.
    void fill(double *tiles) const;
    /// |Ax - LL'x| / |Ax| for a random x.
    double residual(const double *factor) const;

private:
    template <class Visit>
    void for_each_entry(Visit visit) const;

    size_t n_, tile_;
};

void execute_tile(Params params, void *output, void *const *inputs);
/// OpenBLAS's version, and the kernels it has chosen.
std::string openblas_description();
