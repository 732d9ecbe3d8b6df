/* Kernels for the CPU device. */
#include <distworker/cpu_kernel.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define WORDS(slot) ((volatile uint64_t *)dist_block_pointer(block, slot))
#define VALUE(slot) dist_block_value(block, slot)

static void nap(void) { nanosleep(&(struct timespec){0, 200000}, NULL); }

DIST_KERNEL(nothing) { return 0; }
DIST_KERNEL(store) { return *WORDS(0) = VALUE(1), 0; }
DIST_KERNEL(increment) { return __atomic_add_fetch(WORDS(0), 1, __ATOMIC_RELAXED), 0; }
DIST_KERNEL(pid) { return *WORDS(0) = (uint64_t)getpid(), 0; }
/* to, from, salt */
DIST_KERNEL(mix) { return *WORDS(0) = (*WORDS(0) * 31 + *WORDS(1) + VALUE(2)) * 0x9e3779b97f4a7c15u, 0; }

/* counter, limit, index: counts, and picks label 0 until the limit. */
DIST_KERNEL(step) { return *WORDS(2) = ++*WORDS(0) < VALUE(1) ? 0 : 7, 0; }

/* Counts its arrival in the first word, and waits until the second is set. */
DIST_KERNEL(gate) {
  ++WORDS(0)[0];
  while (!WORDS(0)[1]) nap();
  return 0;
}

/* Ends only if all its blocks run at once. */
DIST_KERNEL(barrier) {
  __atomic_add_fetch(WORDS(0), 1, __ATOMIC_SEQ_CST);
  while (*WORDS(0) < block->count) nap();
  return 0;
}

DIST_KERNEL(mark_block) { return WORDS(0)[block->index] += block->count, 0; }
DIST_KERNEL(show_block) { return memcpy(dist_block_pointer(block, 0), block, sizeof *block), 0; }
/* Copies the address of its arguments, and then the arguments, to its first. */
DIST_KERNEL(show_args) {
  *WORDS(0) = (uintptr_t)block->args;
  return memcpy((char *)dist_block_pointer(block, 0) + 8, block->args, block->args_bytes), 0;
}
/* The same for a mix kernel, whose first argument is the runtime's. */
DIST_KERNEL(show_c2c) { return *WORDS(1) = VALUE(0), 0; }

DIST_KERNEL(crash) { return *(volatile int *)(uintptr_t)(block->index + 8); }
DIST_KERNEL(trap) { __builtin_trap(); }
DIST_KERNEL(refuse) { return block->index + 1 == block->count ? 5 : 0; }
DIST_KERNEL(leave) { exit(3); }
DIST_KERNEL(forever) {
  while (block) nap();
  return 0;
}

/* a, b, out, tiling: the tiling data is the number of floats. Key 1 adds, and key 2 multiplies. */
static int32_t combine(const DistBlock *block, int multiplies) {
  const float *a = dist_block_pointer(block, 0), *b = dist_block_pointer(block, 1);
  float *out = dist_block_pointer(block, 2);
  const uint32_t count = *(const uint32_t *)dist_block_pointer(block, block->args_bytes == 72 ? 4 : 3);
  for (uint32_t i = block->index; i < count; i += block->count) out[i] = multiplies ? a[i] * b[i] : a[i] + b[i];
  return 0;
}
DIST_KERNEL(add) { return combine(block, 0); }
DIST_KERNEL(binary_1) { return combine(block, 0); }
DIST_KERNEL(binary_2) { return combine(block, 1); }

/* out, count */
DIST_KERNEL(fill) { return memset(dist_block_pointer(block, 0), 0x55, VALUE(1)), 0; }

/* out, count: it fails when it has written. */
DIST_KERNEL(spoil) { return memset(dist_block_pointer(block, 0), 0x55, VALUE(1)), 1; }
/* The same, and it never ends. */
DIST_KERNEL(spoil_forever) {
  memset(dist_block_pointer(block, 0), 0x55, VALUE(1));
  while (block) nap();
  return 0;
}

/* list, out: the sum of each tensor of floats. */
DIST_KERNEL(sum_list) {
  const uint64_t *list = dist_block_pointer(block, 0), *addresses = list + list[0] / 8;
  float *out = dist_block_pointer(block, 1);
  for (const uint64_t *shape = list + 1, *address = addresses; shape < addresses; out++, address++) {
    uint64_t count = 1;
    for (uint32_t rank = (uint32_t)*shape++; rank; rank--) count *= *shape++;
    for (*out = 0; count--;) *out += ((const float *)(uintptr_t)*address)[count];
  }
  return 0;
}

/* The utility kernels. Each loads its own copy of this file, so the overflow flags stand in for
 * the buffers of a core. */
DIST_KERNEL(warmup) { return ((char *)block->overflow)[100] = 'w', VALUE(0) != 0; }
DIST_KERNEL(clear_l1) { return memcpy((char *)block->overflow + 64, (char *)dist_block_pointer(block, 0) + (128 << 10) - 32, 32), 0; }
DIST_KERNEL(clear_ub) {
  for (int half = 0; half < 64; half += 32) memcpy((char *)block->overflow + half, dist_block_pointer(block, 0), 32);
  return 0;
}
DIST_KERNEL(test_clear_ub) { return memcpy(dist_block_pointer(block, 0), block->overflow, 64), 0; }

/* An AI CPU kernel: it doubles the word at the first address after the packed head. */
uint32_t twice(void *args) {
  uint64_t *word;
  memcpy(&word, (char *)args + 20, 8);
  return *word *= 2, *word == 0;
}

/* from, to, bytes of from, bytes of to, whether to is read, salt: `Mix` of support/device_program.hpp. */
DIST_KERNEL(hash_mix) {
  const unsigned char *from = dist_block_pointer(block, 0);
  unsigned char *to = dist_block_pointer(block, 1);
  uint64_t hash = VALUE(5);
  if (block->index != 0) return 0;
  for (uint64_t i = 0; i < VALUE(2); i++) hash = (hash ^ from[i]) * 0x100000001b3u;
  for (uint64_t i = 0; VALUE(4) && i < VALUE(3); i++) hash = (hash ^ to[i]) * 0x100000001b3u;
  for (uint64_t i = 0; i < VALUE(3); i++) to[i] = (unsigned char)((hash = hash * 6364136223846793005u + 1) >> 56);
  return 0;
}
