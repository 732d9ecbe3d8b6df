// Promises 1 to 3 as a property: any random program gives the bytes and the statuses of a serial run.
#include "runner.hpp"

using namespace test;

namespace {

enum With { CHILDREN = 1, FAILURES = 2, CRASHES = 4, LAUNCHES = 8 };

Recipe recipe(int with, uint32_t steps = 200) {
    Recipe recipe;
    recipe.steps = steps;
    recipe.children = with & CHILDREN;
    recipe.failures = with & FAILURES;
    recipe.crashes = with & CRASHES;
    recipe.launches = with & LAUNCHES;
    return recipe;
}

}  // namespace

CASE(threads) { run_programs(1000, 100, recipe(0)); }
CASE(mixed_workers) { run_programs(2000, 100, recipe(CHILDREN)); }
CASE(long_programs) { run_programs(3000, 8, recipe(CHILDREN, 2500)); }
CASE(failures_on_threads) { run_programs(4000, 100, recipe(FAILURES)); }
CASE(failures_on_mixed_workers) { run_programs(5000, 100, recipe(CHILDREN | FAILURES)); }
CASE(crashing_tasks) { run_programs(6000, 60, recipe(CHILDREN | FAILURES | CRASHES)); }
CASE(replay_on_threads) { run_programs(7000, 60, recipe(LAUNCHES)); }
CASE(replay_on_mixed_workers) { run_programs(8000, 60, recipe(CHILDREN | LAUNCHES)); }
CASE(replay_with_failures) { run_programs(9000, 60, recipe(CHILDREN | LAUNCHES | FAILURES | CRASHES)); }

FULL_CASE(many_programs) {
    for (int with = 0; with < 16; with++) run_programs(100000 * (with + 1), 400, recipe(with, 400));
}
