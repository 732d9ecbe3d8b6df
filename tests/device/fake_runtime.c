/* A libruntime.so that only takes notes. GENERATION is one of:
 *   0  the oldest: plain launches, and rtProfilerStart
 *   1  16-bit offsets, no probe, the early config, and a profiler switch without cacheFlag
 *   2  the same with the probe, and a switch with cacheFlag
 *   3  the same with the later config */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fake.h"

struct Fake fake;

static uint32_t note(const char *call) {
  const size_t used = strlen(fake.calls);
  snprintf(fake.calls + used, sizeof fake.calls - used, "%s ", call);
  if (--fake.countdown != 0 && (!fake.refused || strcmp(fake.refused, call) != 0)) return 0;
  fake.refused = NULL;
  return fake.code;
}

#define CALL(name, parameters, ...)            \
  uint32_t name parameters {                   \
    const uint32_t code = note(#name);         \
    if (code == 0) { __VA_ARGS__; }            \
    return code;                               \
  }
#define MAKE(out, bytes) (fake.live++, *(out) = malloc(bytes))
#define END(object) (fake.live--, free(object))
#pragma GCC diagnostic ignored "-Wunused-parameter"

CALL(rtSetDevice, (int device), )
CALL(rtDeviceReset, (int device), )
CALL(rtCtxCreate, (void **context, uint32_t mode, int device), MAKE(context, 1))
CALL(rtCtxDestroy, (void *context), END(context))
uint32_t rtCtxSetCurrent(void *context) { return 0; }
CALL(rtStreamCreate, (void **stream, int priority), MAKE(stream, 1))
CALL(rtStreamDestroy, (void *stream), END(stream))
CALL(rtStreamSynchronize, (void *stream), )
CALL(rtMalloc, (void **out, uint64_t bytes, uint32_t type, uint16_t module), MAKE(out, bytes),
     fake.malloc_bytes = bytes, fake.malloc_type = type, fake.malloc_module = module)
CALL(rtFree, (void *memory), END(memory))
CALL(rtMemcpy, (void *to, uint64_t room, const void *from, uint64_t bytes, int kind), memcpy(to, from, bytes))
CALL(rtDevBinaryRegister, (const uint32_t *binary, void **handle), MAKE(handle, 1), fake.magic = *binary)
CALL(rtDevBinaryUnRegister, (void *handle), END(handle))
CALL(rtFunctionRegister, (void *handle, const void *stub, const char *name, const char *symbol, uint32_t mode), )
CALL(rtSetTaskFailCallback, (void (*callback)(void *)), fake.on_failure = callback)

static void launch(const char *stub, uint32_t blocks, const void *args, uint32_t bytes) {
  snprintf(fake.symbol, sizeof fake.symbol, "%s", stub);
  fake.blocks = blocks, fake.args_bytes = bytes;
  memcpy(fake.args, args, bytes < sizeof fake.args ? bytes : sizeof fake.args);
}

#if GENERATION == 0
CALL(rtKernelLaunch, (const char *stub, uint32_t blocks, void *args, uint32_t bytes, void *sm, void *stream),
     launch(stub, blocks, args, bytes))
CALL(rtProfilerStart, (uint64_t mask, int count, uint32_t *devices), fake.profile_type = mask == 0x1f && count == 1)
CALL(rtProfilerStop, (uint64_t mask, int count, uint32_t *devices), fake.profile_type = 2)
#else
struct Args {
  void *args;
  uint16_t (*inputs)[2];
  uint32_t bytes;
  uint16_t tiling[2], num_inputs;
  uint8_t has_tiling, no_copy;
};

static void point(const uint16_t offsets[2]) { fake.args[offsets[0] / 8] = (uintptr_t)fake.args + offsets[1]; }

static void launch_ex(const char *stub, uint32_t blocks, const struct Args *args, const void *config) {
  launch(stub, blocks, args->args, args->bytes);
  if (args->has_tiling) point(args->tiling);
  for (int i = 0; i < args->num_inputs; i++) point(args->inputs[i]);
  if ((fake.has_config = config != NULL)) memcpy(fake.config, config, 16);
}

CALL(rtKernelLaunchWithFlagV2,
     (const char *stub, uint32_t blocks, struct Args *args, void *sm, void *stream, uint32_t flags, void *config),
     launch_ex(stub, blocks, args, config))
CALL(rtKernelLaunchWithHandleV2,
     (void *handle, uint64_t key, uint32_t blocks, struct Args *args, void *sm, void *stream, void *config),
     launch_ex("", blocks, args, config), fake.key = key)
CALL(rtRegisterAllKernel, (const uint32_t *binary, void **handle), MAKE(handle, 1), fake.magic = *binary)
CALL(rtStreamDestroyForce, (void *stream), END(stream))
CALL(rtStreamSynchronizeWithTimeout, (void *stream, int ms), )
CALL(rtGetC2cCtrlAddr, (uint64_t *address, uint32_t *bytes), *address = 0xc2c)
CALL(rtSetMsprofReporterCallback, (void *callback), )
CALL(rtProfSetProSwitch, (const uint32_t *command, uint32_t bytes),
     if (bytes != (GENERATION == 1 ? 5416 : 5424)) return 107000;
     fake.profile_bytes = bytes, fake.profile_type = command[70])
#endif

#if GENERATION >= 2
CALL(rtCreateLaunchArgs, (size_t bytes, size_t host_bytes, size_t inputs, void *data, void **handle),
     *(struct Args *)MAKE(handle, 40) = (struct Args){.no_copy = 1})
CALL(rtDestroyLaunchArgs, (void *handle), END(handle))
#endif

#if GENERATION == 3
CALL(rtMemcpyAsyncPtrV2, (void), )
#endif
