// LU without pivoting of a matrix whose blocks are mostly zero. The blocks that the factors have
// are stored one after another, each contiguous and row-major.
#pragma once

#include "graphs.hpp"

class SparseLu {
public:
    /// A matrix of `side` by `side` blocks, each of `tile` by `tile` numbers.
    SparseLu(size_t side, size_t tile);

    Graph graph() const { return graph_; }
    /// Writes the matrix A, which is the same every time.
    void fill(double *blocks) const;
    /// |Ax - LUx| / |Ax| for a random x.
    double residual(const double *factors) const;

private:
    struct Block {
        size_t row, column;
    };

    template <class Visit>
    void for_each_entry(Visit visit) const;
    double entry(size_t i, size_t j) const;

    size_t side_, tile_;
    std::vector<Block> blocks_;
    Graph graph_;
};

void execute_block(Params params, void *output, void *const *inputs);
