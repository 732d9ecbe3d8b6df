#include "life.hpp"

namespace {

constexpr int EXIT_REFUSED = 42;

struct Steps {
    const Life &life;
    DistTaskFn add_one = plugin("add_one"), die = plugin("die");
    DistWorker *raw = nullptr;
    bool refused = false;

    template <class Step> bool attempt(Step step, Here here = {}) {
        for (int tries = 0;; tries++) {
            DistStatus status = step();
            if (status == DIST_OK) return true;
            refused = true;
            if (!is_one_of(status, {DIST_SYSTEM_ERROR, DIST_OUT_OF_MEMORY, DIST_WORKER_DIED}))
                fail(here.file, here.line, "the step gave an error that is not listed");
            check_contains(dist_last_error(), life.cause, here.file, here.line);
            if (!life.passing) return false;
            if (tries == 1) fail(here.file, here.line, "the step failed again, though the system has recovered");
        }
    }

    DistStatus run(const Task &task) const {
        DistStatus status = Handle{raw}.try_submit(task);
        return status == DIST_OK ? Handle{raw}.drain() : status;
    }

    void all() {
        if (!attempt([&] { return dist_worker_create(&life.config, &raw); })) return CHECK(!raw);
        Handle w{raw};
        int32_t closure;
        if (!attempt([&] { return dist_worker_register(w, "closure", run_closure, nullptr, &closure); })) return;
        int32_t adder = w.add("add_one", add_one), killer = w.add("die", die);
        if (!attempt([&] { return dist_worker_init(w); })) return CHECK(!has_child());

        void *buffer;
        if (!attempt([&] { return dist_worker_alloc(w, sizeof(int), &buffer); })) return;
        int *zero_copy = static_cast<int *>(buffer), fd;
        auto add_on = [&](DistWorkerType type) {
            int staged = *zero_copy = 0;
            DistStatus status = run(Task(type, adder, {inout(zero_copy), inout(&staged)}));
            CHECK(status == DIST_OK ? staged == 1 && *zero_copy == 1 : *zero_copy <= 1);
            return status;
        };
        for (DistWorkerType type : {THREAD, SUB, CHIP}) attempt([&] { return add_on(type); });
        attempt([&] { return dist_worker_completion_fd(w, &fd); });
        attempt([&] { return block_every_thread(); });
        CHECK(is_one_of(run(Task(SUB, killer)), {DIST_WORKER_DIED, DIST_SYSTEM_ERROR, DIST_OUT_OF_MEMORY}));
        attempt([&] { return add_on(SUB); });
    }

    /// More tasks wait than there are threads, so the pool has to grow or the waits be refused.
    DistStatus block_every_thread() const {
        Handle w{raw};
        DistTaskId event = w.event();
        Number arrived{0}, *count = &arrived;
        for (int i = 0; i < 3; i++)
            w.submit(Task(THREAD, {}, [=](Call) {
                ++*count;
                CHECK(is_one_of(dist_worker_wait(w, event, 0), {DIST_OK, DIST_SYSTEM_ERROR, DIST_OUT_OF_MEMORY}));
            }));
        for (double end = now_ms() + 50; arrived < 3 && now_ms() < end;) sleep_us(200);
        w.complete(event);
        DistStatus status = w.drain();
        CHECK_EQ(arrived, 3);
        return status;
    }
};

}  // namespace

Host Life::start() const {
    plugin("add_one");
    return Host([this] {
        Steps steps{*this};
        const Footprint before;
        begin();
        steps.all();
        dist_worker_destroy(steps.raw);
        end();
        CHECK(!has_child());
        CHECK_EQ(count_descriptors(), before.descriptors);
        CHECK_EQ(count_memfd_mappings(), before.mappings);
        EVENTUALLY(count_threads() <= before.threads);
        _exit(steps.refused ? EXIT_REFUSED : 0);
    });
}

bool Life::finish(const Host &host) {
    int code = host.end();
    if (code == 77) skip("the host was skipped");
    if (code != 0 && code != EXIT_REFUSED) FAIL("the host ended with %d", code);
    EVENTUALLY(count_descendants() == 0);
    return code == 0;
}
