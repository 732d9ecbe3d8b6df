// Short ways to use the CPU device through ACL.
#pragma once

#include <acl/acl.h>

#include <thread>

#include "cpu.hpp"

/// Like REFUSED, for one of ACL's own codes.
#define ACL_REFUSED(call, code, part) check_code((call), ACL_ERROR_##code, part, #call, __FILE__, __LINE__)

template <class T = Word> T *pinned(size_t count = 1) {
    void *memory;
    RT(aclrtMallocHost(&memory, sizeof(T) * count));
    return static_cast<T *>(memory);
}

inline aclrtEvent reusable_event(uint32_t flags = ACL_EVENT_SYNC) {
    aclrtEvent event;
    RT(aclrtCreateEventExWithFlag(&event, flags));
    return event;
}

inline bool is_reached(aclrtEvent event) {
    aclrtEventRecordedStatus status;
    RT(aclrtQueryEventStatus(event, &status));
    return status == ACL_EVENT_RECORDED_STATUS_COMPLETE;
}

inline bool is_idle(aclrtStream stream) {
    aclrtStreamStatus status;
    RT(aclrtStreamQuery(stream, &status));
    return status == ACL_STREAM_STATUS_COMPLETE;
}

inline aclError copy_word(const volatile void *to, const volatile void *from, aclrtStream stream,
                          uint32_t kind = ACL_MEMCPY_DEFAULT) {
    return aclrtMemcpyAsync(raw(to), 8, raw(from), 8, kind, stream);
}
