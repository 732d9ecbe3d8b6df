/* The arithmetic of the Cholesky example: A = U'U, with U upper triangular, in row-major order.
 * Nothing here knows about distworker. */

#ifndef KERNELS_H
#define KERNELS_H

#include <stddef.h>

/* The most rows and columns of a tile. Three tiles fit a 512 KiB cache. */
enum { TILE = 128 };

/* A matrix or a part of one. `stride` is the distance between its rows, in elements. */
typedef struct {
    double *at;
    size_t rows, cols, stride;
} Block;

/* Factors a diagonal tile in place. Returns its number of rows, or else the first row whose pivot
 * is not positive. */
size_t factor_tile(Block a);

/* Replaces the tile b by the X of U'X = b, where u is a factored diagonal tile. */
void divide_tile(Block u, Block b);

/* c -= a'b, on tiles. If a and b are the same, only the upper triangle of c is sure to be done. */
void update_tile(Block a, Block b, Block c);

/* Replaces x by the solution of U'Ux = x. */
void substitute(Block u, double *x);

/* |b - Ax| / (|A| |x| + |b|), in the infinity norm. Not a number if anything overflowed. */
double backward_error(Block a, const double *x, const double *b);

#endif
