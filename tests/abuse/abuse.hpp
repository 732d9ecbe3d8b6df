// What the topics of this directory share.
#pragma once

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>

#include "harness.hpp"

namespace test {

using Number = std::atomic<int>;

/// Zeroed memory outside the arena that every later fork shares.
void *shared_bytes(size_t bytes);
template <class T> T *shared(size_t count = 1) { return static_cast<T *>(shared_bytes(sizeof(T) * count)); }

/// Says where a failed check was, in a case that loops.
__attribute__((format(printf, 1, 2))) void note(const char *format, ...);

/// Outlasts any test, but not for ever, so that a failed one leaves nothing for good.
[[noreturn]] void hang();
/// Forks a process that hangs, and gives its id.
int fork_hanger();
int parent_of(int pid);
/// Stops a process, and returns once it has stopped.
void freeze(int pid);
void await_death(int pid);
/// Without SA_RESTART, and unblocked on this thread.
void handle(int signal, void (*handler)(int));
bool is_one_of(int status, std::initializer_list<DistStatus> allowed);

/// A forked process that plays the host, for cases that change or end the whole process.
class Host {
  public:
    int pid;

    template <class Body> explicit Host(Body body) : pid(begin()) {
        if (pid == 0) body(), _exit(0);
    }
    /// Waits, and gives the exit code, or minus the signal that ended it.
    int end(Here here = {}) const;
    void succeeds(Here here = {}) const;

  private:
    static int begin();
};

/// A thread that runs a lambda.
class Thread {
  public:
    template <class Body> explicit Thread(Body body) {
        auto run = [](void *boxed) -> void * {
            (*static_cast<Body *>(boxed))();
            delete static_cast<Body *>(boxed);
            return nullptr;
        };
        CHECK_EQ(pthread_create(&id, nullptr, run, new Body(body)), 0);
    }
    void join() const { CHECK_EQ(pthread_join(id, nullptr), 0); }

  private:
    pthread_t id;
};

/// Sends the library's warnings and errors to a buffer.
void start_log();
bool logged(const char *part);

/// A function of plugin.cpp, which spawned children can find.
DistTaskFn plugin(const char *symbol);
Config spawning(Config config);

/// A task that adds one to `*runs`, one that kills its process, and one that never returns.
Task counted(DistWorkerType type, Number *runs, std::initializer_list<DistArg> args = {});
Task fatal(DistWorkerType type, std::initializer_list<DistArg> args = {});
Task endless(DistWorkerType type, Gate *arrival, std::initializer_list<DistArg> args = {});

/// A chain over arena and staged memory gives the right bytes, and nothing has failed before it.
void check_usable(Handle worker, DistWorkerType type, Here here = {});
/// The death of child 0 fails its task, and it is replaced.
void check_replaces(Handle worker, DistWorkerType type, Here here = {});

}  // namespace test

using namespace test;
