// Gives one kernel the first tensor, the last one, and an order: the first scalar, if it is one.
#include "orchestration_api.h"
#include "orders.h"

extern "C" int main_graph(OrchestrationRuntime* runtime, const ChipStorageTaskArgs& args) {
  const ContinuousTensor &from = args.tensor(0), &to = args.tensor(args.tensor_count() - 1);
  const uint64_t order = args.scalar_count() ? args.scalar(0) : COPY;
  switch (order) {
    case REFUSE: return 7;
    case FORGET: return 0;
    case OVERRUN_HOST: to.data_as<char>()[to.nbytes()] = 1; return 0;
    case INCREMENT: ++*from.data_as<int32_t>(); return 0;
    case ENVIRONMENT:
      snprintf(to.data_as<char>(), to.nbytes(), "%s %s", getenv("DATA_DIR"), getenv("PTO_LOG_LEVEL"));
      return 0;
    case COPY:
    case HALF:
    case NOTHING:
    case CRASH:
    case LOOP:
    case OVERRUN:
    case OVERRUN_FAR: break;
    default:
      for (int i = 0; i < args.scalar_count(); ++i) to.data_as<uint64_t>()[i] = args.scalar(i);
      return 0;
  }
  void *input = device_malloc(runtime, from.nbytes()), *output = device_malloc(runtime, to.nbytes());
  copy_to_device(runtime, input, from.data_as<void>(), from.nbytes());
  record_tensor_pair(runtime, to.data_as<void>(), output, to.nbytes());
  uint64_t words[] = {to_u64(input), to_u64(output), to.nbytes(), order};
  return add_task(runtime, words, 4, 3, CoreType::AIV);
}
