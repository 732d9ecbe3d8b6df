// Matrix Market files as people save them.
#include <string>
#include <vector>

#include "cases.hpp"

extern "C" {
#include "matrix.h"
}

using namespace std::string_literals;

static const std::string SYMMETRIC = "%%MatrixMarket matrix coordinate real symmetric\n";
static const std::string GENERAL = "%%MatrixMarket matrix coordinate real general\n";
static const std::string LOWER = "1 1 4\n2 1 -1\n2 2 5\n3 1 2\n3 3 6\n";

static bool read(const std::string& text, Matrix& matrix) {
    std::snprintf(test::context, sizeof test::context, "%.200s", text.c_str());
    FILE* file = std::tmpfile();
    CHECK(file && std::fwrite(text.data(), 1, text.size(), file) == text.size());
    std::rewind(file);
    const bool ok = matrix_read(file, &matrix);
    std::fclose(file);
    return ok;
}

static void gives(const std::string& text, const std::vector<double>& want = {4, -1, 2, -1, 5, 0, 2, 0, 6}) {
    Matrix matrix;
    if (!read(text, matrix)) FAIL("%s", matrix.error);
    CHECK(std::vector(matrix.values, matrix.values + matrix.order * matrix.order) == want);
    std::free(matrix.values);
}

static void refused(const std::string& text, const char* why) {
    Matrix matrix;
    CHECK(!read(text, matrix) && !matrix.values);
    CHECK_CONTAINS(matrix.error, why);
}

static std::string with_line_ends(const std::string& text, const std::string& end) {
    std::string result;
    for (char c : text) result += c == '\n' ? end : std::string(1, c);
    return result;
}

CASE(every_way_to_store_a_matrix) {
    gives(SYMMETRIC + "3 3 5\n" + LOWER);
    gives(SYMMETRIC + "3 3 5\n3 3 6\n1 3 2\n2 2 5\n1 2 -1\n1 1 4\n");
    gives(SYMMETRIC + "3 3 7\n" + LOWER + "1 2 -1\n1 3 2\n");
    gives(GENERAL + "3 3 7\n" + LOWER + "1 2 -1\n1 3 2\n");
    gives(GENERAL + "3 3 7\n" + LOWER + "1 2 -1.0000000000000002\n1 3 2\n");
    gives(SYMMETRIC + "3 3 8\n" + LOWER + "2 1 3\n2 1 -3\n3 2 0\n");
    gives("%%MatrixMarket matrix coordinate integer hermitian\n3 3 5\n" + LOWER);
    gives("%%MatrixMarket matrix array real symmetric\n3 3\n4\n-1\n2\n5\n0\n6\n");
    gives("%%MatrixMarket matrix array double general\n3 3\n4 -1 2\n-1 5 0\n2 0 6\n");
    gives("%%MatrixMarket matrix coordinate pattern symmetric\n2 2 3\n1 1\n2 1\n1 1\n", {1, 1, 1, 0});
}

CASE(every_way_to_save_the_text) {
    const std::string plain = SYMMETRIC + "3 3 5\n" + LOWER;
    for (const char* end : {"\r\n", "\r", "\n\n", " \t\n  ", " % why\n", "\n%\n"}) gives(with_line_ends(plain, end));
    gives("\xef\xbb\xbf" + plain);
    gives("\n% exported today\n" + plain);
    gives(plain.substr(0, plain.size() - 1));
    gives("%%MATRIXMARKET Matrix COORDINATE Real SYMMETRIC\n3\t3\t5\n" + LOWER);
    gives(SYMMETRIC + "% \xe9" + std::string(100000, 'x') + "\n3 3 5\n" + LOWER);
    gives(SYMMETRIC + "3 3 5\n1 1 0.4D+01\n2.0e+00 1.0e+00 -1.\n2 2 +50d-1\n3 1 .2E1\n03 3 6\n");
}

CASE(bad_headers_are_refused) {
    refused("", "the file is empty");
    refused("3 3 5\n" + LOWER, "line 1: expected the banner");
    refused("\x1f\x8b\x08", "compressed");
    refused("\xff\xfe%\0%\0"s, "UTF-16");
    refused("%%MatrixMarket vector array real general\n", "not a matrix");
    refused("%%MatrixMarket matrix coordinate complex hermitian\n", "line 1: the field is \"complex\"");
    refused("%%MatrixMarket matrix coordinate real skew-symmetric\n", "\"skew-symmetric\"");
    refused("%%MatrixMarket matrix coordinate real\n1 1 1\n", "line 1: the banner's symmetry is missing");
    refused("%%MatrixMarket matrix array pattern general\n", "cannot be a pattern");
    refused(GENERAL, "ends before the size");
    refused(GENERAL + "%\n3 4 1\n", "line 3: the matrix is 3 x 4, which is not square");
    refused(GENERAL + "0 0 0\n", "line 2: the number of rows is 0");
    refused(GENERAL + "3 3\n1 1 1\n", "line 2: the number of entries is missing");
    refused(GENERAL + "10001 10001 1\n", "line 2: the matrix is too large: its order is 10001, and the limit is 10000");
    refused(GENERAL + "99999999999999999999 99999999999999999999 1\n", "line 2: the number of rows");
}

CASE(bad_entries_are_refused) {
    const std::string head = SYMMETRIC + "3 3 2\n1 1 1\n";
    refused(head, "line 3: the file ends after 1 of its 2 entries");
    refused(head + "2 2", "line 4: the value is missing");
    refused(head + "2 2 1\n3 3 1\n", "line 5: there are more than the 2 entries");
    refused(head + "2 2 1 0\n", "line 4: unexpected \"0\"");
    refused(with_line_ends(head + "\n4 1 1\n", "\r\n"), "line 5: the row is 4; it must be a whole number from 1 to 3");
    refused(head + "1 0 1\n", "line 4: the column is 0");
    refused(head + "1.5 1 1\n", "line 4: the row is 1.5");
    for (const char* value : {"NaN", "-inf", "1e999"}) refused(head + "2 2 " + value, "not finite");
    for (const char* value : {"1.5x", "0x1d", "-", "1e", "\x1b[0m"}) refused(head + "2 2 " + value, "not a number");
    refused(head + "2 2 1\0 5"s, "\"1?\", which is not a number");
    refused(head + "2 2 1,5\n", "use a decimal point");
    refused(head + "2 2 " + std::string(101, '1'), "over 100 characters");
    refused(GENERAL + "1 1 2\n1 1 1e308\n1 1 1e308\n", "line 4: the sum of the entries (1, 1) overflows");
    refused(GENERAL + "3 3 5\n" + LOWER, "not symmetric: entry (2, 1) is -1, but entry (1, 2) is 0");
    refused(SYMMETRIC + "3 3 6\n" + LOWER + "1 3 7\n", "not symmetric: entry (3, 1) is 2, but entry (1, 3) is 7");
}
