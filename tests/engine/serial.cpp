// Promises 1 to 3 as a property: any random program gives the bytes and the statuses of a serial run.
#include "runner.hpp"

using namespace test;

namespace {

enum With { CHILDREN = 1, FAILURES = 2, CRASHES = 4, LAUNCHES = 8, CLIENTS = 16, LONG_TASKS = 32, UPDATES = 1024 };

Recipe recipe(int with, uint32_t steps = 200) {
    Recipe recipe;
    recipe.steps = steps;
    recipe.children = with & CHILDREN;
    recipe.failures = with & FAILURES;
    recipe.crashes = with & CRASHES;
    recipe.launches = with & LAUNCHES;
    recipe.updates = with & UPDATES;
    recipe.clients = with & CLIENTS ? 4 : 1;
    recipe.has_long_tasks = with & LONG_TASKS;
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
CASE(several_clients_on_threads) { run_programs(10000, 40, recipe(CLIENTS | LAUNCHES | FAILURES)); }
CASE(several_clients_on_mixed_workers) { run_programs(11000, 30, recipe(CLIENTS | CHILDREN | LAUNCHES | FAILURES | CRASHES)); }
CASE(updates_and_loops_on_threads) { run_programs(21000, 60, recipe(UPDATES | LAUNCHES)); }
CASE(updates_and_loops_on_mixed_workers) { run_programs(22000, 40, recipe(UPDATES | CHILDREN | LAUNCHES)); }
CASE(updates_and_loops_with_failures) { run_programs(23000, 60, recipe(UPDATES | CHILDREN | LAUNCHES | FAILURES | CRASHES)); }
CASE(updates_and_loops_of_several_clients) { run_programs(24000, 15, recipe(UPDATES | CLIENTS | CHILDREN | LAUNCHES | FAILURES)); }
CASE(poison_outside_the_arena_ends_with_a_wait) {
    // A wide read, and a reduction whose last member was cancelled after it had run.
    run_programs(1100384, 1, recipe(LAUNCHES | FAILURES, 400));
    run_programs(1200155, 1, recipe(UPDATES | FAILURES, 400));
}
CASE(no_ready_task_waits_behind_a_long_one) { run_programs(12000, 8, recipe(CLIENTS | CHILDREN | LAUNCHES | FAILURES | LONG_TASKS, 100)); }

FULL_CASE(many_programs) {
    for (int with = 0; with < 16; with++) run_programs(100000 * (with + 1), 400, recipe(with, 400));
}
FULL_CASE(many_programs_with_updates_and_loops) {
    for (int with = 0; with < 16; with++) run_programs(400000 * (with + 1), 200, recipe(with | UPDATES, 400));
}
FULL_CASE(many_programs_of_several_clients) {
    for (int with = 0; with < 16; with++) run_programs(200000 * (with + 1), 100, recipe(with | CLIENTS, 400));
    for (int with = 1; with < 16; with += 2) run_programs(300000 * with, 20, recipe(with | CLIENTS | LONG_TASKS, 100));
}
