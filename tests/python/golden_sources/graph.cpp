// Builds the graph that its first two tensors list, on buffers of int32. The first buffer is the result.
#include <vector>

#include "orchestration_api.h"

extern "C" int main_graph(OrchestrationRuntime* runtime, const ChipStorageTaskArgs& args) {
  const ContinuousTensor &tasks = args.tensor(0), &edges = args.tensor(1), &initial = args.tensor(2);
  const uint64_t length = initial.shapes[1], uncopied = args.scalar(0);
  std::vector<int32_t*> buffers;
  for (uint64_t i = 0; i < initial.shapes[0]; ++i) {
    buffers.push_back(static_cast<int32_t*>(device_malloc(runtime, length * 4)));
    if (!(i < 64 && uncopied >> i & 1)) copy_to_device(runtime, buffers[i], initial.data_as<int32_t>() + i * length, length * 4);
  }
  record_tensor_pair(runtime, args.tensor(3).data_as<void>(), buffers[0], length * 4);
  auto cell = [&](int64_t index) { return to_u64(buffers[index / length] + index % length); };
  for (uint64_t i = 0; i < tasks.shapes[0]; ++i) {
    const int64_t* row = tasks.data_as<int64_t>() + 5 * i;
    uint64_t words[] = {uint64_t(row[0]), cell(row[1]), cell(row[2]), uint64_t(row[3]), uint64_t(row[4])};
    add_task(runtime, words, 5, 0, CoreType::AIV);
  }
  for (uint64_t i = 0; i < edges.shapes[0]; ++i) {
    add_successor(runtime, edges.data_as<int64_t>()[2 * i], edges.data_as<int64_t>()[2 * i + 1]);
  }
  return 0;
}
