// A device for tests, with an address space of its own and delays. Its addresses cannot be
// dereferenced: `resolve` translates them, and aborts on bytes that are not in a live allocation. It
// has one stream, which a thread of the chip's process runs.
#pragma once

#include <signal.h>
#include <sys/mman.h>

#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <thread>

#include "harness.hpp"

namespace test {

constexpr size_t SHARED_BYTES = 16 << 20;
/// It is mapped before any child is forked.
inline char *const shared_memory =
    static_cast<char *>(mmap(nullptr, SHARED_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
inline size_t shared_used = 0;

/// Zeroed memory that children share, and that the engine knows nothing of.
template <class T> T *shared(size_t count = 1) {
    char *memory = shared_memory + shared_used;
    shared_used += (sizeof(T) * count + 63) / 64 * 64;
    CHECK(shared_memory != MAP_FAILED && shared_used <= SHARED_BYTES);
    return reinterpret_cast<T *>(memory);
}

inline DistArg on_device(DistArg arg) { return arg.flags |= DIST_ARG_DEVICE, arg; }
inline Task streamed(Task task) { return task.raw.flags |= DIST_TASK_STREAMED, task; }

/// What a test sets and observes, in memory that all chips share.
struct DeviceControls {
    /// `alloc` refuses more than this on one device, if it is not 0.
    std::atomic<size_t> memory_bytes, peak_bytes, live_bytes;
    std::atomic<long> copy_us;
    std::atomic<bool> lacks_copy_within, fails_to_open, fails_copy_in, fails_copy_out, dies_in_copy_in, holds_copy_in, holds_copy_out;
    Count opens, closes, copies_in;
    Gate copy_in_gate, copy_out_gate;
};

class TestDevice {
  public:
    /// That of the chip whose task this is. Tokens work without `open`.
    static TestDevice &here() {
        static TestDevice *device = new TestDevice;
        return *device;
    }

    static DistDeviceMemory memory(DeviceControls *controls, size_t max_bytes = 0) {
        auto memory = sized<DistDeviceMemory>();
        memory.open = open, memory.user = controls, memory.max_bytes = max_bytes;
        return memory;
    }

    /// Where the `bytes` at the device's `address` really are.
    unsigned char *resolve(const void *address, size_t bytes) {
        const std::lock_guard<std::mutex> lock(mutex);
        const uintptr_t at = reinterpret_cast<uintptr_t>(address);
        auto found = allocations.upper_bound(at);
        if (found == allocations.begin() || at + bytes > (--found)->first + found->second.size())
            FAIL("%zu bytes at %p are not the device's", bytes, address);
        return found->second.data() + (at - found->first);
    }

    /// The first byte of an argument, wherever it is.
    static unsigned char *bytes_of(const DistArg &arg) {
        if (!(arg.flags & DIST_ARG_DEVICE)) return static_cast<unsigned char *>(arg.ptr);
        return here().resolve(arg.ptr, (arg.rows ? arg.rows - 1 : 0) * arg.stride + arg.bytes);
    }
    template <class T = int> static T *arg(Call call, size_t index = 0) { return reinterpret_cast<T *>(bytes_of(call->args[index])); }

    /// Is told whether it has been asked to stop, and returns a DistTokenState.
    using Kernel = std::function<DistTokenState(const std::atomic<bool> &stop)>;

    /// Queues `kernel` on the stream, and gives the task its token.
    void launch(Call call, Kernel kernel) {
        auto *launch = new Launch{std::move(kernel)};
        {
            const std::lock_guard<std::mutex> lock(mutex);
            queue.push_back(launch);
            if (!is_running) std::thread([this] { run_stream(); }).detach();
            is_running = true;
        }
        const auto poll = [](void *user, const char **message) -> int32_t {
            const DistTokenState state = static_cast<Launch *>(user)->state;
            if (state != DIST_TOKEN_PENDING) delete static_cast<Launch *>(user);
            return *message = "the kernel has trapped", state;
        };
        const DistToken token{sizeof token, poll, [](void *user) { static_cast<Launch *>(user)->stop = true; }, launch};
        CHECK_OK(dist_call_finish_later(call, &token));
    }

  private:
    struct Launch {
        Kernel kernel;
        std::atomic<bool> stop{false};
        std::atomic<DistTokenState> state{DIST_TOKEN_PENDING};
    };

    std::mutex mutex;
    std::map<uintptr_t, std::vector<unsigned char>> allocations;
    size_t used = 0;
    /// No address is canonical, and none is used twice.
    uintptr_t next = uintptr_t(0xD) << 56;
    std::deque<Launch *> queue;
    bool is_running = false;
    DeviceControls *controls = nullptr;

    void run_stream() {
        for (;;) {
            std::unique_lock<std::mutex> lock(mutex);
            if (queue.empty()) return void(is_running = false);
            Launch *launch = queue.front();
            queue.pop_front();
            lock.unlock();
            launch->state = launch->kernel(launch->stop);
        }
    }

    void delay() const {
        if (const long us = controls->copy_us) sleep_us(us);
    }

    static int32_t open(Call call) {
        DeviceControls *controls = here().controls = static_cast<DeviceControls *>(call->user);
        if (controls->fails_to_open) return dist_call_fail(call, "no such device");
        controls->opens.add();
        auto *hooks = static_cast<DistDeviceHooks *>(call->args[0].ptr);
        hooks->alloc = [](void *, size_t bytes, void **out) -> const char * {
            TestDevice &it = here();
            const std::lock_guard<std::mutex> lock(it.mutex);
            if (it.controls->memory_bytes && it.used + bytes > it.controls->memory_bytes) return "out of device memory";
            it.used += bytes, it.controls->live_bytes += bytes;
            if (it.used > it.controls->peak_bytes) it.controls->peak_bytes = it.used;
            it.allocations[it.next].assign(bytes, 0xEE);
            *out = reinterpret_cast<void *>(it.next);
            it.next += (bytes + 511) / 256 * 256;
            return nullptr;
        };
        hooks->free = [](void *, void *address) {
            TestDevice &it = here();
            const std::lock_guard<std::mutex> lock(it.mutex);
            const auto found = it.allocations.find(reinterpret_cast<uintptr_t>(address));
            CHECK(found != it.allocations.end());
            it.used -= found->second.size(), it.controls->live_bytes -= found->second.size();
            it.allocations.erase(found);
        };
        hooks->copy_in = [](void *, void *to, const void *from, size_t bytes) -> const char * {
            DeviceControls &controls = *here().controls;
            if (controls.dies_in_copy_in) raise(SIGKILL);
            if (controls.fails_copy_in) return "the bus is down";
            if (controls.holds_copy_in) controls.copy_in_gate.pass();
            here().delay();
            std::memcpy(here().resolve(to, bytes), from, bytes);
            return controls.copies_in.add(), nullptr;
        };
        hooks->copy_out = [](void *, void *to, const void *from, size_t bytes) -> const char * {
            if (here().controls->fails_copy_out) return "the bus is down";
            if (here().controls->holds_copy_out.exchange(false)) here().controls->copy_out_gate.pass();
            here().delay();
            return std::memcpy(to, here().resolve(from, bytes), bytes), nullptr;
        };
        if (!controls->lacks_copy_within)
            hooks->copy_within = [](void *, void *to, const void *from, size_t bytes) -> const char * {
                return std::memcpy(here().resolve(to, bytes), here().resolve(from, bytes), bytes), nullptr;
            };
        hooks->clear = [](void *, void *address, size_t bytes) -> const char * {
            return std::memset(here().resolve(address, bytes), 0, bytes), nullptr;
        };
        hooks->close = [](void *) { here().controls->closes.add(); };
        return 0;
    }
};

/// A worker whose chips have the test device.
struct DeviceWorker : Worker {
    DeviceControls &device = *shared<DeviceControls>();

    explicit DeviceWorker(const DistWorkerConfig &config = Config(2, 0, 1), size_t max_bytes = 0) : Worker(config, UNSTARTED) {
        const DistDeviceMemory memory = TestDevice::memory(&device, max_bytes);
        CHECK_OK(dist_worker_set_device_memory(raw, &memory));
        init();
    }

    void reside(const void *ptr, size_t bytes, DistResidence residence) const {
        CHECK_OK(dist_worker_set_residence(raw, ptr, bytes, residence));
    }

    /// Kills a chip's process, and returns when it has been replaced.
    void kill_chip(uint32_t index = 0) const {
        const uint64_t before = counters().respawned;
        CHECK_EQ(kill(pid(CHIP, index), SIGKILL), 0);
        EVENTUALLY(counters().respawned > before);
    }
};

}  // namespace test
