#include <distworker/cpu_kernel.h>

/* As near to empty as a kernel can be and still show that it ran. */
DIST_KERNEL(count) {
  ++*(uint64_t *)dist_block_pointer(block, 0);
  return 0;
}
