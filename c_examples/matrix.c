#include "matrix.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_WORD = 100 };

/* Cuts a file into words. Lines end in LF, CRLF or CR, and may be of any length. */
typedef struct {
    FILE *file;
    Matrix *matrix;
    int next;    /* the first character not yet used */
    size_t line; /* the line of `next`, from 1; 0 once errors concern no one line */
    char word[MAX_WORD + 1];
} Reader;

typedef struct {
    bool array, pattern, symmetric;
} Format;

/* Keeps the first failure only, and returns false. */
static bool fail(Reader *in, const char *format, ...) {
    char *error = in->matrix->error;
    if (error[0]) return false;
    int used = in->line ? sprintf(error, "line %zu: ", in->line) : 0;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error + used, sizeof in->matrix->error - (size_t)used, format, arguments);
    va_end(arguments);
    return false;
}

static void advance(Reader *in) {
    int previous = in->next;
    in->next = getc(in->file);
    if (previous == '\r' && in->next == '\n') in->next = getc(in->file);
    if (in->next == EOF && ferror(in->file)) fail(in, "%s", strerror(errno));
    if (in->next != EOF && (previous == '\r' || previous == '\n')) in->line++;
}

static bool at_line_end(const Reader *in) {
    return in->next == '\n' || in->next == '\r' || in->next == EOF;
}

/* Skips blanks and a comment, and tells whether this line has another word. */
static bool line_has_word(Reader *in) {
    while (!at_line_end(in) && isspace(in->next)) advance(in);
    if (in->next == '%') {
        while (!at_line_end(in)) advance(in);
    }
    return !at_line_end(in);
}

static bool file_has_word(Reader *in) {
    while (!line_has_word(in) && in->next != EOF) advance(in);
    return in->next != EOF;
}

/* Reads this line's next word. Bytes that are not printable ASCII become `?`. */
static bool read_word(Reader *in, const char *what) {
    if (!line_has_word(in)) return fail(in, "%s is missing", what);
    size_t length = 0;
    for (; in->next != EOF && in->next != '%' && !isspace(in->next); advance(in)) {
        if (length == MAX_WORD) return fail(in, "%s has over %d characters", what, MAX_WORD);
        in->word[length++] = isprint(in->next) ? (char)in->next : '?';
    }
    in->word[length] = '\0';
    return true;
}

static bool word_is(const Reader *in, const char *lower_case) {
    size_t i = 0;
    while (lower_case[i] && tolower(in->word[i]) == lower_case[i]) i++;
    return !lower_case[i] && !in->word[i];
}

static bool end_line(Reader *in, const char *what) {
    if (!line_has_word(in)) return true;
    return read_word(in, "a word") && fail(in, "unexpected \"%s\" after %s", in->word, what);
}

static bool read_number(Reader *in, const char *what, double *number) {
    if (!read_word(in, what)) return false;
    char text[MAX_WORD + 1], *end;
    strcpy(text, in->word);
    char *fortran_exponent = strpbrk(text, "dD");
    if (fortran_exponent) *fortran_exponent = 'e';
    *number = strtod(text, &end);
    if (*end || strpbrk(text, "xX")) {
        return fail(in, "%s is \"%s\", which is not a number%s", what, in->word,
                    *end == ',' ? " (use a decimal point, and spaces between numbers)" : "");
    }
    return isfinite(*number) || fail(in, "%s is \"%s\", which is not finite", what, in->word);
}

/* Takes `3.0e+00` too, which is how numeric tools write a table's index columns. */
static bool read_whole(Reader *in, const char *what, size_t least, size_t most, size_t *whole) {
    double number = 0;
    if (!read_number(in, what, &number)) return false;
    if (number != floor(number) || number < (double)least || number > (double)most) {
        return fail(in, "%s is %s; it must be a whole number from %zu to %zu", what, in->word,
                    least, most);
    }
    *whole = (size_t)number;
    return true;
}

static bool read_banner(Reader *in, Format *format) {
    if (in->next == 0x1f) return fail(in, "the file seems to be compressed: unpack it first");
    if (in->next == 0xff || in->next == 0xfe) return fail(in, "the file is UTF-16: save it as UTF-8");
    for (const char *mark = "\xef\xbb\xbf"; *mark && in->next == (unsigned char)*mark; mark++) {
        advance(in);
    }
    /* The banner looks like a comment, and others may come before it. */
    for (;;) {
        while (isspace(in->next)) advance(in);
        if (in->next != '%') return fail(in, "expected the banner \"%%%%MatrixMarket matrix ...\"");
        while (in->next == '%' || in->next == ' ') advance(in);
        const char *rest = "matrixmarket";
        for (; *rest && tolower(in->next) == *rest; rest++) advance(in);
        if (!*rest) break;
        while (!at_line_end(in)) advance(in);
    }

    if (!read_word(in, "the banner's object")) return false;
    if (!word_is(in, "matrix")) return fail(in, "the file holds a \"%s\", not a matrix", in->word);

    if (!read_word(in, "the banner's format")) return false;
    format->array = word_is(in, "array");
    if (!format->array && !word_is(in, "coordinate")) {
        return fail(in, "the format is \"%s\"; it must be coordinate or array", in->word);
    }

    if (!read_word(in, "the banner's field")) return false;
    format->pattern = word_is(in, "pattern");
    if (!format->pattern && !word_is(in, "real") && !word_is(in, "double") &&
        !word_is(in, "integer")) {
        return fail(in, "the field is \"%s\"; it must be real, integer or pattern", in->word);
    }
    if (format->pattern && format->array) return fail(in, "an array cannot be a pattern");

    if (!read_word(in, "the banner's symmetry")) return false;
    format->symmetric = word_is(in, "symmetric") || word_is(in, "hermitian");
    if (!format->symmetric && !word_is(in, "general")) {
        return fail(in, "the symmetry is \"%s\"; it must be symmetric or general", in->word);
    }
    return end_line(in, "the banner");
}

