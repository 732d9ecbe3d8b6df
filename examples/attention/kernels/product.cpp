// out = x @ y. The two strides of y say whether it is read transposed.
#include "kernel.h"

extern "C" __aicore__ void kernel_entry(__gm__ int64_t* args) {
  auto x = reinterpret_cast<__gm__ const float*>(args[0]), y = reinterpret_cast<__gm__ const float*>(args[1]);
  auto out = reinterpret_cast<__gm__ float*>(args[2]);
  const int64_t rows = args[3], depth = args[4], columns = args[5], down = args[6], across = args[7];
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) {
      float sum = 0;
      for (int64_t p = 0; p < depth; ++p) sum += x[i * depth + p] * y[p * down + j * across];
      out[i * columns + j] = sum;
    }
  }
}
