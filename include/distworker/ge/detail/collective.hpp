// distworker: one collective of an HCCL task, in terms that are the same for every generation.
// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <cstdint>
#include <string>

#include "imports.hpp"
#include "private_def.hpp"
#include "staging.hpp"

namespace distworker {
namespace ge_detail {

/// The values of `HcclResult` that the store gives itself. Constants are not in capitals here, since
/// the callers' headers have many macros.
enum : uint32_t { kOk = 0, kBadArgument = 1, kNoMemory = 3, kNotSupported = 5, kNotFound = 6, kRuntimeFailed = 15 };

inline std::string &last_error() {
    static thread_local std::string text;
    return text;
}

inline uint32_t fail(uint32_t result, const std::string &why) {
    last_error() = why;
    return result;
}

class Collective {
  public:
    /// `info` is a `GETaskKernelHcclInfo`.
    template <class Info>
    Collective(const Info &info, const PrivateDef &extra, void *comm, void *stream)
        : name_(info.hccl_type), extra_(extra), input_(info.inputDataAddr), output_(info.outputDataAddr), comm_(comm),
          stream_(stream), count_(info.count), root_(info.rootId), type_(info.dataType), op_(info.opType) {}

    /// Queues or records it on the buffers that the task names.
    uint32_t load() {
        const uint32_t result = check();
        return result ? result : call(input_, output_);
    }

    /// The same if the task `id` names slots.
    uint32_t load_through_slots(StagingPool &pool, uint32_t id) {
        if (const uint32_t result = check()) return result;
        if (!rt_malloc || !rt_free || !rt_memcpy || !rt_memcpy_async) return fail(kNotSupported, "needRefresh needs libruntime.so");
        uint32_t rank = 0, ranks = 0;
        if (const uint32_t result = place(rank, ranks)) return result;
        const uint64_t part = static_cast<uint64_t>(count_) * element_bytes();
        if (count_ > kMostBytes / ranks / element_bytes()) return fail(kBadArgument, "the count is too large");

        const bool is_root = root_ == rank, is_in_place = kind_ == kAllReduce || kind_ == kBroadcast;
        const bool reads = kind_ != kReceive && (kind_ != kBroadcast || is_root);
        const bool writes = kind_ == kBroadcast ? !is_root : kind_ == kReduce ? is_root : kind_ != kSend;
        const uint64_t in_bytes = kind_ == kReceive ? 0 : kind_ == kReduceScatter ? part * ranks : part;
        const uint64_t out_bytes = kind_ == kSend ? 0 : kind_ == kAllGather ? part * ranks : part;
        // A broadcast has only an input, and GraphEngine leaves the slots that a call does not use unset.
        void *out_slot = kind_ == kBroadcast ? input_ : output_;
        if ((reads && !input_) || (writes && !out_slot)) return fail(kBadArgument, "the slot of an address is null");

        const auto in = pool.acquire(id, stream_, StagingPool::kInput, in_bytes);
        const auto out = is_in_place ? in : pool.acquire(id, stream_, StagingPool::kOutput, out_bytes);
        if (!in || !out) return fail(kNoMemory, "there is no device memory to stage " + name_);
        const char *refused = "the runtime refused a copy through a slot";
        if (reads && !in->copy_from(input_, in_bytes, stream_)) return fail(kRuntimeFailed, refused);
        if (const uint32_t result = call(in->data(), out->data())) return result;
        return !writes || out->copy_to(out_slot, out_bytes, stream_) ? kOk : fail(kRuntimeFailed, refused);
    }

  private:
    enum Kind { kAllReduce, kReduce, kReduceScatter, kAllGather, kAllToAll, kBroadcast, kSend, kReceive, kUnknown };
    enum : int64_t { kMostBytes = int64_t(1) << 56 };

