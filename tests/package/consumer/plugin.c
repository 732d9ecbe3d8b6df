#define _POSIX_C_SOURCE 200809L
#include <distworker/distworker.h>
#include <unistd.h>

/* Writes the path of the program that runs it. */
int32_t which_program(const DistCall *call) {
    if (readlink("/proc/self/exe", call->args[0].ptr, call->args[0].bytes - 1) > 0) return 0;
    return dist_call_fail(call, "readlink failed");
}
