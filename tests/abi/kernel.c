/* A kernel as the first release's users built it. */
#include <distworker/cpu_kernel.h>

DIST_KERNEL(number) {
    uint32_t *out = dist_block_pointer(block, 0);
    const uint32_t *tiling = dist_block_pointer(block, 1);
    out[block->index] = *tiling + 10 * block->count + block->index;
    return block->size < sizeof *block || block->device_id != 1;
}
