/* A libruntime.so with only what an HCCL task calls. It notes each call, and fails the one that
 * `countdown` reaches. A failed release still counts as tried. */
#include <stdint.h>
#include <stdio.h>
#include <string.h>

char calls[4096];
int countdown, live;
static uintptr_t handles;

#define NOTE(...) (snprintf(calls + strlen(calls), sizeof calls - strlen(calls), __VA_ARGS__), --countdown ? 0 : 507000)

static int make(int code, uintptr_t *out) {
  /* Garbage after a failure, as a runtime may leave. */
  *out = code ? 999 : (live++, ++handles);
  return code;
}

int rtSetDevice(int device) { return NOTE("device(%d) ", device); }
int rtStreamCreateWithFlags(uintptr_t *out, int priority, unsigned flags) { return make(NOTE("create(%d,%u) ", priority, flags), out); }
int rtModelBindStream(uintptr_t model, uintptr_t stream, unsigned flag) { return NOTE("bind(%lu,%lu,%u) ", model, stream, flag); }
int rtModelUnbindStream(uintptr_t model, uintptr_t stream) { return NOTE("unbind(%lu,%lu) ", model, stream); }
int rtStreamDestroy(uintptr_t stream) { return live--, NOTE("destroy(%lu) ", stream); }
int rtMalloc(uintptr_t *out, uint64_t bytes, unsigned type) { return make(NOTE("malloc(%lu,%u) ", bytes, type), out); }
int rtFree(uintptr_t address) { return live--, NOTE("free(%lu) ", address); }
