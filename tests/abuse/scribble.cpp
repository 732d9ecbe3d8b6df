// A child writes rubbish over the memory through which it talks to the host.
#include "abuse.hpp"

namespace {

enum Pattern { ZEROS, ONES, NOISE, STRAY_WORDS, FLIPPED_BITS, SHIFTED, HEAD_ZEROS, HEAD_NOISE, PATTERNS };

struct Random {
    uint64_t state;
    uint64_t next() {
        uint64_t mixed = state += 0x9E3779B97F4A7C15;
        mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9;
        mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB;
        return mixed ^ mixed >> 31;
    }
};

void damage(volatile uint64_t *words, size_t count, uint64_t seed) {
    Random random{seed};
    // The flags and the cells in use lie at the front.
    size_t front = count < 2048 ? count : 2048, head = 64;
    for (size_t i = 0; i < count; i++) switch (seed % PATTERNS) {
        case ZEROS: words[i] = 0; break;
        case ONES: words[i] = ~0ull; break;
        case NOISE: words[i] = random.next(); break;
        case STRAY_WORDS: if (i < 200) words[random.next() % front] = random.next() >> random.next() % 64; break;
        case FLIPPED_BITS: if (i < 200) words[random.next() % front] ^= 1ull << random.next() % 64; break;
        case SHIFTED: words[i] = words[(i + 32) % count]; break;
        case HEAD_ZEROS: if (i < head) words[i] = 0; break;
        case HEAD_NOISE: if (i < head) words[i] = random.next(); break;
        }
}

/// Visits each shared mapping of the library's but the arena and the staging pool.
template <class Visit>
void for_each_mapping(Visit visit) {
    FILE *maps = std::fopen("/proc/self/maps", "r");
    CHECK(maps);
    for (char line[512]; std::fgets(line, sizeof line, maps);) {
        if (!std::strstr(line, "memfd:distworker") || !std::strstr(line, " rw-s ")) continue;
        if (std::strstr(line, "arena") || std::strstr(line, "staging")) continue;
        uintptr_t start, end;
        CHECK_EQ(std::sscanf(line, "%lx-%lx", &start, &end), 2);
        visit(reinterpret_cast<uint64_t *>(start), (end - start) / 8);
    }
    std::fclose(maps);
}

void scribble(uint64_t seed, Number *mappings) {
    for_each_mapping([=](uint64_t *words, size_t count) { ++*mappings, damage(words, count, seed); });
}

enum Moment { THEN_RETURNS, THEN_HANGS, KEEPS_ON, WHILE_IDLE };

/// Takes its values by copy, because the task's parameters are among what it destroys.
void misbehave(Moment moment, uint64_t seed, Gate *gate, Number *mappings) {
    gate->pid = getpid();
    if (moment == WHILE_IDLE) {
        Thread([=] {
            gate->pass();
            scribble(seed, mappings);
            gate->arrived.add();
        });
        return;
    }
    gate->pass();
    for (int round = 0; round < (moment == KEEPS_ON ? 20 : 1); round++) scribble(seed + round * PATTERNS, mappings);
    if (moment == THEN_HANGS) hang();
}

void sweep(Moment moment, uint64_t seeds) {
    constexpr int TASKS = 40;
    for (uint64_t seed = 0; seed < seeds; seed++) {
        note("seed %lu, pattern %lu", seed, seed % PATTERNS);
        Worker w(pool(SUB, 2).set(&Config::grace_ms, 200));
        int neighbour = w.pid(SUB, 1);
        Gate *gate = w.gate();
        Number *runs = w.alloc<Number>(TASKS), *mappings = w.alloc<Number>();
        Task vandal(SUB, {}, [=](Call) { misbehave(moment, seed, gate, mappings); });
        DistTaskId first = w.submit(vandal.pin(0).timeout(moment == THEN_HANGS ? 300 : 0));
        if (moment == WHILE_IDLE) {
            CHECK_OK(w.wait(first));
            settle();
            gate->open();
            EVENTUALLY(gate->arrived == 2 || !is_alive(gate->pid));
        }
        DistTaskId ids[TASKS];
        for (int i = 0; i < TASKS; i++) ids[i] = w.submit(counted(SUB, runs + i).pin(i % 2));
        // Half of the time the host is already asleep, and depends on being woken.
        Thread opener([=] {
            if (seed / PATTERNS % 2) settle();
            gate->open();
        });

        DistStatus status = w.wait(first);
        CHECK(is_one_of(status, {moment == THEN_HANGS ? DIST_TIMEOUT : DIST_OK, DIST_WORKER_DIED}));
        opener.join();
        for (int i = 0; i < TASKS; i++) {
            status = w.wait(ids[i]);
            CHECK(is_one_of(status, {DIST_OK, i % 2 ? DIST_OK : DIST_WORKER_DIED}));
            CHECK(status == DIST_OK ? runs[i] == 1 : runs[i] <= 1);
        }
        CHECK(*mappings >= 1 || moment == THEN_HANGS);
        // Damage may lie in wait in a part of the ring that has not been used yet.
        for (int i = 0; i < 100; i++) CHECK(is_one_of(w.run(nop(SUB).pin(0)), {DIST_OK, DIST_WORKER_DIED}));
        CHECK(is_one_of(w.drain(), {DIST_OK, DIST_WORKER_DIED, DIST_TIMEOUT}));
        CHECK_EQ(w.pid(SUB, 1), neighbour);
        check_usable(w, SUB);
    }
}

}  // namespace

CASE(then_returns) { sweep(THEN_RETURNS, 4 * PATTERNS); }
CASE(then_hangs_past_its_timeout) { sweep(THEN_HANGS, PATTERNS); }
CASE(again_and_again) { sweep(KEEPS_ON, 2 * PATTERNS); }
CASE(from_a_thread_while_idle) { sweep(WHILE_IDLE, PATTERNS); }

// Another child may have run its successor already, so a second run could change what that has read.
CASE(a_success_whose_answer_is_erased_is_not_retried) {
    for (int round = 0; round < 8; round++) {
        Worker w(pool(SUB, 2));
        Number *runs = w.alloc<Number>();
        uint64_t **mailbox = w.alloc<uint64_t *>();
        // Child 0's mailbox is closed to child 1, so the pages that all share are a mapping apart.
        Task finder(SUB, {}, [=](Call) {
            int seen = 0;
            for_each_mapping([&](uint64_t *words, size_t) { *mailbox = ++seen == 2 ? words : *mailbox; });
        });
        CHECK_OK(w.run(finder.pin(1)));
        CHECK(*mailbox);
        DistTaskId start = w.event();
        DistTaskId success = w.submit(counted(SUB, runs).retries(1).pin(1).after(start));
        Task eraser(SUB, {}, [=](Call) { damage(*mailbox, 2048, ZEROS); });
        DistTaskId erasure = w.submit(eraser.pin(1).after(success));
        w.complete(start);
        CHECK_OK(w.wait(success));
        CHECK_STATUS(w.wait(erasure), DIST_WORKER_DIED);
        CHECK_EQ(*runs, 1);
        CHECK(is_one_of(w.drain(), {DIST_OK, DIST_WORKER_DIED}));
    }
}

FULL_CASE(many_seeds) {
    for (Moment moment : {THEN_RETURNS, THEN_HANGS, KEEPS_ON, WHILE_IDLE}) sweep(moment, 25 * PATTERNS);
}
