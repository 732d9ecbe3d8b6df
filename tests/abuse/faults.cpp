// The first system call of a kind fails, then the second, and so on until a run meets no fault: in
// the host, the template and the children alike.
#include <malloc.h>
#include <sys/socket.h>

#include "life.hpp"
#include "seccomp.hpp"

namespace {

struct Kind {
    Calls calls;
    int code;
};

const Kind PROCESSES = {{SYS_clone, SYS_clone3, SYS_execve}, EAGAIN};
const Kind MEMORY = {{SYS_mmap, SYS_mprotect, SYS_mremap, SYS_madvise, SYS_ftruncate}, ENOMEM};
const Kind DESCRIPTORS = {{SYS_memfd_create, SYS_socketpair, SYS_pipe2, SYS_eventfd2, SYS_signalfd4, SYS_epoll_create1,
                           SYS_timerfd_create, SYS_pidfd_open, SYS_openat, SYS_dup, SYS_dup3},
                          EMFILE};
const Kind MESSAGES = {{SYS_sendmsg, SYS_sendto}, ENOBUFS};

// What a Life's plain functions need.
const Kind *kind;
int sockets[2];
Number *armed;

/// Returns whether the call numbered `first` was reached.
bool run_with_fault(Life life, int first) {
    CHECK_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets), 0);
    *armed = true;
    life.begin = [] {
        // Keeps `malloc` on `brk`, which is spared: its failure aborts, as docs/hosts.md says.
        mallopt(M_ARENA_MAX, 1);
        refer_calls(kind->calls, sockets[1]);
    };
    life.end = [] { *armed = false; };
    Host host = life.start();
    close(sockets[1]);
    Referee referee(sockets[0]);
    close(sockets[0]);
    int seen = 0;
    for (double end = now_ms() + 2 * PATIENCE_MS; referee.connected() && is_alive(host.pid) && now_ms() < end;)
        referee.judge([&](int call) {
            if (!*armed || ++seen < first || (life.passing && seen > first)) return 0;
            if (seen == first) note("call %d of its kind, which is system call %d", first, call);
            if (seen == first) std::printf("%s\n", context), std::fflush(stdout);
            return kind->code;
        });
    bool flawless = Life::finish(host);
    CHECK(flawless || seen >= first);
    return seen >= first;
}

void sweep(const Kind &which, bool once, bool spawn) {
    kind = &which;
    armed = shared<Number>();
    Life life;
    life.passing = once;
    life.config.set(&Config::grace_ms, 500).set(&Config::init_timeout_ms, PATIENCE_MS / 2);
    if (spawn) life.config = spawning(life.config);
    int first = 1;
    while (run_with_fault(life, first)) first++;
    CHECK(first > 1);
}

constexpr bool ONCE = true, FOR_GOOD = false, SPAWNED = true, FORKED = false;

}  // namespace

CASE(processes_once) { sweep(PROCESSES, ONCE, FORKED); }
CASE(processes_for_good) { sweep(PROCESSES, FOR_GOOD, FORKED); }
CASE(memory_once) { sweep(MEMORY, ONCE, FORKED); }
CASE(memory_for_good) { sweep(MEMORY, FOR_GOOD, FORKED); }
CASE(descriptors_once) { sweep(DESCRIPTORS, ONCE, FORKED); }
CASE(descriptors_for_good) { sweep(DESCRIPTORS, FOR_GOOD, FORKED); }
CASE(messages_once) { sweep(MESSAGES, ONCE, FORKED); }
CASE(messages_for_good) { sweep(MESSAGES, FOR_GOOD, FORKED); }
CASE(spawned_processes_once) { sweep(PROCESSES, ONCE, SPAWNED); }
CASE(spawned_processes_for_good) { sweep(PROCESSES, FOR_GOOD, SPAWNED); }
FULL_CASE(spawned_memory_once) { sweep(MEMORY, ONCE, SPAWNED); }
FULL_CASE(spawned_memory_for_good) { sweep(MEMORY, FOR_GOOD, SPAWNED); }
FULL_CASE(spawned_descriptors_once) { sweep(DESCRIPTORS, ONCE, SPAWNED); }
FULL_CASE(spawned_descriptors_for_good) { sweep(DESCRIPTORS, FOR_GOOD, SPAWNED); }
FULL_CASE(spawned_messages_once) { sweep(MESSAGES, ONCE, SPAWNED); }
FULL_CASE(spawned_messages_for_good) { sweep(MESSAGES, FOR_GOOD, SPAWNED); }
