// Binaries, and the ways to launch their kernels.
#include <vector>

#include "cpu.hpp"

CASE(only_a_shared_object_of_the_host_is_a_binary) {
    void *handle;
    const std::string image = read_file(KERNELS);
    const auto changed = [&](size_t at, uint16_t value) { return std::string(image).replace(at, 2, reinterpret_cast<char *>(&value), 2); };
    REFUSED(register_image(changed(18, 0x1029), &handle), FEATURE_NOT_SUPPORT, "an Ascend binary");
    REFUSED(register_image(image, &handle, RT_DEV_BINARY_MAGIC_PLAIN), FEATURE_NOT_SUPPORT, "an Ascend binary");
    REFUSED(register_image(changed(18, 8), &handle), FEATURE_NOT_SUPPORT, "machine 0x8");
    REFUSED(register_image(changed(16, 1), &handle), PARAM_INVALID, "-shared");
    REFUSED(register_image(image, &handle, 7), PARAM_INVALID, "magic 0x7");
    REFUSED(register_image("", &handle), PARAM_INVALID, "no data");
    for (size_t size = 1; size < image.size(); size += 499) REFUSED(register_image(image.substr(0, size), &handle), PARAM_INVALID, "ELF");
}

CASE(stubs_are_keys_that_an_unregistered_binary_gives_back) {
    void *handle, *stub = reinterpret_cast<void *>(1), *found;
    volatile Word *cell = words();
    for (const char *symbol : {"store", "increment"}) {
        RT(register_image(read_file(KERNELS), &handle));
        REFUSED(rtGetFunctionByName("name", &found), KERNEL_LOOKUP, "\"name\"");
        REFUSED(rtFunctionRegister(handle, stub, "name", "absent", 0), KERNEL_LOOKUP, "\"absent\"");
        RT(rtFunctionRegister(handle, stub, "name", symbol, 0));
        REFUSED(rtFunctionRegister(handle, stub, "other", symbol, 0), KERNEL_DUPLICATE, "registered");
        RT(rtGetFunctionByName("name", &found));
        CHECK(found == stub);
        Latch latch(nullptr);
        RT(try_launch(nullptr, stub, {cell, 6}));
        RT(rtDevBinaryUnRegister(handle));
        REFUSED(rtDevBinaryUnRegister(handle), INVALID_HANDLE, "binary");
        REFUSED(try_launch(nullptr, stub), KERNEL_LOOKUP, "stub 0x1");
        latch.open();
        RT(sync(nullptr));
    }
    CHECK_EQ(*cell, 7);
}

CASE(unregistered_binaries_are_unloaded) {
    volatile Word *pid = words();
    const auto count_open = [&] { return count_entries(("/proc/" + std::to_string(*pid) + "/fd").c_str(), [](int) { return true; }); };
    launch(nullptr, "pid", {pid});
    RT(sync(nullptr));
    const int before = count_open();
    for (int i = 0; i < 50; i++) launch(nullptr, "nothing"), RT(rtDevBinaryUnRegister(last_binary));
    RT(sync(nullptr));
    EVENTUALLY(count_open() == before);
}

CASE(each_block_runs_once) {
    volatile Word *marks = words(65535);
    for (uint32_t count : {1, 2, 3, 48, 65535}) {
        RT(rtMemset(raw(marks), 8 * 65535, 0, 8 * 65535));
        launch(nullptr, "mark_block", {marks}, count);
        RT(sync(nullptr));
        for (uint32_t i = 0; i < 65535; i++) CHECK_EQ(marks[i], i < count ? count : 0);
    }
    for (uint32_t count : {0, 65536}) REFUSED(try_launch(nullptr, kernel("nothing"), {}, count), PARAM_INVALID, "1 to 65535");
}

CASE(blocks_run_in_parallel) {
    setenv("DISTWORKER_CPU_CORES", "3", 1);
    launch(nullptr, "barrier", {words()}, 3);
    RT(sync(nullptr));
    Slot cell = words();
    rtArgsEx_t args{};
    args.args = &cell, args.argsSize = 8;
    rtTaskCfgInfo_t config{};
    config.schemMode = 1;
    RT(rtKernelLaunchWithFlagV2(kernel("barrier"), 24, &args, nullptr, nullptr, 0, &config));
    RT(sync(nullptr));
    REFUSED(rtKernelLaunchWithFlagV2(kernel("barrier"), 1025, &args, nullptr, nullptr, 0, &config), PARAM_INVALID, "1 to 1024");
}

CASE(a_kernel_is_told_its_surroundings) {
    setenv("DISTWORKER_CPU_SOC", "Ascend950PR", 1);
    RT(rtSetDevice(5));
    RT(rtSetDeviceSatMode(RT_OVERFLOW_MODE_INFNAN));
    RT(rtDeviceSetLimit(5, RT_LIMIT_TYPE_SIMT_WARP_STACK_SIZE, 1024));
    RT(rtDeviceSetLimit(5, RT_LIMIT_TYPE_SIMT_DVG_WARP_STACK_SIZE, 2048));
    auto *block = static_cast<DistBlock *>(raw(words(16)));
    void *overflow;
    RT(rtCtxGetOverflowAddr(&overflow));
    rtArgsEx_t args{};
    args.args = &block, args.argsSize = 8;
    rtTaskCfgInfo_t config{};
    config.blockDimOffset = 9;
    RT(rtKernelLaunchWithFlagV2(kernel("show_block"), 1, &args, nullptr, nullptr, 0, &config));
    RT(sync(nullptr));
    CHECK(block->size == sizeof *block && block->args_bytes == 8 && block->index == 9 && block->count == 1);
    CHECK(block->device_id == 5 && block->saturation_mode == 1 && block->overflow == overflow);
    CHECK(block->warp_stack_bytes == 1024 && block->divergence_stack_bytes == 2048);
}

