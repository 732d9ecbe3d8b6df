// Random programs while children are killed at random: no hang, no wrong byte, no task run twice
// unless it asked for retries, and nothing left behind.
#include "leaks.hpp"
#include "runner.hpp"

using namespace test;

static void survive(uint32_t wanted_kills, uint64_t seed) {
    const Footprint before;
    if (chosen_seed()) seed = chosen_seed();
    for (uint32_t kills = 0; kills < wanted_kills; seed++) {
        Recipe recipe;
        recipe.steps = 400;
        recipe.kills = true;
        recipe.failures = recipe.crashes = seed % 3 == 0;
        recipe.launches = seed % 4 == 0;
        recipe.clients = seed % 5 < 3 ? 3 : 1;
        {
            Runner runner(seed, recipe);
            runner.run();
            kills += runner.kills;
        }
        before.check_nothing_left();
    }
}

CASE(three_hundred_kills) { survive(300, 1); }
FULL_CASE(ten_thousand_kills) { survive(10000, 1000000); }
