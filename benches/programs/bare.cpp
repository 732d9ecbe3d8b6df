#include "bare.hpp"

#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <new>

#include "harness.hpp"

namespace {

/// Two cache lines wide, because processors fetch lines in pairs.
struct alignas(128) Counter {
    std::atomic<uint64_t> value;

    /// Returns the value, once it is at least `least`.
    uint64_t await(uint64_t least) const {
        for (unsigned spins = 1;; spins++) {
            const uint64_t seen = value.load(std::memory_order_acquire);
            if (seen >= least) return seen;
            // Only reached when the other side is not running, as on a machine with one CPU.
            if (spins % 16384 == 0) sched_yield();
        }
    }
    void publish(uint64_t next) { value.store(next, std::memory_order_release); }
};

void confine(const std::vector<int> &cpus) {
    cpu_set_t set;
    CPU_ZERO(&set);
    for (int cpu : cpus) CPU_SET(cpu, &set);
    if (sched_setaffinity(0, sizeof set, &set)) fail("sched_setaffinity failed");
}

pid_t fork_or_fail() {
    const pid_t pid = fork();
    if (pid < 0) fail("fork failed");
    return pid;
}

void reap(pid_t pid) {
    int status;
    if (waitpid(pid, &status, 0) != pid || status != 0) fail("a child gave the wrong result");
}

/// Runs the two sides on a CPU each. The child's side returns whether its result is right.
template <class Parent, class Child>
void run_pair(Parent parent, Child child) {
    const std::vector<int> cpus = allowed_cpus();
    const pid_t pid = fork_or_fail();
    if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        confine({cpus[1 % cpus.size()]});
        _exit(child() ? 0 : 1);
    }
    confine({cpus[0]});
    parent();
    reap(pid);
    confine(cpus);
}

}  // namespace

double line_round_trip_ns(size_t trips) {
    // The time depends on which slice of the last-level cache holds the line.
    constexpr size_t LINES = 16;
    Counter *lines = new (map_memory(LINES * sizeof(Counter), true)) Counter[LINES]{};
    const size_t each = trips / LINES + 1;
    std::vector<double> times;
    run_pair(
        [&] {
            for (Counter *line = lines; line < lines + LINES; line++) {
                const uint64_t start = now_ns();
                for (size_t trip = 0; trip < each; trip++) {
                    line->publish(2 * trip + 1);
                    line->await(2 * trip + 2);
                }
                times.push_back(double(now_ns() - start) / double(each));
            }
        },
        [&] {
            for (Counter *line = lines; line < lines + LINES; line++)
                for (size_t trip = 0; trip < each; trip++) {
                    if (line->await(2 * trip + 1) != 2 * trip + 1) return false;
                    line->publish(2 * trip + 2);
                }
            return true;
        });
    return median(times);
}

double ring_message_ns(size_t messages) {
    constexpr size_t SLOTS = 1024;
    struct Ring {
        Counter written, read;
        uint64_t slots[SLOTS][8];
    };
    Ring &ring = *new (map_memory(sizeof(Ring), true)) Ring{};
    const size_t total = SLOTS + messages;
    uint64_t start = 0, elapsed = 0;
    run_pair(
        [&] {
            for (uint64_t i = 0, read = 0; i < total; i++) {
                if (i == read + SLOTS) read = ring.read.await(read + 1);
                // The first lap is the warm-up.
                if (i == SLOTS) start = now_ns();
                for (uint64_t &word : ring.slots[i % SLOTS]) word = i;
                ring.written.publish(i + 1);
            }
            ring.read.await(total);
            elapsed = now_ns() - start;
        },
        [&] {
            bool right = true;
            for (uint64_t i = 0, written = 0; i < total; i++) {
                if (i == written) written = ring.written.await(i + 1);
                for (uint64_t word : ring.slots[i % SLOTS]) right &= word == i;
                ring.read.publish(i + 1);
            }
            return right;
        });
    return double(elapsed) / double(messages);
}

double fork_and_wait_ns(size_t children) {
    std::vector<pid_t> pids(children);
    const uint64_t start = now_ns();
    for (pid_t &pid : pids)
        if ((pid = fork_or_fail()) == 0) _exit(0);
    for (pid_t pid : pids) reap(pid);
    return double(now_ns() - start);
}
