#include "cholesky.hpp"

#include <cblas.h>
#include <dlfcn.h>

#include <cstdlib>

#include "vectors.hpp"

namespace {

// OpenBLAS is loaded on demand: linked in, it would start threads before `main`, and add its size
// to the cases that measure a fork or the resident memory.
struct {
    decltype(&cblas_dgemm) gemm;
    decltype(&cblas_dsyrk) syrk;
    decltype(&cblas_dtrsm) trsm;
    void (*potrf)(const char *, const blasint *, double *, const blasint *, blasint *, size_t);
    decltype(&openblas_get_config) config;
    decltype(&openblas_get_corename) corename;
} blas;

template <class Function>
void find(void *library, const char *symbol, Function &function) {
    function = reinterpret_cast<Function>(dlsym(library, symbol));
    if (!function) fail(dlerror());
}

void load_openblas() {
    setenv("OPENBLAS_NUM_THREADS", "1", 1);
    void *library = dlopen("libopenblas.so.0", RTLD_NOW);
    if (!library) fail(dlerror());
    find(library, "cblas_dgemm", blas.gemm);
    find(library, "cblas_dsyrk", blas.syrk);
    find(library, "cblas_dtrsm", blas.trsm);
    find(library, "dpotrf_", blas.potrf);
    find(library, "openblas_get_config", blas.config);
    find(library, "openblas_get_corename", blas.corename);
}

size_t tile_at(size_t row, size_t column) { return row * (row + 1) / 2 + column; }

/// The diagonal dominates, so the matrix is positive definite.
double entry(size_t n, size_t i, size_t j) { return noise(i * n + j) + (i == j ? double(n) : 0); }

}  // namespace

Cholesky::Cholesky(size_t n, size_t tile) : n_(n), tile_(tile) {
    if (n % tile || n / tile > 512) fail("n must be a multiple of tile, at most 512 times it");
    load_openblas();
}

Graph Cholesky::graph() const {
    const size_t side = n_ / tile_;
    Graph graph;
    graph.num_buffers = tile_at(side, 0);
    graph.buffer_bytes = tile_ * tile_ * sizeof(double);
    graph.tasks.reserve(side * (side + 1) * (side + 2) / 6);
    for (size_t k = 0; k < side; k++) {
        graph.add(POTRF, tile_, tile_at(k, k));
        for (size_t i = k + 1; i < side; i++)
            graph.add(TRSM, tile_, tile_at(i, k), {tile_at(k, k)});
        for (size_t i = k + 1; i < side; i++) {
            for (size_t j = k + 1; j < i; j++)
                graph.add(GEMM, tile_, tile_at(i, j), {tile_at(i, k), tile_at(j, k)});
            graph.add(SYRK, tile_, tile_at(i, i), {tile_at(i, k)});
        }
    }
    return graph;
}

/// Calls `visit(offset, row, column)` for the lower triangle, in the order of memory.
template <class Visit>
void Cholesky::for_each_entry(Visit visit) const {
    size_t offset = 0;
    for (size_t top = 0; top < n_; top += tile_)
        for (size_t j = 0; j < top + tile_; j++, offset += tile_)
            for (size_t i = std::max(top, j); i < top + tile_; i++) visit(offset + i - top, i, j);
}

void Cholesky::fill(double *tiles) const {
    for_each_entry([&](size_t at, size_t i, size_t j) { tiles[at] = entry(n_, i, j); });
}

double Cholesky::residual(const double *factor) const {
    std::vector<double> x(n_), ax(n_), ltx(n_), lltx(n_);
    for (size_t i = 0; i < n_; i++) x[i] = noise(~i);
    for_each_entry([&](size_t at, size_t i, size_t j) {
        const double a = entry(n_, i, j);
        ax[i] += a * x[j];
        if (i != j) ax[j] += a * x[i];
        ltx[j] += factor[at] * x[i];
    });
    for_each_entry([&](size_t at, size_t i, size_t j) { lltx[i] += factor[at] * ltx[j]; });
    return relative_error(lltx, ax);
}

void execute_tile(Params params, void *output, void *const *inputs) {
    const blasint n = params.size;
    double *c = static_cast<double *>(output);
    const auto input = [&](size_t i) { return static_cast<const double *>(inputs[i]); };
    // A failure to factor shows in the residual.
    blasint info;
    switch (params.kernel) {
    case POTRF:
        return blas.potrf("L", &n, c, &n, &info, 1);
    case TRSM:
        return blas.trsm(CblasColMajor, CblasRight, CblasLower, CblasTrans, CblasNonUnit, n, n, 1,
                         input(0), n, c, n);
    case SYRK:
        return blas.syrk(CblasColMajor, CblasLower, CblasNoTrans, n, n, -1, input(0), n, 1, c, n);
    case GEMM:
        return blas.gemm(CblasColMajor, CblasNoTrans, CblasTrans, n, n, n, -1, input(0), n,
                         input(1), n, 1, c, n);
    }
}

std::string openblas_description() {
    load_openblas();
    return std::string(blas.config()) + "; kernels in use: " + blas.corename();
}
