// Each block of queries of each head is a chain: scores, then softmax, then the weighted values.
#include "orchestration_api.h"

enum { PRODUCT, SOFTMAX };  // The func_ids of kernel_config.py.
constexpr uint64_t BLOCK = 16;

extern "C" int build_attention(OrchestrationRuntime* runtime, const ChipStorageTaskArgs& args) {
  const uint64_t heads = args.tensor(0).shapes[0], queries = args.tensor(0).shapes[1];
  const uint64_t keys = args.tensor(1).shapes[1], width = args.tensor(1).shapes[2];
  const uint64_t group = heads / args.tensor(1).shapes[0], scale = args.scalar(0), is_causal = args.scalar(1);

  float* device[4];
  for (int i = 0; i < 4; ++i) {
    const ContinuousTensor& tensor = args.tensor(i);
    if (!(device[i] = static_cast<float*>(device_malloc(runtime, tensor.nbytes())))) return 1;
    if (i < 3) copy_to_device(runtime, device[i], tensor.data_as<void>(), tensor.nbytes());
  }
  auto [q, k, v, out] = device;
  record_tensor_pair(runtime, args.tensor(3).data_as<void>(), out, args.tensor(3).nbytes());
  auto scores = static_cast<float*>(device_malloc(runtime, heads * queries * keys * sizeof(float)));
  if (!scores) return 1;

  for (uint64_t head = 0; head < heads; ++head) {
    for (uint64_t first = 0; first < queries; first += BLOCK) {
      const uint64_t rows = queries - first < BLOCK ? queries - first : BLOCK;
      const uint64_t row = head * queries + first, shared = head / group * keys * width;
      const uint64_t block = to_u64(scores + row * keys), visible = is_causal ? keys - queries + first + 1 : keys;

      uint64_t score[] = {to_u64(q + row * width), to_u64(k + shared), block, rows, width, keys, 1, width};
      uint64_t normalize[] = {block, rows, keys, visible, scale};
      uint64_t weigh[] = {block, to_u64(v + shared), to_u64(out + row * width), rows, keys, width, width, 1};
      int scoring = add_task(runtime, score, 8, PRODUCT, CoreType::AIC);
      int normalizing = add_task(runtime, normalize, 5, SOFTMAX, CoreType::AIV);
      int weighing = add_task(runtime, weigh, 8, PRODUCT, CoreType::AIC);
      if (weighing < 0) return 1;
      add_successor(runtime, scoring, normalizing);
      add_successor(runtime, normalizing, weighing);
    }
  }
  return 0;
}
