#include <distworker/cpu_kernel.h>
#include <time.h>

/* As near to empty as a kernel can be and still show that it ran. */
DIST_KERNEL(count) {
  ++*(uint64_t *)dist_block_pointer(block, 0);
  return 0;
}

static int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

/* The same in 2 microseconds. */
DIST_KERNEL(spin) {
  for (const int64_t end = nanoseconds() + 2000; nanoseconds() < end;) continue;
  ++*(uint64_t *)dist_block_pointer(block, 0);
  return 0;
}
