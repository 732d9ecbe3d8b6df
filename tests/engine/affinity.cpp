// Confining a worker to CPUs.
#include <sched.h>

#include "common.hpp"

namespace {

cpu_set_t allowed_cpus() {
    cpu_set_t set;
    CHECK_EQ(sched_getaffinity(0, sizeof set, &set), 0);
    return set;
}

Task check_cpus(DistWorkerType type, cpu_set_t expected) {
    return Task(type, {}, [=](Call) {
        cpu_set_t set = allowed_cpus();
        CHECK(CPU_EQUAL(&set, &expected));
    });
}

}  // namespace

TYPED_CASE(confines_one_worker_and_its_replacements) {
    cpu_set_t all = allowed_cpus(), one;
    if (CPU_COUNT(&all) < 2) skip("with one CPU, a confined worker looks like any other");
    uint32_t cpu = CPU_SETSIZE - 1;
    while (!CPU_ISSET(cpu, &all)) cpu--;
    CPU_ZERO(&one);
    CPU_SET(cpu, &one);

    Worker w(pool(type, 2), UNSTARTED);
    CHECK_OK(dist_worker_set_affinity(w, type, 1, &cpu, 1));
    w.init();
    CHECK_OK(w.run(check_cpus(type, all).pin(0)));
    CHECK_OK(w.run(check_cpus(type, one).pin(1)));
    if (type != THREAD) {
        CHECK_STATUS(w.run(Task(type, {}, [](Call) { _exit(0); }).pin(1)), DIST_WORKER_DIED);
        CHECK_OK(w.run(check_cpus(type, one).pin(1)));
    }
    cpu_set_t callers = allowed_cpus();
    CHECK(CPU_EQUAL(&callers, &all));
}

TYPED_CASE(a_cpu_that_the_system_refuses_fails_init) {
    uint32_t absent = CPU_SETSIZE - 1;
    if (sysconf(_SC_NPROCESSORS_CONF) > long(absent)) skip("this machine has every CPU that a set can name");
    Worker w(pool(type, 2), UNSTARTED);
    CHECK_OK(dist_worker_set_affinity(w, type, 1, &absent, 1));
    CHECK(dist_worker_init(w) != DIST_OK);
    CHECK_CONTAINS(dist_last_error(), "CPU");
    EVENTUALLY(count_descendants() == 0);
}
