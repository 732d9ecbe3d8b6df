// Random programs while children are killed at random: no hang, no wrong byte, no task run twice
// unless it asked for retries, and nothing left behind.
#include "common.hpp"
#include "runner.hpp"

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

namespace {

/// A stencil of tasks so short that the children wait for each other. A cell holds the number of the
/// step that wrote it, so each task can tell whether it has run too early or too late.
struct Stencil {
    static constexpr int WIDTH = 6, STEPS = 80;
    std::atomic<int> cells[2][WIDTH], runs[STEPS][WIDTH], wrong, ended;

    Task task(int step, int x) {
        std::atomic<int> *from = cells[step % 2], *to = cells[1 - step % 2] + x;
        auto body = [=](Call call) {
            runs[step][x]++;
            for (int look = 0; look < 2; look++, spin_us(2))
                for (size_t i = 1; i <= 3; i++) wrong += *arg<std::atomic<int>>(call, i) != step;
            *to = step + 1;
            ended++;
        };
        return Task(SUB, {out(to), in(from + (x + 1) % WIDTH), in(from + x), in(from + (x + WIDTH - 1) % WIDTH)}, body);
    }
};

enum Blow { KILL, STOP_AND_GO_ON, STOP_FOR_GOOD, CANCEL, BLOWS };

void disturb_stencils(uint64_t rounds, uint32_t children) {
    constexpr int TASKS = Stencil::STEPS * Stencil::WIDTH;
    Worker w(pool(SUB, children).set(&Config::grace_ms, 30));
    for (uint64_t round = 0; round < rounds; round++) {
        const Blow blow = Blow(round % BLOWS);
        const bool retries = round / BLOWS % 2;
        const uint64_t dice = scramble(round);
        std::snprintf(context, sizeof context, "round %llu", (unsigned long long)round);
        Stencil *stencil = new (w.alloc<Stencil>()) Stencil{};
        DistTaskId start = w.event(), ids[TASKS];
        for (int i = 0; i < TASKS; i++) {
            Task task = stencil->task(i / Stencil::WIDTH, i % Stencil::WIDTH).retries(retries ? 4 : 0);
            ids[i] = w.submit(i < Stencil::WIDTH ? task.after(start) : task);
        }
        // The child that was last stopped for good may have been idle ever since, and be killed now.
        const int victim = w.pid(SUB, dice % 2), moment = dice / 2 % (TASKS / 2);
        w.complete(start);
        for (double end = now_ms() + 100; stencil->ended < moment && now_ms() < end;) sleep_us(20);
        if (blow == CANCEL) CHECK_OK(dist_worker_cancel(w, ids[moment + dice / 1024 % (TASKS / 2)]));
        else kill(victim, blow == KILL ? SIGKILL : SIGSTOP);
        if (blow == STOP_AND_GO_ON) sleep_us(dice / 1024 % 3000), kill(victim, SIGCONT);

        for (int i = 0; i < TASKS; i++) {
            const DistStatus status = w.wait(ids[i]);
            const int runs = stencil->runs[i / Stencil::WIDTH][i % Stencil::WIDTH];
            if (retries && blow != CANCEL) CHECK_OK(status);
            CHECK(status == DIST_OK ? runs >= 1 : status == DIST_CANCELLED || status == DIST_WORKER_DIED);
            CHECK(retries || runs <= 1);
        }
        CHECK(w.drain() != DIST_NOT_READY);
        CHECK_EQ(stencil->wrong, 0);
        CHECK_OK(dist_worker_free(w, stencil));
    }
}

}  // namespace

CASE(children_that_others_wait_for_are_killed_and_stopped) { disturb_stencils(48, 2), disturb_stencils(16, 3); }
FULL_CASE(thousands_that_others_wait_for_are_killed_and_stopped) { disturb_stencils(3000, 2), disturb_stencils(1000, 5); }

CASE(three_hundred_kills) { survive(300, 1); }
FULL_CASE(ten_thousand_kills) { survive(10000, 1000000); }
