#include "kernels.h"

#include <math.h>

/* The side of the square of sums that update_tile keeps in vector registers. */
enum { PANEL = 4 };

static double *row(Block a, size_t i) { return a.at + i * a.stride; }

static void subtract_scaled(double *restrict y, const double *restrict x, double scale, size_t n) {
    for (size_t j = 0; j < n; j++) y[j] -= scale * x[j];
}

size_t factor_tile(Block a) {
    for (size_t i = 0; i < a.rows; i++) {
        double *u = row(a, i);
        for (size_t k = 0; k < i; k++) {
            subtract_scaled(u + i, row(a, k) + i, row(a, k)[i], a.cols - i);
        }
        if (!(u[i] > 0)) return i;
        u[i] = sqrt(u[i]);
        for (size_t j = i + 1; j < a.cols; j++) u[j] /= u[i];
    }
    return a.rows;
}

void divide_tile(Block u, Block b) {
    for (size_t i = 0; i < b.rows; i++) {
        double *x = row(b, i), pivot = row(u, i)[i];
        for (size_t k = 0; k < i; k++) subtract_scaled(x, row(b, k), row(u, k)[i], b.cols);
        for (size_t j = 0; j < b.cols; j++) x[j] /= pivot;
    }
}

/* A tile cut into contiguous strips of PANEL columns, the last padded with zeros. In the matrix
 * itself each row of a strip lies on another page. */
typedef double Strips[TILE / PANEL][TILE][PANEL];

static void pack(Block a, Strips strips) {
    for (size_t k = 0; k < a.rows; k++) {
        for (size_t j = 0; j < a.cols; j += PANEL) {
            for (size_t p = 0; p < PANEL; p++) {
                strips[j / PANEL][k][p] = j + p < a.cols ? row(a, k)[j + p] : 0;
            }
        }
    }
}

void update_tile(Block a, Block b, Block c) {
    Strips left, right;
    pack(a, left);
    pack(b, right);
    for (size_t i = 0; i < c.rows; i += PANEL) {
        for (size_t j = a.at == b.at ? i : 0; j < c.cols; j += PANEL) {
            double sum[PANEL][PANEL] = {{0}};
            for (size_t k = 0; k < a.rows; k++) {
                for (size_t p = 0; p < PANEL; p++) {
                    for (size_t q = 0; q < PANEL; q++) {
                        sum[p][q] += left[i / PANEL][k][p] * right[j / PANEL][k][q];
                    }
                }
            }
            for (size_t p = 0; p < PANEL && i + p < c.rows; p++) {
                for (size_t q = 0; q < PANEL && j + q < c.cols; q++) {
                    row(c, i + p)[j + q] -= sum[p][q];
                }
            }
        }
    }
}

void substitute(Block u, double *x) {
    size_t n = u.rows;
    for (size_t i = 0; i < n; i++) {
        x[i] /= row(u, i)[i];
        subtract_scaled(x + i + 1, row(u, i) + i + 1, x[i], n - i - 1);
    }
    for (size_t i = n; i-- > 0;) {
        double rest = x[i];
        for (size_t j = i + 1; j < n; j++) rest -= row(u, i)[j] * x[j];
        x[i] = rest / row(u, i)[i];
    }
}

double backward_error(Block a, const double *x, const double *b) {
    double residual = 0, norm_a = 0, norm_x = 0, norm_b = 0;
    for (size_t i = 0; i < a.rows; i++) {
        double rest = b[i], sum = 0;
        for (size_t j = 0; j < a.cols; j++) {
            rest -= row(a, i)[j] * x[j];
            sum += fabs(row(a, i)[j]);
        }
        if (!isfinite(rest) || !isfinite(sum)) return NAN; /* fmax would hide it */
        residual = fmax(residual, fabs(rest));
        norm_a = fmax(norm_a, sum);
        norm_x = fmax(norm_x, fabs(x[i]));
        norm_b = fmax(norm_b, fabs(b[i]));
    }
    return residual / norm_a / (norm_x + norm_b / norm_a);
}
