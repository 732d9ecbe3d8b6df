// distworker: device buffers through which a task with `needRefresh` moves its data.
//
// Such a task is given slots that hold its addresses, which change between runs, while a collective
// is recorded with fixed ones. The runtime can copy through slots, so the data is copied to a staging
// buffer before the collective, and from one after it.
// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <cstdint>
#include <iterator>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "imports.hpp"

namespace distworker {
namespace ge_detail {

/// One allocation: a slot that holds the address of the data, and then the data.
class StagingBuffer {
  public:
    /// Null if the runtime refuses.
    static std::shared_ptr<StagingBuffer> make(uint64_t bytes) {
        auto buffer = std::make_shared<StagingBuffer>();
        void *slot = nullptr;
        if (rt_malloc(&slot, kSlotBytes + bytes, kMemoryHbm, kModuleHccl) != 0) return nullptr;
        buffer->slot_.reset(slot);
        buffer->bytes_ = bytes;
        void *data = buffer->data();
        return rt_memcpy(slot, sizeof data, &data, sizeof data, kHostToDevice) == 0 ? buffer : nullptr;
    }

    void *data() const { return static_cast<char *>(slot_.get()) + kSlotBytes; }
    uint64_t bytes() const { return bytes_; }

    /// Each queues or records a copy between this and the memory whose address is in `slot` by then.
    bool copy_from(void *slot, uint64_t bytes, void *stream) const { return copy(slot_.get(), slot, bytes, stream); }
    bool copy_to(void *slot, uint64_t bytes, void *stream) const { return copy(slot, slot_.get(), bytes, stream); }

  private:
    enum : uint16_t { kSlotBytes = 512, kMemoryHbm = 2, kModuleHccl = 3, kHostToDevice = 1, kThroughSlots = 5 };

    struct Free {
        void operator()(void *address) const { rt_free(address); }
    };

    static bool copy(void *to, void *from, uint64_t bytes, void *stream) {
        return bytes == 0 || rt_memcpy_async(to, bytes, from, bytes, kThroughSlots, stream) == 0;
    }

    std::unique_ptr<void, Free> slot_;
    uint64_t bytes_ = 0;
};

/// The buffers of a store's tasks. The tasks of one stream never run at once, so they share theirs.
class StagingPool {
  public:
    enum Side { kInput, kOutput };

    /// A buffer that the task `id` holds until `release`. Null if there is no memory.
    std::shared_ptr<StagingBuffer> acquire(uint32_t id, void *stream, Side side, uint64_t bytes) {
        std::lock_guard<std::mutex> lock(mutex_);
        std::weak_ptr<StagingBuffer> &largest = largest_[std::make_pair(stream, side)];
        std::shared_ptr<StagingBuffer> buffer = largest.lock();
        if (!buffer || buffer->bytes() < bytes) {
            if (!(buffer = StagingBuffer::make(bytes))) return nullptr;
            largest = buffer;
        }
        held_.emplace(id, buffer);
        return buffer;
    }

    void release(uint32_t id) {
        std::lock_guard<std::mutex> lock(mutex_);
        held_.erase(id);
        for (auto it = largest_.begin(); it != largest_.end();) it = it->second.expired() ? largest_.erase(it) : std::next(it);
    }

    void release_all() {
        std::lock_guard<std::mutex> lock(mutex_);
        held_.clear();
        largest_.clear();
    }

  private:
    std::mutex mutex_;
    std::multimap<uint32_t, std::shared_ptr<StagingBuffer>> held_;
    std::map<std::pair<void *, Side>, std::weak_ptr<StagingBuffer>> largest_;
};

}  // namespace ge_detail
}  // namespace distworker