static bool allocate(Matrix *matrix, size_t order) {
    matrix->order = order;
    matrix->values = calloc(order * order, sizeof(double));
    if (matrix->values) return true;
    sprintf(matrix->error, "out of memory for a matrix of order %zu", order);
    return false;
}

static bool read_size(Reader *in, Format format, size_t *entries) {
    const size_t most = 2000000000;
    size_t rows = 0, cols = 0;
    if (!file_has_word(in)) return fail(in, "the file ends before the size of the matrix");
    if (!read_whole(in, "the number of rows", 1, most, &rows)) return false;
    if (!read_whole(in, "the number of columns", 1, most, &cols)) return false;
    if (rows != cols) return fail(in, "the matrix is %zu x %zu, which is not square", rows, cols);
    if (rows > MATRIX_MAX_ORDER) {
        return fail(in, "the matrix is too large: its order is %zu, and the limit is %d", rows,
                    MATRIX_MAX_ORDER);
    }
    *entries = format.symmetric ? rows * (rows + 1) / 2 : rows * rows;
    if (!format.array && !read_whole(in, "the number of entries", 0, most, entries)) return false;
    return end_line(in, "the size") && allocate(in->matrix, rows);
}

static bool read_entries(Reader *in, Format format, size_t entries) {
    size_t n = in->matrix->order, i = 1, j = 1;
    for (size_t done = 0; done < entries; done++) {
        if (!file_has_word(in)) {
            return fail(in, "the file ends after %zu of its %zu entries", done, entries);
        }
        if (!format.array && !(read_whole(in, "the row", 1, n, &i) &&
                               read_whole(in, "the column", 1, n, &j))) {
            return false;
        }
        double value = 1, *sum = &in->matrix->values[(i - 1) * n + j - 1];
        if (!format.pattern && !read_number(in, "the value", &value)) return false;
        *sum = format.pattern ? 1 : *sum + value;
        if (!isfinite(*sum)) return fail(in, "the sum of the entries (%zu, %zu) overflows", i, j);

        if (!format.array && !end_line(in, "the entry")) return false;
        /* An array goes down each column: from the diagonal, if it is symmetric. */
        if (format.array && ++i > n) {
            j++;
            i = format.symmetric ? j : 1;
        }
    }
    if (file_has_word(in)) return fail(in, "there are more than the %zu entries declared", entries);
    return true;
}

static bool make_symmetric(Reader *in, Format format) {
    size_t n = in->matrix->order;
    double *a = in->matrix->values;
    in->line = 0;
    for (size_t i = 0; i < n; i++) {
        for (size_t j = 0; j < i; j++) {
            double *lower = &a[i * n + j], *upper = &a[j * n + i];
            if (format.symmetric && *lower == 0) *lower = *upper;
            if (format.symmetric && *upper == 0) *upper = *lower;
            if (*lower == *upper) continue;
            /* The diagonal bounds every entry of a positive definite matrix, so it sets the scale
             * of a rounding error. */
            double scale = sqrt(fabs(a[i * n + i])) * sqrt(fabs(a[j * n + j]));
            if (fabs(*lower - *upper) > 1e-14 * scale) {
                return fail(in,
                            "the matrix is not symmetric: entry (%zu, %zu) is %.15g, "
                            "but entry (%zu, %zu) is %.15g",
                            i + 1, j + 1, *lower, j + 1, i + 1, *upper);
            }
            *upper = *lower;
        }
    }
    return true;
}

bool matrix_read(FILE *file, Matrix *matrix) {
    *matrix = (Matrix){0};
    Reader in = {.file = file, .matrix = matrix};
    Format format = {0};
    size_t entries = 0;
    advance(&in);
    if (in.next == EOF) return fail(&in, "the file is empty");
    in.line = 1;
    if (read_banner(&in, &format) && read_size(&in, format, &entries) &&
        read_entries(&in, format, entries) && make_symmetric(&in, format) && !matrix->error[0]) {
        return true;
    }
    free(matrix->values);
    matrix->values = NULL;
    return false;
}

bool matrix_generate(size_t order, Matrix *matrix) {
    *matrix = (Matrix){0};
    if (!allocate(matrix, order)) return false;
    /* The covariance of evenly spaced points under a Cauchy kernel, with noise on the diagonal. */
    for (size_t i = 0; i < order; i++) {
        for (size_t j = 0; j < order; j++) {
            double distance = ((double)i - (double)j) / 50;
            matrix->values[i * order + j] = 1 / (1 + distance * distance) + (i == j ? 0.01 : 0);
        }
    }
    return true;
}
