// Turns rows of scores into weights, in place. Row i sees the first `visible + i` keys.
#include <math.h>
#include <string.h>

#include "kernel.h"

extern "C" __aicore__ void kernel_entry(__gm__ int64_t* args) {
  auto row = reinterpret_cast<__gm__ float*>(args[0]);
  const int64_t rows = args[1], keys = args[2], visible = args[3], scale_bits = args[4];
  float scale;
  memcpy(&scale, &scale_bits, sizeof scale);
  for (int64_t i = 0; i < rows; ++i, row += keys) {
    const int64_t seen = visible + i < keys ? visible + i : keys;
    float most = row[0], sum = 0;
    for (int64_t j = 1; j < seen; ++j) most = fmaxf(most, row[j]);
    for (int64_t j = 0; j < seen; ++j) sum += row[j] = expf((row[j] - most) * scale);
    for (int64_t j = 0; j < keys; ++j) row[j] = j < seen ? row[j] / sum : 0;
  }
}