    /// 0 for a number that is no `HcclDataType`.
    int64_t element_bytes() const {
        static const uint8_t sizes[] = {1, 2, 4, 2, 4, 8, 8, 1, 2, 4, 8, 2, 16, 0, 1, 1, 1, 1};
        return static_cast<uint32_t>(type_) < sizeof sizes ? sizes[type_] : 0;
    }

    uint32_t check() {
        static const char *const names[kUnknown] = {"HcomAllReduce", "HcomReduce",    "HcomReduceScatter", "HcomAllGather",
                                                   "HcomAllToAll",  "HcomBroadcast", "HcomSend",          "HcomReceive"};
        while (kind_ != kUnknown && name_ != names[kind_]) kind_ = static_cast<Kind>(kind_ + 1);
        if (kind_ == kUnknown) return fail(kNotSupported, "the operator " + name_ + " is not supported");
        if (count_ < 0) return fail(kBadArgument, "the count is " + std::to_string(count_));
        if (!element_bytes()) return fail(kBadArgument, std::to_string(type_) + " is no HcclDataType");
        // GraphEngine leaves the fields that a call does not use unset.
        if ((kind_ == kReduce || kind_ == kBroadcast) && root_ != static_cast<uint32_t>(root_))
            return fail(kBadArgument, "the root is " + std::to_string(root_));
        if ((kind_ == kSend || kind_ == kReceive) && !extra_.has_peers)
            return fail(kBadArgument, "the privateDef of " + name_ + " names no peer in a form that is known");
        return kOk;
    }

    uint32_t place(uint32_t &rank, uint32_t &ranks) const {
        if (!hccl_rank_id || !hccl_rank_size) return lacking();
        const int32_t result = hccl_rank_id(comm_, &rank);
        return verdict(result ? result : hccl_rank_size(comm_, &ranks));
    }

    uint32_t lacking() const { return fail(kNotSupported, "this libhccl.so lacks a function that " + name_ + " needs"); }

    uint32_t verdict(int32_t result) const {
        return result ? fail(static_cast<uint32_t>(result), "libhccl.so refused " + name_) : kOk;
    }

    uint32_t call(void *in, void *out) const {
        const auto count = static_cast<uint64_t>(count_);
        const auto root = static_cast<uint32_t>(root_);
        switch (kind_) {
            case kAllReduce: return verdict(hccl_all_reduce(in, out, count, type_, op_, comm_, stream_));
            case kReduce: return hccl_reduce ? verdict(hccl_reduce(in, out, count, type_, op_, root, comm_, stream_)) : lacking();
            case kReduceScatter: return verdict(hccl_reduce_scatter(in, out, count, type_, op_, comm_, stream_));
            case kAllGather: return verdict(hccl_all_gather(in, out, count, type_, comm_, stream_));
            case kBroadcast: return verdict(hccl_broadcast(in, count, type_, root, comm_, stream_));
            case kSend: return hccl_send ? verdict(hccl_send(in, count, type_, extra_.destination, comm_, stream_)) : lacking();
            case kReceive: return hccl_receive ? verdict(hccl_receive(out, count, type_, extra_.source, comm_, stream_)) : lacking();
            default: return all_to_all(in, out, count);
        }
    }

    /// GraphEngine's count is that of the whole input.
    uint32_t all_to_all(void *in, void *out, uint64_t count) const {
        uint32_t rank = 0, ranks = 0;
        if (const uint32_t result = hccl_all_to_all ? place(rank, ranks) : lacking()) return result;
        if (count % ranks) return fail(kBadArgument, "the count of " + name_ + " is no multiple of the number of ranks");
        return verdict(hccl_all_to_all(in, count / ranks, type_, out, count / ranks, type_, comm_, stream_));
    }

    const std::string &name_;
    const PrivateDef &extra_;
    void *input_, *output_, *comm_, *stream_;
    int64_t count_, root_;
    int32_t type_, op_;
    Kind kind_ = kAllReduce;
};

}  // namespace ge_detail
}  // namespace distworker