CASE(arguments_of_any_size_are_copied_at_the_launch_and_patched) {
    for (uint32_t count : {8, 250, 257, 20000}) {
        volatile Word *shown = words(count + 1);
        std::vector<Word> block(count);
        for (uint32_t i = 0; i < count; i++) block[i] = 1000 + i;
        block[0] = Slot(shown).value;
        rtHostInputInfo_t input{16, 8 * (count - 1)};
        rtArgsEx_t args{block.data(), &input, 8 * count, 8, 32, 1, 1, 0, {}};
        Latch latch(nullptr);
        RT(rtKernelLaunchWithFlagV2(kernel("show_args"), 1, &args, nullptr, nullptr, 0, nullptr));
        input.addrOffset = 8 * count - 7;
        REFUSED(rtKernelLaunchWithFlagV2(kernel("show_args"), 1, &args, nullptr, nullptr, 0, nullptr), PARAM_INVALID, "outside");
        block.assign(count, 0);
        latch.open();
        RT(sync(nullptr));
        CHECK_EQ(shown[0] % 64, 0);
        CHECK_EQ(shown[2], shown[0] + 32);
        CHECK_EQ(shown[3], shown[0] + 8 * (count - 1));
        for (uint32_t i = 3; i < count; i++) CHECK_EQ(shown[1 + i], 1000 + i);
    }
}

CASE(arguments_in_pinned_host_memory_are_copied_too) {
    volatile Word *cells = words(2);
    void *pinned;
    RT(rtMallocHost(&pinned, 16));
    Word *args = static_cast<Word *>(pinned);
    Latch latch(nullptr);
    for (int i : {0, 1}) {
        args[0] = Slot(cells + i).value, args[1] = 1 + i;
        RT(rtKernelLaunch(kernel("store"), 1, args, 16, nullptr, nullptr));
    }
    latch.open();
    RT(sync(nullptr));
    CHECK(cells[0] == 1 && cells[1] == 2);
}

CASE(both_generations_of_a_launch_with_flags_work) {
    using Later = rtError_t (*)(const void *, uint32_t, rtArgsEx_t *, void *, rtStream_t, uint32_t);
    using LaterCpu = rtError_t (*)(const char *, const char *, uint32_t, rtArgsEx_t *, void *, rtStream_t, uint32_t);
    const auto later = reinterpret_cast<Later>(reinterpret_cast<void *>(rtKernelLaunchWithFlag));
    const auto later_cpu = reinterpret_cast<LaterCpu>(reinterpret_cast<void *>(rtCpuKernelLaunchWithFlag));
    rtStream_t stream = new_stream();
    volatile Word *cell = words(), *on_device = words();
    *on_device = Slot(cell).value;
    rtArgsEx_t args{};
    args.args = &cell, args.argsSize = 8;
    Latch latch(stream);
    RT(rtKernelLaunchWithFlag(kernel("increment"), 1, &cell, 8, nullptr, stream, RT_KERNEL_DUMPFLAG));
    RT(rtKernelLaunchWithFlag(kernel("increment"), 1, raw(on_device), 8, nullptr, stream, 0));
    RT(later(kernel("increment"), 1, &args, nullptr, stream, RT_KERNEL_DUMPFLAG));
    char packed[32] = {};
    std::memcpy(packed + 20, &cell, 8);
    args.args = packed, args.argsSize = 32;
    RT(rtCpuKernelLaunchWithFlag(KERNELS, "twice", 1, packed, 32, nullptr, stream, 0));
    RT(later_cpu(KERNELS, "twice", 1, &args, nullptr, stream, 0));
    RT(sync(nullptr));
    CHECK_EQ(*cell, 0);
    latch.open();
    RT(sync(stream));
    CHECK_EQ(*cell, 12);
    RT(rtCpuKernelLaunchWithFlag("libabsent.so", "twice", 1, packed, 32, nullptr, stream, 0));
    REFUSED(sync(stream), AICPU_EXCEPTION, "libabsent.so");
}

CASE(a_profile_has_each_task_between_its_start_and_stop) {
    setenv("DISTWORKER_CPU_PROFILE", scratch("profile").c_str(), 1);
    uint32_t device = 0;
    volatile Word *cell = words();
    REFUSED(rtProfilerStop(0x1f, 1, &device), PROFILING_ERROR, "not been started");
    launch(nullptr, "nothing");
    RT(rtProfilerStart(0x1f, 1, &device));
    launch(nullptr, "increment", {cell});
    RT(rtMemsetAsync(raw(cell), 8, 0, 8, nullptr));
    RT(rtProfilerTrace(77, false, 0, nullptr));
    RT(sync(nullptr));
    RT(rtProfilerStop(0x1f, 1, &device));
    const std::string trace = read_file(scratch("profile"));
    for (const char *part : {"\"increment\"", "\"memset\"", "\"marker 77\""}) CHECK_CONTAINS(trace.c_str(), part);
    CHECK(trace.find("nothing") == std::string::npos);
}
