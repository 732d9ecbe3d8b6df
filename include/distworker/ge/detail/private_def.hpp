// distworker: the `privateDef` of an HCCL task, which says what GraphEngine's own fields do not.
// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

namespace distworker {
namespace ge_detail {

/// Every form begins with the group's name as a C string. Two are known beyond that: ours, and that of
/// CANN 9's compiler.
struct PrivateDef {
    /// Empty if there is none.
    std::string group;
    /// The task's own communicator, which PyTorch gives in place of a group; or null.
    void *comm = nullptr;
    bool has_peers = false;
    uint32_t source = 0, destination = 0;

    /// Our form: the name, a NUL, and the peer as four bytes, the lowest first.
    static std::vector<uint8_t> write(uint32_t peer, const std::string &group) {
        std::vector<uint8_t> bytes(group.c_str(), group.c_str() + std::strlen(group.c_str()) + 1);
        for (int shift = 0; shift < 32; shift += 8) bytes.push_back(static_cast<uint8_t>(peer >> shift));
        return bytes;
    }

    PrivateDef(const void *data, size_t length) {
        auto *bytes = static_cast<const uint8_t *>(data);
        auto *end_of_name = bytes ? static_cast<const uint8_t *>(std::memchr(bytes, 0, length)) : nullptr;
        if (!end_of_name) return;
        group.assign(bytes, end_of_name);
        if (group.size() + 5 == length) {
            for (int at = 4; at > 0; at--) source = source << 8 | end_of_name[at];
            destination = source;
            has_peers = true;
        } else if (group.size() < kNameBytes && length >= kPeersEnd) {
            read_cann_form(bytes, length);
        }
    }

  private:
    // Offsets in CANN's form. It has grown at its end, and holds its own size.
    enum : size_t { kNameBytes = 128, kOwnSize = 144, kSource = 156, kDestination = 160, kPeersEnd = 164, kComm = 176, kMapsRanks = 188 };

    template <class Value>
    static Value field(const uint8_t *bytes, size_t offset) {
        Value value;
        std::memcpy(&value, bytes + offset, sizeof value);
        return value;
    }

    void read_cann_form(const uint8_t *bytes, size_t length) {
        const auto size = field<uint64_t>(bytes, kOwnSize);
        if (size < kPeersEnd || size > length) return;
        source = field<uint32_t>(bytes, kSource);
        destination = field<uint32_t>(bytes, kDestination);
        // Peers that are still to be mapped are not ranks yet.
        has_peers = size <= kMapsRanks || !bytes[kMapsRanks];
        if (size >= kComm + sizeof comm) comm = field<void *>(bytes, kComm);
    }
};

}  // namespace ge_detail
}  // namespace distworker
