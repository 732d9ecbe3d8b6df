// Under each tight limit a worker either works or names the limit.
#include <sys/prctl.h>

#include <algorithm>

#include "life.hpp"
#include "seccomp.hpp"

namespace {

constexpr rlim_t MIB = 1 << 20;

// What a Life's plain functions need.
int resource;
rlim_t amount;
rlimit original;
int refusal;

void tighten() {
    CHECK_EQ(getrlimit(resource, &original), 0);
    const rlimit tight = {amount, original.rlim_max};
    CHECK_EQ(setrlimit(resource, &tight), 0);
}

void relax() { CHECK_EQ(setrlimit(resource, &original), 0); }

Life limited(int which, const char *name) {
    resource = which;
    Life life;
    life.cause = name;
    life.begin = tighten;
    life.end = relax;
    return life;
}

bool works_with(const Life &life, rlim_t limit) {
    note("%s of %lu", life.cause, amount = limit);
    return life.run();
}

/// Raises the limit from one that must be too low until the worker has all it needs.
void raise_until_enough(const Life &life, rlim_t from, rlim_t most) {
    CHECK(!works_with(life, from));
    while (!works_with(life, ++from)) CHECK(from < most);
}

rlim_t address_space_in_use() {
    FILE *file = std::fopen("/proc/self/statm", "r");
    unsigned long pages = 0;
    CHECK(file && std::fscanf(file, "%lu", &pages) == 1);
    std::fclose(file);
    return pages * getpagesize();
}

Life with_default_sizes(Life life) {
    life.config.arena_bytes = life.config.staging_bytes = 0;
    return life;
}

void refuse_newer_calls() {
    refuse_calls({SYS_pidfd_open, SYS_pidfd_send_signal, SYS_pidfd_getfd, SYS_close_range, SYS_membarrier, SYS_statx,
                  SYS_getrandom, SYS_openat2, SYS_faccessat2, SYS_execveat},
                 refusal);
    // The C library falls back from this one only on ENOSYS.
    refuse_calls({SYS_clone3}, ENOSYS);
}

}  // namespace

CASE(few_descriptors) { raise_until_enough(limited(RLIMIT_NOFILE, "RLIMIT_NOFILE"), 3, 64); }

CASE(few_descriptors_when_spawning) {
    Life life = limited(RLIMIT_NOFILE, "RLIMIT_NOFILE");
    life.config = spawning(life.config);
    raise_until_enough(life, 3, 64);
}

CASE(few_processes) {
    Life life = limited(RLIMIT_NPROC, "RLIMIT_NPROC");
    // The limit counts all of a user's processes, so only a user of our own allows a sweep.
    if (geteuid() != 0) return CHECK(!works_with(life, 1));
    life.begin = [] {
        tighten();
        int parent = getppid();
        if (setuid(50000 + parent % 10000) != 0) skip("root is exempt from RLIMIT_NPROC, and there is no other user");
        // A change of user resets both.
        prctl(PR_SET_DUMPABLE, 1);
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    };
    raise_until_enough(life, 1, 64);
}

CASE(little_address_space) {
    plugin("add_one");
    for (bool defaults : {false, true}) {
        Life life = limited(RLIMIT_AS, "RLIMIT_AS");
        if (defaults) life = with_default_sizes(life);
        CHECK(!works_with(life, address_space_in_use() + 2 * MIB));
        for (rlim_t room = 4 * MIB; room < 512 * MIB; room += room / 4) works_with(life, address_space_in_use() + room);
        CHECK(works_with(life, address_space_in_use() + 2048 * MIB));
    }
}

// SIGXFSZ would end the host.
CASE(small_files) {
    Life life = limited(RLIMIT_FSIZE, "RLIMIT_FSIZE");
    for (rlim_t limit : {MIB / 16, MIB, 32 * MIB}) {
        CHECK(works_with(life, limit));
        CHECK(works_with(with_default_sizes(life), limit));
    }
    life.config = spawning(life.config);
    CHECK(!works_with(life, MIB));
    CHECK(works_with(with_default_sizes(life), 32 * MIB));
}

CASE(an_arena_larger_than_memory) {
    size_t memory = sysconf(_SC_PHYS_PAGES) * getpagesize();
    Config config = pool(SUB, 1).set(&Config::arena_bytes, 4 * memory);
    DistWorker *raw;
    if (DistStatus status = dist_worker_create(&config, &raw)) return CHECK_ERROR(status, DIST_OUT_OF_MEMORY, "arena");
    dist_worker_destroy(raw);

    Worker w(config);
    char *bytes = w.alloc<char>(3 * memory), *last = bytes + 3 * memory - 1;
    CHECK_OK(w.run(Task(SUB, {inout(bytes, 3 * memory)}, [last](Call) { *last += 7; })));
    CHECK_EQ(*last, 7);
    void *more;
    CHECK_ERROR(dist_worker_alloc(w, 2 * memory, &more), DIST_OUT_OF_MEMORY, "arena");
    CHECK_OK(dist_worker_free(w, bytes));
    check_usable(w, SUB);
    rusage usage;
    CHECK_EQ(getrusage(RUSAGE_SELF, &usage), 0);
    CHECK(size_t(usage.ru_maxrss) * 1024 < 512 * MIB);
}

CASE(seccomp_without_newer_calls) {
    Life life;
    life.begin = refuse_newer_calls;
    for (int code : {ENOSYS, EPERM})
        for (bool spawn : {false, true}) {
            note("%s, %s", std::strerror(refusal = code), spawn ? "spawned" : "forked");
            life.config.flags = spawn ? DIST_CONFIG_SPAWN : 0;
            CHECK(life.run());
        }
}

CASE(seccomp_without_memfd) {
    Life life;
    life.cause = "memfd_create";
    life.begin = [] { refuse_calls({SYS_memfd_create}, EPERM); };
    CHECK(life.run());
    life.config = spawning(life.config);
    CHECK(!life.run());
}

CASE(seccomp_without_new_processes) {
    Life life;
    life.cause = "seccomp";
    life.begin = [] { refuse_calls({SYS_clone, SYS_clone3}, EPERM); };
    CHECK(!life.run());
}

// As under QEMU's user mode. A child's successor must not find the old mailbox, nor a buffer old bytes.
CASE(advice_that_succeeds_and_does_nothing) {
    refuse_calls({SYS_madvise}, 0);
    Worker w(pool(SUB, 1).set(&Config::max_tasks_per_child, 1));
    for (int round = 0; round < 4; round++) {
        constexpr size_t BYTES = 8 * MIB;
        char *bytes = w.alloc<char>(BYTES);
        CHECK_EQ(std::count(bytes, bytes + BYTES, 0), BYTES);
        CHECK_OK(w.run(Task(SUB, {out(bytes, BYTES)}, [bytes](Call) { std::memset(bytes, 1, BYTES); })));
        CHECK_EQ(bytes[BYTES - 1], 1);
        CHECK_OK(dist_worker_free(w, bytes));
    }
}
