/* distworker: a kernel for the CPU device. It links to nothing:
 *
 *   DIST_KERNEL(fill) { ((int *)dist_block_pointer(block, 0))[block->index] = 1; return 0; }
 *   cc -shared -fPIC -O2 fill.c -o fill.o
 *
 * Generated from dropins/; do not edit.
 * SPDX-License-Identifier: Apache-2.0 */

#ifndef DISTWORKER_CPU_KERNEL_H
#define DISTWORKER_CPU_KERNEL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/**
 * One block of a launch. It is valid until the kernel returns. Later versions may add fields at
 * the end.
 */
typedef struct DistBlock {
  /**
   * The size of this struct in the library.
   */
  size_t size;
  /**
   * The arguments, as the launch laid them out: usually 8-byte device addresses. All blocks
   * share them.
   */
  const void *args;
  /**
   * The length of `args`.
   */
  size_t args_bytes;
  /**
   * Which block this is: from the launch's `blockDimOffset`, which is usually 0.
   */
  uint32_t index;
  /**
   * The number of blocks of the launch.
   */
  uint32_t count;
  /**
   * The device that runs it.
   */
  int32_t device_id;
  /**
   * What `rtSetDeviceSatMode` had set at the launch: 0 saturate, 1 inf and NaN.
   */
  uint32_t saturation_mode;
  /**
   * What `rtDeviceSetLimit` had set for the warp stack, or 0.
   */
  uint32_t warp_stack_bytes;
  /**
   * The same for the divergence stack.
   */
  uint32_t divergence_stack_bytes;
  /**
   * The 512 bytes that `rtCtxGetOverflowAddr` gives the host.
   */
  void *overflow;
} DistBlock;

/**
 * A kernel. It is called once for each block, and returns 0; anything else is a trap.
 */
typedef int32_t (*DistKernelFn)(const struct DistBlock *block);

/** Begins the definition of an exported `DistKernelFn`, whose parameter is `block`. */
#ifdef __cplusplus
#define DIST_KERNEL(name) extern "C" DIST_KERNEL_(name)
#else
#define DIST_KERNEL(name) DIST_KERNEL_(name)
#endif
#define DIST_KERNEL_(name) \
  __attribute__((visibility("default"))) int32_t name(__attribute__((unused)) const DistBlock *block)

/** The 8-byte argument number `slot`. It traps if the launch has no such argument. */
static inline uint64_t dist_block_value(const DistBlock *block, size_t slot) {
  uint64_t value;
  if (slot >= block->args_bytes / 8) __builtin_trap();
  memcpy(&value, (const char *)block->args + 8 * slot, 8);
  return value;
}

/** The same as an address: a buffer, the tiling data or a tensor list. */
static inline void *dist_block_pointer(const DistBlock *block, size_t slot) {
  return (void *)(uintptr_t)dist_block_value(block, slot);
}

#endif  /* DISTWORKER_CPU_KERNEL_H */
