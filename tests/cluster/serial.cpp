// Promises 1 to 3 as a property, across hosts.
#include "common.hpp"
#include "runner.hpp"

using namespace test;

namespace {

enum With { CHILDREN = 1, FAILURES = 2, CRASHES = 4, LAUNCHES = 8, CLIENTS = 16, LONG_TASKS = 32, KILLS = 64, UPDATES = 1024 };

void run(int level, uint32_t hosts, uint64_t seed, uint64_t count, int with, uint32_t steps = 200) {
    Recipe recipe;
    recipe.steps = steps;
    recipe.children = with & CHILDREN;
    recipe.failures = with & FAILURES;
    recipe.crashes = with & CRASHES;
    recipe.launches = with & LAUNCHES;
    recipe.updates = with & UPDATES;
    recipe.clients = with & CLIENTS ? 3 : 1;
    recipe.has_long_tasks = with & LONG_TASKS;
    recipe.kills = with & KILLS;
    recipe.level = level;
    recipe.hosts = hosts;
    recipe.board = is_rank() ? board : nullptr;
    run_programs(seed, count, recipe);
}

void run_each_kind(int level, uint32_t hosts, uint64_t count) {
    run(level, hosts, 1000, count, 0);
    run(level, hosts, 2000, count, CHILDREN | LAUNCHES);
    run(level, hosts, 3000, count, FAILURES | LAUNCHES);
    run(level, hosts, 4000, count, CHILDREN | FAILURES | CRASHES);
    run(level, hosts, 5000, count / 8, CHILDREN | FAILURES, 2000);
}

}  // namespace

CASE(level_4_on_three_ranks) {
    if (on_ranks(3)) run_each_kind(4, 3, 16);
}
CASE(level_6_on_five_ranks) {
    if (on_ranks(5)) run_each_kind(6, 5, 4);
}
CASE(level_4_on_one_machine) { run_each_kind(4, 3, 8); }
CASE(level_6_nested_on_one_machine) { run_each_kind(6, 8, 4); }
CASE(several_clients_and_kills_at_level_4) { run(4, 2, 6000, 10, CLIENTS | CHILDREN | LAUNCHES | FAILURES | CRASHES | KILLS); }
CASE(several_clients_on_ranks) {
    if (on_ranks(3)) run(4, 3, 7000, 6, CLIENTS | CHILDREN | LAUNCHES | FAILURES);
}
CASE(updates_and_loops_on_ranks) {
    if (!on_ranks(3)) return;
    run(4, 3, 21000, 8, UPDATES | CHILDREN | LAUNCHES);
    run(5, 3, 22000, 8, UPDATES | CHILDREN | LAUNCHES | FAILURES | CRASHES);
}
CASE(updates_and_loops_on_one_machine) {
    run(4, 3, 23000, 8, UPDATES | CHILDREN | LAUNCHES);
    run(6, 4, 24000, 8, UPDATES | CHILDREN | LAUNCHES | FAILURES | CRASHES | KILLS);
}
CASE(no_ready_task_waits_behind_a_long_one_at_level_4) { run(4, 2, 8000, 5, CLIENTS | CHILDREN | LAUNCHES | FAILURES | LONG_TASKS, 100); }

FULL_CASE(many_programs_on_ranks) {
    if (!on_ranks(4)) return;
    for (int with = 0; with < 16; with++) run(4 + with % 3, 4, 100000 * (with + 1), 20, with, 400);
}
FULL_CASE(many_programs_on_one_machine) {
    for (int with = 0; with < 16; with++) run(4 + with % 3, 5, 100000 * (with + 1), 25, with, 400);
}
FULL_CASE(many_programs_of_several_clients) {
    for (int with = 0; with < 16; with++) run(4 + with % 3, 4, 200000 * (with + 1), 10, with | CLIENTS | (with & CHILDREN ? KILLS : 0), 400);
    for (int with = 1; with < 16; with += 2) run(4, 2, 300000 * with, 10, with | CLIENTS | LONG_TASKS, 100);
}
