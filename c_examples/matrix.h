/* Symmetric matrices for the Cholesky example: read from Matrix Market, or generated. */

#ifndef MATRIX_H
#define MATRIX_H

#include <stdbool.h>
#include <stdio.h>

/* The largest order. The example stores the matrix densely, three times: 2.4 GB at this size. */
enum { MATRIX_MAX_ORDER = 10000 };

typedef struct {
    size_t order;
    double *values;  /* order * order, both triangles; the caller frees it */
    char error[256]; /* the cause, after a failure */
} Matrix;

/* Reads a real, integer or pattern matrix, in coordinate or array form. It must be symmetric, up
 * to rounding, whether it is stored as `symmetric` or as `general`.
 *
 * Entries with the same indices are added up, and those of a pattern are 1. A `symmetric` file may
 * give either triangle, or both if they agree. */
bool matrix_read(FILE *file, Matrix *matrix);

/* Makes a positive definite matrix, the same each time. */
bool matrix_generate(size_t order, Matrix *matrix);

#endif
