#include "kernel.h"

extern "C" __aicore__ void kernel_entry(__gm__ int64_t* args) {
  auto x = reinterpret_cast<__gm__ const float*>(args[0]), y = reinterpret_cast<__gm__ const float*>(args[1]);
  auto out = reinterpret_cast<__gm__ float*>(args[2]);
  for (int64_t i = 0; i < args[3]; ++i) out[i] = x[i] + y[i];
}
