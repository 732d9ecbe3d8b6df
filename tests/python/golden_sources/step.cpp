// One step of a graph of graph.cpp: an operation, where to, where from, a value and a count.
#include <stdint.h>
#include <time.h>

#include <atomic>
#include <thread>

enum { SET, MIX, COPY, ADD, ADD_FLOAT, DOUBLE_FLOAT, IF_EQUAL, FOLLOW, WAIT_FOR, CLOCK, STATIC, ON_THREAD };

extern "C" __aicore__ void kernel_entry(__gm__ int64_t* args) {
  static uint32_t remembered;
  auto to = reinterpret_cast<uint32_t*>(args[1]), from = reinterpret_cast<uint32_t*>(args[2]);
  const uint32_t value = args[3];
  for (int64_t i = 0; i < args[4]; ++i) {
    auto& real = reinterpret_cast<float&>(to[i]);
    timespec now;
    switch (args[0]) {
      case SET: to[i] = value; break;
      case MIX: to[i] = to[i] * 31 + from[i] * 7 + value; break;
      case COPY: to[i] = from[i]; break;
      case ADD: std::atomic_ref(to[i]) += value; break;
      case ADD_FLOAT: std::atomic_ref(real) += 1.0f / value; break;
      case DOUBLE_FLOAT: real += reinterpret_cast<float&>(from[i]) * 2; break;
      case IF_EQUAL: if (from[i] == value) to[i] = 99; break;
      case FOLLOW: to[i] = from[uint64_t(from[i]) << 20]; break;
      case WAIT_FOR: for (volatile uint32_t seen = from[i]; seen != value;) continue; break;
      case CLOCK: clock_gettime(CLOCK_MONOTONIC, &now), to[i] = now.tv_nsec; break;
      case STATIC: to[i] = remembered, remembered = value; break;
      case ON_THREAD: std::thread([&] { to[i] = from[i]; }).join(); break;
    }
  }
}
