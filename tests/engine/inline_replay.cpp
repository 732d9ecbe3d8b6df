// Random graphs of very short tasks, which after a few launches run in order on one thread. One task
// then fails, sleeps or nests, and the words must still be those of a serial run.
#include <random>

#include "common.hpp"

namespace {

constexpr uint32_t WORDS = 48, NONE = UINT32_MAX;
enum Oddity { FAILS, SLEEPS, NESTS, ODDITIES };

/// Reads two words, and changes or overwrites a third.
struct Step {
    uint32_t left, right, to;
    bool overwrites;

    void apply(uint64_t *words) const {
        words[to] = (overwrites ? 1 : words[to]) * 31 + words[left] * 7 + (words[right] >> 3);
    }
};

struct Trial {
    std::mt19937 random;
    Worker w{Config(2 + random() % 3)};
    std::vector<Step> steps;
    uint64_t words[WORDS] = {}, expected[WORDS] = {};
    uint32_t odd = NONE;
    Oddity oddity = FAILS;
    DistGraph *graph = nullptr;

    explicit Trial(uint32_t seed) : random(seed) {
        CHECK_OK(dist_worker_capture_begin(w));
        for (uint32_t i = 0, count = 32 + below(300); i < count; i++) {
            Step step{below(WORDS), below(WORDS), below(WORDS), below(3) == 0};
            steps.push_back(step);
            DistArg to = step.overwrites ? out(words + step.to) : inout(words + step.to);
            w.submit(Task(THREAD, {in(words + step.left), in(words + step.right), to}, [this, i](Call) { return run(i); }));
        }
        CHECK_OK(dist_worker_capture_end(w, &graph));
    }
    ~Trial() { dist_graph_destroy(graph); }

    uint32_t below(size_t bound) { return random() % bound; }

    int32_t run(uint32_t i) {
        if (i == odd && oddity == FAILS) return 1;
        if (i == odd && oddity == NESTS) return w.submit(Task(THREAD, {}, [this, i](Call) { steps[i].apply(words); })), 0;
        if (i == odd) sleep_ms(3);
        return steps[i].apply(words), 0;
    }

    void launch_and_compare() {
        bool poisoned[WORDS] = {}, fails = odd != NONE && oddity == FAILS;
        for (uint32_t i = 0; i < steps.size(); i++) {
            const Step &step = steps[i];
            poisoned[step.to] = (fails && i == odd) || poisoned[step.left] || poisoned[step.right] ||
                                (poisoned[step.to] && !step.overwrites);
            if (!poisoned[step.to]) step.apply(expected);
        }
        CHECK_OK(dist_graph_launch(graph, nullptr, nullptr, 0, nullptr));
        CHECK_STATUS(below(4) ? dist_worker_drain(w) : w.drain(), fails ? DIST_TASK_FAILED : DIST_OK);
        for (uint32_t i = 0; i < WORDS; i++) CHECK_EQ(words[i], expected[i]);
    }
};

void run_trials(uint32_t first_seed, uint32_t count) {
    for (uint32_t seed = first_seed; seed < first_seed + count; seed++) {
        std::snprintf(context, sizeof context, "seed %u", seed);
        Trial trial(seed);
        for (int round = 0; round < 6; round++) {
            trial.odd = NONE;
            for (int i = 0; i < 8; i++) trial.launch_and_compare();
            trial.odd = trial.below(trial.steps.size());
            trial.oddity = Oddity(round % ODDITIES);
            trial.launch_and_compare();
        }
    }
}

}  // namespace

CASE(random_graphs) { run_trials(1, 15); }
FULL_CASE(many_random_graphs) { run_trials(1000, 300); }
