// Kernels that crash, trap or loop, and who is told.
#include <thread>

#include "cpu.hpp"

namespace {

Count reports;
rtExceptionInfo reported;
Word first_argument;

void listen() {
    RT(rtSetTaskFailCallback([](rtExceptionInfo *info) {
        reported = *info;
        if (info->argsize >= 8) RT(rtMemcpy(&first_argument, 8, info->argAddr, 8, RT_MEMCPY_DEFAULT));
        REFUSED(sync(nullptr), FEATURE_NOT_SUPPORT, "wait for itself");
        reports.add();
    }));
}

}  // namespace

CASE(each_failure_has_the_code_of_its_core_and_the_stream_goes_on) {
    const uint32_t cube = RT_DEV_BINARY_MAGIC_ELF, vector = RT_DEV_BINARY_MAGIC_ELF_AIVEC;
    const struct {
        const char *name;
        uint32_t magic, blocks;
        int code;
        const char *cause;
    } failures[] = {
        {"crash", cube, 1, ACL_ERROR_RT_AICORE_EXCEPTION, "SIGSEGV"},
        {"crash", vector, 4, ACL_ERROR_RT_VECTOR_CORE_EXCEPTION, "SIGSEGV"},
        {"crash", RT_DEV_BINARY_MAGIC_ELF_AICPU, 1, ACL_ERROR_RT_AICPU_EXCEPTION, "SIGSEGV"},
        {"trap", cube, 1, ACL_ERROR_RT_AICORE_TRAP_EXCEPTION, "signal"},
        {"refuse", cube, 9, ACL_ERROR_RT_AICORE_TRAP_EXCEPTION, "block 8 gave 5"},
        {"refuse", vector, 1, ACL_ERROR_RT_VECTOR_CORE_TRAP_EXCEPTION, "block 0 gave 5"},
        {"leave", cube, 1, ACL_ERROR_RT_AICORE_EXCEPTION, "status 3"},
    };
    RT(rtSetDevice(2));
    listen();
    rtStream_t stream = new_stream();
    int32_t id;
    RT(rtGetStreamId(stream, &id));
    volatile Word *cell = words();
    uint32_t count = 0;
    for (const auto &[name, magic, blocks, code, cause] : failures) {
        RT(try_launch(stream, kernel(name, magic), {Word(count + 100)}, blocks));
        launch(stream, "increment", {cell});
        check_code(sync(stream), code, cause, name, __FILE__, __LINE__);
        CHECK_CONTAINS(dist_cpu_last_error(), name);
        CHECK(reported.retcode == uint32_t(code) && reported.deviceid == 2 && reported.streamid == uint32_t(id));
        CHECK(reported.taskid == 2 * count && reported.tid == uint32_t(gettid()) && first_argument == count + 100);
        CHECK(reports == ++count && *cell == count);
        RT(sync(stream));
    }
}

CASE(an_endless_kernel_times_out) {
    setenv("DISTWORKER_CPU_KERNEL_TIMEOUT_MS", "50", 1);
    listen();
    launch(nullptr, "forever", {}, 4);
    REFUSED(rtStreamSynchronize(nullptr), AICORE_TIMEOUT, "DISTWORKER_CPU_KERNEL_TIMEOUT_MS");
    RT(try_launch(nullptr, kernel("forever", RT_DEV_BINARY_MAGIC_ELF_AIVEC)));
    REFUSED(rtStreamSynchronize(nullptr), VECTOR_CORE_TIMEOUT, "50 ms");
    CHECK_EQ(reports, 2);
}

CASE(the_callback_needs_no_synchronise_and_outlives_the_binary) {
    listen();
    Latch latch(nullptr);
    launch(nullptr, "crash");
    RT(rtDevBinaryUnRegister(last_binary));
    latch.open();
    reports.await(1);
    CHECK(reported.sizeInfo.infoAddr == nullptr);
    rtArgsSizeInfo_t info{&reported, 7};
    RT(rtSetExceptionExtInfo(&info));
    info = {};
    launch(nullptr, "refuse");
    reports.await(2);
    CHECK(reported.sizeInfo.infoAddr == &reported && reported.sizeInfo.atomicIndex == 7);
    REFUSED(sync(nullptr), AICORE_EXCEPTION, "\"crash\"");
    CHECK_EQ(reports, 2);
}

CASE(a_crash_costs_other_streams_nothing) {
    rtStream_t good = new_stream(), bad = new_stream();
    volatile Word *cell = words();
    for (int i = 0; i < 2000; i++) {
        launch(good, "increment", {cell});
        if (i % 400 == 0) launch(bad, "crash");
    }
    RT(sync(good));
    CHECK_EQ(*cell, 2000);
    REFUSED(sync(bad), AICORE_EXCEPTION, "task 0 of");
}

CASE(a_stream_can_stop_at_a_failure) {
    rtStream_t stream = new_stream();
    volatile Word *cell = words();
    RT(rtStreamSetMode(stream, 1));
    listen();
    Latch latch(stream);
    launch(stream, "refuse");
    launch(stream, "increment", {cell});
    Latch never(stream);
    RT(rtMemsetAsync(raw(cell), 8, 1, 8, stream));
    latch.open();
    void *stub = kernel("nothing");
    EVENTUALLY(try_launch(stream, stub) == ACL_ERROR_RT_AICORE_TRAP_EXCEPTION);
    REFUSED(sync(stream), AICORE_TRAP_EXCEPTION, "refuse");
    launch(stream, "increment", {cell});
    RT(sync(stream));
    CHECK(*cell == 1 && reports == 1);
}

CASE(a_launch_that_waits_for_room_does_not_pass_a_failure) {
    rtStream_t stream = new_stream();
    volatile Word *cell = words();
    void *stub = kernel("increment");
    RT(rtStreamSetMode(stream, 1));
    Latch latch(stream);
    launch(stream, "refuse");
    // With those two, this fills the stream.
    for (int i = 0; i < 8190; i++) RT(try_launch(stream, stub, {cell}));
    std::thread opener([&] { settle(), latch.open(); });
    const rtError_t late = try_launch(stream, stub, {cell});
    opener.join();
    REFUSED(sync(stream), AICORE_TRAP_EXCEPTION, "refuse");
    CHECK_EQ(*cell, 0);
    CHECK_EQ(late, ACL_ERROR_RT_AICORE_TRAP_EXCEPTION);
}

FULL_CASE(failures_do_not_add_up) {
    rtStream_t stream = new_stream();
    void *stub = kernel("nothing");
    RT(rtStreamSetMode(stream, 1));
    for (int round = 0; round < 100; round++) {
        Latch latch(stream);
        launch(stream, "refuse");
        for (int i = 0; i < 4000; i++) RT(try_launch(stream, stub));
        latch.open();
        REFUSED(sync(stream), AICORE_TRAP_EXCEPTION, "refuse");
    }
}
