// Task functions in a shared library, where spawned children can find them.
#include "plugin.hpp"

#include <distworker/distworker.h>
#include <signal.h>
#include <unistd.h>

#include <cstdio>

static int starts;

extern "C" {

int plugin_mark;

int32_t add_one(const DistCall *call) {
    for (size_t i = 0; i < call->num_args; i++) ++*static_cast<int *>(call->args[i].ptr);
    return 0;
}

int32_t report(const DistCall *call) {
    void *address = call->args[0].ptr;
    *static_cast<Report *>(address) = {getpid(), call->device_id, starts, plugin_mark, call->user, address};
    return 0;
}

int32_t die(const DistCall *) { return raise(SIGKILL); }
int32_t refuse(const DistCall *call) { return dist_call_fail(call, "the plugin refuses"); }

/// Forks, writes the new process's id to the first argument, and stays for longer than any test.
int32_t fork_and_stay(const DistCall *call) {
    if (int pid = fork()) __atomic_store_n(static_cast<int *>(call->args[0].ptr), pid, __ATOMIC_SEQ_CST);
    sleep(100);
    _exit(99);
}

int32_t print(const DistCall *) { return std::printf("<task>") < 0; }
int32_t on_start(const DistCall *) { return starts++; }
int32_t on_stop(const DistCall *call) { return std::printf("<stop %u>", call->worker_index) < 0; }
}
