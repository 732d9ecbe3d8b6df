// The example's verdict rests on backward_error, so it must be able to say no.
#include <cmath>

#include "cases.hpp"

extern "C" {
#include "kernels.h"
}

CASE(a_wrong_solution_has_a_large_error) {
    double values[] = {2, 1, 1, 3};
    const Block a = {values, 2, 2, 2};
    const double b[] = {3, 4}, right[] = {1, 1}, wrong[] = {1, 2}, broken[] = {1, NAN};
    CHECK(backward_error(a, right, b) == 0);
    CHECK(backward_error(a, wrong, b) == 3.0 / (4 * 2 + 4));
    CHECK(std::isnan(backward_error(a, broken, b)));
}
