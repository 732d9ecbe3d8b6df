// Describes the graph, which runs once this function has returned.
//
//   sum = a + b --> scaled = sum * a --+--> total = scaled + product
//   product = a * b -------------------+
#include "orchestration_api.h"

enum { ADD, MULTIPLY };  // The func_ids of kernel_config.py.

extern "C" int build_graph(OrchestrationRuntime* runtime, const ChipStorageTaskArgs& args) {
  const uint64_t bytes = args.tensor(0).nbytes(), count = bytes / sizeof(float);
  void* buffers[6];
  for (void*& buffer : buffers) {
    if (!(buffer = device_malloc(runtime, bytes))) return 1;
  }
  auto [a, b, sum, scaled, product, total] = buffers;
  copy_to_device(runtime, a, args.tensor(0).data_as<void>(), bytes);
  copy_to_device(runtime, b, args.tensor(1).data_as<void>(), bytes);
  record_tensor_pair(runtime, args.tensor(2).data_as<void>(), total, bytes);

  auto task = [&](int kernel, void* x, void* y, void* out) {
    uint64_t words[] = {to_u64(x), to_u64(y), to_u64(out), count};
    return add_task(runtime, words, 4, kernel, CoreType::AIV);
  };
  int summing = task(ADD, a, b, sum);
  int scaling = task(MULTIPLY, sum, a, scaled);
  int multiplying = task(MULTIPLY, a, b, product);
  int joining = task(ADD, scaled, product, total);
  add_successor(runtime, summing, scaling);
  add_successor(runtime, scaling, joining);
  add_successor(runtime, multiplying, joining);
  return 0;
}
