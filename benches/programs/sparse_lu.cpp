#include "sparse_lu.hpp"

#include "vectors.hpp"

namespace {

/// A has its three middle diagonals of blocks, and one in 25 of the others.
bool is_in_matrix(size_t row, size_t column) {
    return (row <= column + 1 && column <= row + 1) || noise(~(row << 16 | column)) > 0.46;
}

/// `row` -= `factor` * `other`, from the column `first` on.
void subtract(double *__restrict row, double factor, const double *__restrict other, size_t first, size_t n) {
    for (size_t j = first; j < n; j++) row[j] -= factor * other[j];
}

}  // namespace

SparseLu::SparseLu(size_t side, size_t tile) : side_(side), tile_(tile) {
    if (side > 512 || tile > 512) fail("blocks and tile are at most 512");
    constexpr size_t ZERO = SIZE_MAX;
    std::vector<std::vector<size_t>> number(side, std::vector<size_t>(side, ZERO));
    const auto block = [&](size_t row, size_t column) {
        if (number[row][column] == ZERO) {
            number[row][column] = blocks_.size();
            blocks_.push_back({row, column});
        }
        return number[row][column];
    };
    for (size_t i = 0; i < side; i++)
        for (size_t j = 0; j < side; j++)
            if (is_in_matrix(i, j)) block(i, j);
    for (size_t k = 0; k < side; k++) {
        graph_.add(LU, tile, block(k, k));
        for (size_t i = k + 1; i < side; i++) {
            if (number[k][i] != ZERO) graph_.add(LU_ROW, tile, block(k, i), {block(k, k)});
            if (number[i][k] != ZERO) graph_.add(LU_COLUMN, tile, block(i, k), {block(k, k)});
        }
        for (size_t i = k + 1; i < side; i++)
            for (size_t j = k + 1; j < side; j++)
                if (number[i][k] != ZERO && number[k][j] != ZERO)
                    graph_.add(LU_UPDATE, tile, block(i, j), {block(i, k), block(k, j)});
    }
    graph_.num_buffers = blocks_.size();
    graph_.buffer_bytes = tile * tile * sizeof(double);
}

/// Calls `visit(offset, row, column)` in the order of memory.
template <class Visit>
void SparseLu::for_each_entry(Visit visit) const {
    size_t offset = 0;
    for (const Block &block : blocks_)
        for (size_t i = 0; i < tile_; i++)
            for (size_t j = 0; j < tile_; j++) visit(offset++, block.row * tile_ + i, block.column * tile_ + j);
}

/// The diagonal dominates, so no pivoting is needed.
double SparseLu::entry(size_t i, size_t j) const {
    const size_t n = side_ * tile_;
    return is_in_matrix(i / tile_, j / tile_) ? noise(i * n + j) + (i == j ? double(n) : 0) : 0;
}

void SparseLu::fill(double *blocks) const {
    for_each_entry([&](size_t at, size_t i, size_t j) { blocks[at] = entry(i, j); });
}

double SparseLu::residual(const double *factors) const {
    const size_t n = side_ * tile_;
    std::vector<double> x(n), ax(n), ux(n);
    for (size_t i = 0; i < n; i++) x[i] = noise(~i);
    for_each_entry([&](size_t at, size_t i, size_t j) {
        ax[i] += entry(i, j) * x[j];
        if (j >= i) ux[i] += factors[at] * x[j];
    });
    // The diagonal of L is 1, and is not stored.
    std::vector<double> lux = ux;
    for_each_entry([&](size_t at, size_t i, size_t j) {
        if (j < i) lux[i] += factors[at] * ux[j];
    });
    return relative_error(lux, ax);
}

void execute_block(Params params, void *output, void *const *inputs) {
    const size_t n = params.size;
    double *c = static_cast<double *>(output);
    const auto input = [&](size_t i) { return static_cast<const double *>(inputs[i]); };
    for (size_t i = 0; i < n; i++) {
        double *row = c + i * n;
        switch (params.kernel) {
        case LU:
            for (size_t k = 0; k < i; k++) subtract(row, row[k] /= c[k * n + k], c + k * n, k + 1, n);
            break;
        case LU_ROW:
            for (size_t k = 0; k < i; k++) subtract(row, input(0)[i * n + k], c + k * n, 0, n);
            break;
        case LU_COLUMN:
            for (size_t k = 0; k < n; k++) subtract(row, row[k] /= input(0)[k * n + k], input(0) + k * n, k + 1, n);
            break;
        case LU_UPDATE:
            for (size_t k = 0; k < n; k++) subtract(row, input(0)[i * n + k], input(1) + k * n, 0, n);
        }
    }
}
