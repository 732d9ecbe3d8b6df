// Each tile of c is a chain of tasks along the inner dimension. The chains are independent.
#include "orchestration_api.h"

extern "C" int build_matmul(OrchestrationRuntime* runtime, const ChipStorageTaskArgs& args) {
  const ContinuousTensor &left = args.tensor(0), &right = args.tensor(1), &result = args.tensor(2);
  const uint64_t m = left.shapes[0], k = left.shapes[1], n = right.shapes[1], tile = args.scalar(0);
  auto a = static_cast<float*>(device_malloc(runtime, left.nbytes()));
  auto b = static_cast<float*>(device_malloc(runtime, right.nbytes()));
  auto c = static_cast<float*>(device_malloc(runtime, result.nbytes()));
  if (!a || !b || !c || tile == 0) return 1;
  copy_to_device(runtime, a, left.data_as<void>(), left.nbytes());
  copy_to_device(runtime, b, right.data_as<void>(), right.nbytes());
  record_tensor_pair(runtime, result.data_as<void>(), c, result.nbytes());

  auto extent = [&](uint64_t start, uint64_t end) { return end - start < tile ? end - start : tile; };
  for (uint64_t i = 0; i < m; i += tile) {
    for (uint64_t j = 0; j < n; j += tile) {
      int previous = -1;
      for (uint64_t p = 0; p < k; p += tile) {
        uint64_t words[] = {to_u64(a + i * k + p), to_u64(b + p * n + j), to_u64(c + i * n + j),
                            extent(i, m), extent(p, k), extent(j, n), k, n, p == 0};
        int task = add_task(runtime, words, 9, 0, CoreType::AIC);
        if (task < 0) return 1;
        if (previous >= 0) add_successor(runtime, previous, task);
        previous = task;
      }
    }
  }
  return 0;
}
