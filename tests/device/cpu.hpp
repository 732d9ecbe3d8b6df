// Short ways to use the CPU device through Ascend's interface.
#pragma once

#include <distworker/cpu_kernel.h>
#include <distworker/cpu_stream.h>
#include <runtime/rt.h>

#include <initializer_list>

#include "files.hpp"

using namespace test;
using Word = uint64_t;

inline void check_code(int got, int want, const char *part, const char *what, const char *file, int line) {
    if (got != want) fail(file, line, "%s gave %d, not %d: %s", what, got, want, dist_cpu_last_error());
    if (want) check_contains(dist_cpu_last_error(), part, file, line);
}

#define RT(...) check_code((__VA_ARGS__), 0, "", #__VA_ARGS__, __FILE__, __LINE__)
/// The call gives the code, for a reason that has `part` in it.
#define REFUSED(call, code, part) check_code((call), ACL_ERROR_RT_##code, part, #call, __FILE__, __LINE__)

/// Zeroed device memory. The host can reach it too.
inline volatile Word *words(size_t count = 1) {
    void *memory;
    RT(rtMalloc(&memory, 8 * count, RT_MEMORY_HBM));
    RT(rtMemset(memory, 8 * count, 0, 8 * count));
    return static_cast<Word *>(memory);
}

inline void *raw(const volatile void *address) { return const_cast<void *>(address); }

struct Slot {
    Word value;
    Slot(Word value) : value(value) {}
    Slot(int value) : value(Word(value)) {}
    Slot(const volatile void *address) : value(reinterpret_cast<Word>(address)) {}
};

inline rtStream_t new_stream(uint32_t flags = 0) {
    rtStream_t stream;
    RT(rtStreamCreateWithFlags(&stream, 0, flags));
    return stream;
}

inline rtEvent_t new_event(uint32_t flags = 0) {
    rtEvent_t event;
    RT(rtEventCreateWithFlag(&event, flags));
    return event;
}

inline rtError_t register_image(const std::string &image, void **handle, uint32_t magic = RT_DEV_BINARY_MAGIC_ELF) {
    const rtDevBinary_t binary{magic, 0, image.data(), image.size()};
    return rtDevBinaryRegister(&binary, handle);
}

/// The binary that `kernel` has registered last.
inline void *last_binary;

/// The stub of a function of kernels.c, which is registered at its first use.
inline void *kernel(const char *name, uint32_t magic = RT_DEV_BINARY_MAGIC_ELF) {
    const std::string key = name + std::to_string(magic);
    void *stub;
    if (rtGetFunctionByName(key.c_str(), &stub) == 0) return stub;
    RT(register_image(read_file(KERNELS), &last_binary, magic));
    RT(rtFunctionRegister(last_binary, last_binary, key.c_str(), name, 0));
    return last_binary;
}

inline rtError_t try_launch(rtStream_t stream, void *stub, std::initializer_list<Slot> args = {}, uint32_t blocks = 1) {
    return rtKernelLaunch(stub, blocks, raw(args.begin()), uint32_t(8 * args.size()), nullptr, stream);
}

inline void launch(rtStream_t stream, const char *name, std::initializer_list<Slot> args = {}, uint32_t blocks = 1) {
    RT(try_launch(stream, kernel(name), args, blocks));
}

inline rtError_t sync(rtStream_t stream) { return rtStreamSynchronizeWithTimeout(stream, PATIENCE_MS); }

inline void check_busy(rtStream_t stream) { REFUSED(rtStreamSynchronizeWithTimeout(stream, 30), STREAM_SYNC_TIMEOUT, "still busy"); }

/// A kernel that holds its stream, and its device's chip, until the test opens it.
struct Hurdle {
    volatile Word *state = words(2);
    explicit Hurdle(rtStream_t stream) { launch(stream, "gate", {state}); }
    void await() const { EVENTUALLY(state[0] != 0); }
    void open() const { state[1] = 1; }
};

/// A wait that holds only its stream until the test opens it.
struct Latch {
    rtEvent_t event = new_event(RT_EVENT_WITH_FLAG);
    explicit Latch(rtStream_t stream) { RT(rtStreamWaitEvent(stream, event)); }
    void open() const { RT(rtEventRecord(event, new_stream())); }
};

struct Model {
    rtModel_t handle;
    rtStream_t runner = new_stream();

    Model() { RT(rtModelCreate(&handle, 0)); }
    rtStream_t bind(uint32_t flag, uint32_t stream_flags = 0) const {
        rtStream_t stream = new_stream(RT_STREAM_PERSISTENT | stream_flags);
        RT(rtModelBindStream(handle, stream, flag));
        return stream;
    }
    rtStream_t head() const { return bind(RT_HEAD_STREAM); }
    rtStream_t waiting() const { return bind(RT_INVALID_FLAG); }
    void load() const { RT(rtModelLoadComplete(handle)); }
    void start() const { RT(rtModelExecute(handle, runner, 0)); }
    rtError_t run() const { return start(), sync(runner); }
};

inline rtLabel_t new_label(rtStream_t stream) {
    rtLabel_t label;
    RT(rtLabelCreateEx(&label, stream));
    return label;
}

/// Runs `body` in a forked process, which must succeed.
template <class Body> void in_fork(Body body) {
    const pid_t child = fork();
    if (child == 0) body(), _exit(0);
    int status = -1;
    CHECK_EQ(waitpid(child, &status, 0), child);
    CHECK_EQ(status, 0);
}
