// One tile of c becomes, or grows by, the product of a tile of a and one of b.
#include "kernel.h"

extern "C" __aicore__ void kernel_entry(__gm__ int64_t* args) {
  auto a = reinterpret_cast<__gm__ const float*>(args[0]), b = reinterpret_cast<__gm__ const float*>(args[1]);
  auto c = reinterpret_cast<__gm__ float*>(args[2]);
  const int64_t rows = args[3], depth = args[4], columns = args[5], a_stride = args[6], stride = args[7];
  const bool is_first = args[8];
  for (int64_t i = 0; i < rows; ++i, a += a_stride, c += stride) {
    for (int64_t j = 0; is_first && j < columns; ++j) c[j] = 0;
    for (int64_t p = 0; p < depth; ++p) {
      for (int64_t j = 0; j < columns; ++j) c[j] += a[p] * b[p * stride + j];
    }
  }
}
