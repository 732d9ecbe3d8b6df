#include <stdint.h>
#include <string.h>

#include "orders.h"

#if !defined(__CPU_SIM) || !defined(__DAV_VEC__) || defined(__DAV_CUBE__) || PTO_CPU_MAX_THREADS != 1
#error "not the macros of a vector kernel"
#endif

extern "C" __aicore__ void kernel_entry(__gm__ int64_t* args) {
  auto from = reinterpret_cast<const char*>(args[0]);
  auto to = reinterpret_cast<char*>(args[1]);
  const int64_t bytes = args[2], order = args[3];
  if (order != NOTHING) memcpy(to, from, order == HALF ? bytes / 2 : bytes);
  if (order == CRASH) *reinterpret_cast<volatile int*>(bytes) = 1;
  if (order == OVERRUN) to[bytes] = 1;
  if (order == OVERRUN_FAR) to[bytes + 100] = 1;
  for (volatile bool is_endless = order == LOOP; is_endless;) continue;
}
