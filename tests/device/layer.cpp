// The device layer on the CPU device.
#include "layer.hpp"

#include <distworker/cpu_kernel.h>
#include <dlfcn.h>

#include <thread>

CASE(the_runtime_is_chosen_by_word_or_path) {
    DistDevice *device;
    CHECK_ERROR(try_open("gpu", &device), DIST_INVALID_ARGUMENT, "\"simulator\"");
    CHECK_ERROR(try_open("/absent/libruntime.so", &device), DIST_INVALID_ARGUMENT, "/absent/libruntime.so");
    CHECK_ERROR(try_open(KERNELS, &device), DIST_INVALID_ARGUMENT, "lacks rtSetDevice");
    CHECK_ERROR(try_open("cpu", &device, nullptr, 0, 8), DIST_DEVICE_ERROR, "ACL_ERROR_RT_INVALID_DEVICEID (107001): there is no device 8");
    CHECK(!device && !std::strcmp(last_fault().call, "rtSetDevice"));
    CHECK_ERROR(try_open("cpu", &device, nullptr, 4), DIST_INVALID_ARGUMENT, "unknown bit");
    CHECK_EQ(last_fault().fault_class, DIST_FAULT_NONE);
    const Device cpu;
    const DistDeviceInfo info = cpu.info();
    CHECK(info.is_cpu && !info.is_simulator && info.generation == 3 && !std::strcmp(info.soc, "Ascend910B1"));
    CHECK_CONTAINS(info.path, "/lib/distworker/cpu/libruntime.so");
    CHECK(Device(info.path).info().is_cpu);
}

CASE(without_ascend_the_default_is_the_cpu_device) {
    if (dlopen("libruntime.so", RTLD_LAZY)) skip("this machine has a libruntime.so");
    DistDevice *device;
    CHECK_ERROR(try_open("ascend", &device), DIST_INVALID_ARGUMENT, "libruntime.so");
    CHECK_ERROR(try_open("simulator", &device), DIST_INVALID_ARGUMENT, "libruntime_camodel.so");
    CHECK_OK(dist_device_create(nullptr, &device));
    CHECK_OK(dist_device_destroy(device));
    CHECK(Device("").info().is_cpu);
}

CASE(kernels_run_by_name_and_by_tiling_key) {
    const Device device;
    void *a = device.upload({1.f, 2.f, 3.f}), *b = device.upload({4.f, 5.f, 6.f}), *out = device.alloc(12, "out");
    const uint32_t count = 3;
    const DistKernelId add = device.load("add"), binary = device.load("binary", TWO_KEYS);
    CHECK_OK(device.run(add, {at(a), at(b), at(out)}, with_tiling(count)));
    CHECK(device.get<float>(out, 0) == 5 && device.get<float>(out, 2) == 9);
    CHECK_OK(device.run(binary, {at(a), at(b), at(out)}, with_tiling(count, 2)));
    CHECK(device.get<float>(out, 1) == 10 && device.get<float>(out, 2) == 18);
    CHECK_ERROR(device.launch(binary, {}, with_tiling(count, 3)), DIST_DEVICE_ERROR, "KERNEL_LOOKUP");
    CHECK_ERROR(device.launch(add, {}, with_tiling(count, 3)), DIST_INVALID_ARGUMENT, "no `kernelList`");
    CHECK_OK(dist_device_check_guards(device, nullptr, 0, nullptr));
    // One name can be loaded twice.
    CHECK(device.load("add") != add);
    CHECK_OK(dist_device_kernel_unload(device, add));
    CHECK_ERROR(device.launch(add), DIST_INVALID_ARGUMENT, "unloaded");

    const int64_t shapes[] = {3, 1, 2};
    const DistDeviceTensor tensors[] = {{a, shapes, 1}, {b, shapes + 1, 2}, {a, nullptr, 0}};
    CHECK_OK(device.run(device.load("sum_list", ", \"blockDim\": 1"), {{0, tensors, 3}, at(out)}));
    CHECK(device.get<float>(out, 0) == 6 && device.get<float>(out, 1) == 9 && device.get<float>(out, 2) == 1);
}

CASE(a_mix_kernel_gets_the_c2c_address_where_the_chip_has_one) {
    for (const char *mark : {", \"coreType\": \"MIX\"", ", \"intercoreSync\": 1", ", \"interCoreSync\": true"})
        for (const std::string soc : {"Ascend910B", "Ascend910B3", "Ascend910_93", "Ascend910_9391", "Ascend910A", "Ascend950"}) {
            const Device device("cpu", soc.c_str());
            void *out = device.alloc(8);
            const bool has_one = soc != "Ascend910A" && soc != "Ascend950";
            const DistKernelId kernel = device.load("show_c2c", mark);
            CHECK_OK(has_one ? device.run(kernel, {at(out)}) : device.run(kernel, {value(1), at(out)}));
            CHECK_EQ(device.get<uint64_t>(out) > 1, has_one);
        }
}

CASE(a_bad_description_names_its_file_and_key) {
    const Device device;
    DistKernelId kernel;
    const char *const mistakes[][2] = {
        {"{\"blockDim\": 1}", "`kernelName`"},
        {"[]", "`kernelName`"},
        {"{\"kernelName\": \"add\"}", "`blockDim` is missing"},
        {"{\"kernelName\": \"add\", \"blockDim\": 1.5}", "`blockDim` is 1.5"},
        {"{\"kernelName\": \"add\", \"blockDim\": 4294967296}", "too large"},
        {"{\"kernelName\": \"add\", \"blockDim\": 1, \"magic\": \"ELF\"}", "`magic` \"ELF\""},
        {"{\"kernelName\": \"add\", \"blockDim\": 1, \"coreType\": \"Gpu\"}", "`coreType`"},
        {"{\"kernelName\": \"add\", \"blockDim\": 1, \"kernelList\": 3}", "`kernelList`"},
        {"{\"kernelName\": \"add\",\n", "line 2"},
    };
    kernel_files("add");
    for (const auto &[json, part] : mistakes) {
        CHECK_ERROR(dist_device_kernel_load(device, write_file("add.json", json).c_str(), &kernel), DIST_INVALID_ARGUMENT, part);
        CHECK_CONTAINS(dist_last_error(), "add.json");
    }
    CHECK_STATUS(dist_device_kernel_load(device, write_file("add.json", std::string(100000, '[')).c_str(), &kernel), DIST_INVALID_ARGUMENT);
    CHECK_ERROR(dist_device_kernel_load(device, scratch("v1.2").c_str(), &kernel), DIST_SYSTEM_ERROR, "v1.2.json");
    CHECK_ERROR(dist_device_kernel_load(device, kernel_files("absent").c_str(), &kernel), DIST_DEVICE_ERROR, "no function \"absent\"");

    const std::string image = read_file(KERNELS);
    const char *json = "\xef\xbb\xbf{\"kernelName\": \"nothing\", \"blockDim\": -1,\r\n\"workspace\": {\"size\": [64, \"-1\"]}}";
    CHECK_OK(dist_device_kernel_register(device, image.data(), image.size(), json, &kernel));
    auto info = blank<DistKernelInfo>();
    CHECK_OK(dist_device_kernel_info(device, kernel, &info));
    CHECK(!std::strcmp(info.name, "nothing") && info.block_dim == 0 && !info.is_mix && !info.has_tiling_keys);
    CHECK(info.num_workspaces == 2 && info.workspaces[0] == 64 && info.workspaces[1] == -1);
    CHECK_ERROR(device.launch(kernel), DIST_INVALID_ARGUMENT, "`block_dim`");
    auto launch = blank<DistLaunch>();
    launch.block_dim = 3;
    CHECK_OK(device.run(kernel, {}, launch));
}

CASE(memory_is_aligned_padded_and_guarded) {
    const Device device, early("cpu", "Ascend310P3");
    for (size_t bytes : {0, 1, 32, 40, 5000}) {
        const size_t blocks = (bytes + 31) / 32 * 32;
        const char *guarded = device.alloc(bytes, "g"), *plain = device.alloc(bytes), *zeroed = early.alloc(bytes, "z");
        for (const char *buffer : {guarded, plain, zeroed}) CHECK_EQ(reinterpret_cast<uintptr_t>(buffer) % 512, 0);
        CHECK(device.read(guarded + blocks, 288) == std::string(288, 2));
        CHECK(device.read(plain + blocks, 32) != std::string(32, device.get<char>(plain + blocks)));
        CHECK(early.read(zeroed + bytes, blocks + 288 - bytes) == std::string(blocks + 32 - bytes, 0) + std::string(256, 2));
    }
    char *buffer = device.alloc(40, "named"), host[512] = {};
    CHECK_ERROR(dist_device_write(device, buffer + 8, host, 33), DIST_INVALID_ARGUMENT, "run 1 past the end of the buffer \"named\"");
    CHECK_ERROR(dist_device_read(device, host, buffer, 353), DIST_INVALID_ARGUMENT, "past the end");
    CHECK_ERROR(dist_device_copy(device, buffer, device.alloc(64), 41), DIST_INVALID_ARGUMENT, "past the end");
    CHECK_ERROR(dist_device_write(device, nullptr, host, 1), DIST_INVALID_ARGUMENT, "NULL");
    CHECK_OK(dist_device_free(device, buffer));
    CHECK_ERROR(dist_device_free(device, buffer), DIST_INVALID_ARGUMENT, "freed already");
    void *huge;
    CHECK_ERROR(dist_device_alloc(device, size_t(1) << 50, nullptr, &huge), DIST_DEVICE_ERROR, "MEMORY_ALLOCATION");
    CHECK_ERROR(dist_device_alloc(device, SIZE_MAX, nullptr, &huge), DIST_INVALID_ARGUMENT, "limit");
}

CASE(an_overrun_names_its_buffer_and_its_length) {
    const Device device;
    const DistKernelId fill = device.load("fill");
    char *within = device.alloc(40, "within"), *little = device.alloc(40, "little"), *far = device.alloc(32, "far");
    CHECK_OK(device.run(fill, {at(within), value(64)}));
    size_t count = 9;
    DistOverrun found[2];
    CHECK_OK(dist_device_check_guards(device, found, 2, &count));
    CHECK_EQ(count, 0);
    CHECK_OK(device.run(fill, {at(little), value(65)}));
    CHECK_OK(device.run(fill, {at(far), value(320)}));
    CHECK_ERROR(dist_device_check_guards(device, found, 2, &count), DIST_DEVICE_ERROR, "\"little\" of 40 bytes");
    CHECK_CONTAINS(dist_last_error(), "by 288 bytes or more");
    CHECK(count == 2 && last_fault().fault_class == DIST_FAULT_OVERRUN);
    for (const DistOverrun &overrun : found) CHECK_EQ(overrun.excess, overrun.address == little ? 25 : 288);
}

CASE(files_go_up_and_down) {
    const Device device;
    for (size_t size : {0, 5, (8 << 20) + 3}) {
        std::string data(size, 'x');
        for (size_t i = 0; i < size; i += 4097) data[i] = char(i);
        void *address;
        size_t bytes;
        CHECK_OK(dist_device_upload_file(device, write_file("in", data).c_str(), nullptr, &address, &bytes));
        char *copy = device.alloc(size);
        CHECK_OK(dist_device_copy(device, copy, address, bytes));
        CHECK_OK(dist_device_download_file(device, scratch("out").c_str(), copy, bytes));
        CHECK_STATUS(dist_device_download_file(device, scratch("out").c_str(), &bytes, 8), DIST_DEVICE_ERROR);
        CHECK(bytes == size && read_file(scratch("out")) == data);
        CHECK_ERROR(dist_device_upload_file(device, scratch().c_str(), nullptr, &address, &bytes), DIST_INVALID_ARGUMENT, "regular");
        CHECK_ERROR(dist_device_upload_file(device, "/absent", nullptr, &address, &bytes), DIST_SYSTEM_ERROR, "/absent");
    }
}

CASE(a_failure_has_its_class_its_call_and_a_callback) {
    static const Device device("cpu", nullptr, 0, 3), bystander;
    static uint32_t heard;
    const DistDeviceFailureFn listen = [](void *user, const DistDeviceFault *fault, uint32_t, uint32_t) {
        CHECK(user == &heard);
        CHECK_ERROR(device.sync(), DIST_INVALID_ARGUMENT, "failure callback");
        heard = fault->fault_class;
    };
    CHECK_OK(dist_device_set_failure_hook(device, listen, &heard));
    CHECK_OK(dist_device_set_failure_hook(bystander, listen, nullptr));
    const struct {
        const char *name, *more;
        DistFaultClass fault_class;
    } failures[] = {{"crash", "", DIST_FAULT_AIC_ERROR}, {"trap", "", DIST_FAULT_TRAP}, {"crash", ", \"coreType\": \"VectorCore\"", DIST_FAULT_VEC_ERROR}};
    for (const auto &[name, more, fault_class] : failures) {
        CHECK_ERROR(device.run(device.load(name, more)), DIST_DEVICE_ERROR, "rtStreamSynchronize failed with ACL_ERROR_RT_");
        CHECK(last_fault().fault_class == fault_class && heard == fault_class);
    }
    CHECK_OK(dist_device_set_failure_hook(device, nullptr, nullptr));
    CHECK_STATUS(device.run(device.load("trap")), DIST_DEVICE_ERROR);
    CHECK_EQ(heard, DIST_FAULT_VEC_ERROR);
}

CASE(streams_time_out_and_are_destroyed_by_force) {
    const Device device;
    auto launch = blank<DistLaunch>();
    CHECK_OK(dist_device_stream_create(device, 0, &launch.stream));
    CHECK_OK(device.launch(device.load("forever"), {}, launch));
    CHECK_ERROR(dist_device_stream_synchronize(device, launch.stream, 20), DIST_DEVICE_ERROR, "STREAM_SYNC_TIMEOUT");
    CHECK_EQ(last_fault().fault_class, DIST_FAULT_TIMEOUT);
    CHECK_OK(dist_device_stream_destroy(device, launch.stream, true));
    CHECK_ERROR(device.sync(launch.stream), DIST_INVALID_ARGUMENT, "no live stream");
    CHECK_ERROR(dist_device_stream_destroy(device, nullptr, false), DIST_INVALID_ARGUMENT, "no live stream");
    CHECK_OK(device.run(device.load("nothing")));
}

CASE(any_thread_reaches_any_context) {
    const Device device("cpu", nullptr, 0, 1);
    void *flags[2], *context, *cell = device.upload({uint64_t(0)});
    auto launch = blank<DistLaunch>();
    const DistKernelId kernel = device.load("increment");
    CHECK_OK(dist_device_overflow_address(device, flags));
    CHECK_OK(dist_device_context_create(device, 0, &context));
    CHECK_OK(dist_device_overflow_address(device, flags + 1));
    CHECK(flags[0] != flags[1]);
    CHECK_OK(dist_device_stream_create(device, 0, &launch.stream));
    CHECK_OK(dist_device_context_set(device, nullptr));
    const auto work = [&] {
        for (int i = 0; i < 100; i++) CHECK_OK(device.run(kernel, {at(cell)}, i % 2 ? launch : blank<DistLaunch>()));
    };
    std::thread a(work), b(work);
    a.join(), b.join();
    CHECK_EQ(device.get<uint64_t>(cell), 400);
    CHECK_OK(dist_device_context_destroy(device, context));
    CHECK_ERROR(device.sync(launch.stream), DIST_INVALID_ARGUMENT, "no live stream");
    CHECK_ERROR(dist_device_context_set(device, context), DIST_INVALID_ARGUMENT, "no live context");
    CHECK_ERROR(dist_device_context_destroy(device, nullptr), DIST_INVALID_ARGUMENT, "first context");
}

CASE(a_reset_releases_only_what_its_handle_has_made) {
    const Device device, other;
    void *kept = other.upload({7}), *gone = device.alloc(8);
    const DistKernelId kernel = device.load("forever");
    CHECK_OK(device.launch(kernel));
    CHECK_OK(dist_device_reset(device));
    CHECK_ERROR(device.launch(kernel), DIST_INVALID_ARGUMENT, "reset");
    CHECK_ERROR(dist_device_free(device, gone), DIST_INVALID_ARGUMENT, "freed already");
    CHECK_OK(device.run(device.load("nothing")));
    CHECK_EQ(other.get<int>(kept), 7);

    const pid_t child = fork();
    if (child == 0) {
        CHECK_ERROR(other.sync(), DIST_INVALID_ARGUMENT, "another process");
        CHECK_STATUS(dist_device_destroy(other), DIST_INVALID_ARGUMENT);
        const Device own;
        _exit(own.run(own.load("nothing")));
    }
    int status = -1;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

CASE(utility_kernels_warm_up_and_clear) {
    const Device device;
    void *flags;
    CHECK_OK(dist_device_overflow_address(device, &flags));
    CHECK_ERROR(dist_device_warm_up(device, scratch().c_str()), DIST_SYSTEM_ERROR, "warmup.json");
    for (const char *name : {"warmup", "clear_l1", "clear_ub", "test_clear_ub"}) kernel_files(name);
    CHECK_OK(dist_device_warm_up(device, scratch().c_str()));
    CHECK_OK(dist_device_clear_core(device, scratch().c_str(), DIST_CORE_L1, "ab", 2));
    CHECK_OK(dist_device_clear_core(device, scratch().c_str(), DIST_CORE_UB, "u", 1));
    CHECK_ERROR(dist_device_clear_core(device, scratch().c_str(), DIST_CORE_UB, "abc", 3), DIST_INVALID_ARGUMENT, "3 bytes");
    char found[65] = {};
    CHECK_OK(dist_device_peek_ub(device, scratch().c_str(), found));
    CHECK(found == std::string(64, 'u'));
    CHECK(device.read(flags, 101).substr(92) == std::string("abab\0\0\0\0w", 9));
}

CASE(settings_and_the_profiler_reach_the_device) {
    setenv("DISTWORKER_CPU_SOC", "Ascend950DT", 1);
    setenv("DISTWORKER_CPU_PROFILE", scratch("profile").c_str(), 1);
    const Device device;
    CHECK_ERROR(dist_device_set_stack_limit(Device("cpu", "Ascend910B"), DIST_STACK_WARP, 1), DIST_UNSUPPORTED, "Ascend950");
    CHECK_OK(dist_device_set_saturation(device, DIST_SATURATION_INF_NAN));
    CHECK_OK(dist_device_set_stack_limit(device, DIST_STACK_DIVERGENCE, 4096));
    CHECK_ERROR(dist_device_profiler_stop(device), DIST_INVALID_ARGUMENT, "not been started");
    CHECK_OK(dist_device_profiler_start(device));
    CHECK_ERROR(dist_device_profiler_start(device), DIST_INVALID_ARGUMENT, "already");
    void *shown = device.alloc(sizeof(DistBlock));
    CHECK_OK(device.run(device.load("show_block"), {at(shown)}));
    CHECK_OK(dist_device_profiler_stop(device));
    const auto block = device.get<DistBlock>(shown);
    CHECK(block.saturation_mode == 1 && block.warp_stack_bytes == 0 && block.divergence_stack_bytes == 4096);
    CHECK_CONTAINS(read_file(scratch("profile")).c_str(), "show_block");
}

CASE(codes_are_decoded) {
    const struct {
        uint32_t code;
        const char *name;
        DistFaultClass fault_class;
    } codes[] = {
        {0, "", DIST_FAULT_NONE},
        {507016, "ACL_ERROR_RT_AICORE_TRAP_EXCEPTION", DIST_FAULT_TRAP},
        {507015, "ACL_ERROR_RT_AICORE_EXCEPTION", DIST_FAULT_AIC_ERROR},
        {507035, "ACL_ERROR_RT_VECTOR_CORE_EXCEPTION", DIST_FAULT_VEC_ERROR},
        {507014, "ACL_ERROR_RT_AICORE_TIMEOUT", DIST_FAULT_TIMEOUT},
        {507046, "ACL_ERROR_RT_STREAM_SYNC_TIMEOUT", DIST_FAULT_TIMEOUT},
        {507010, "ACL_ERROR_RT_LOST_HEARTBEAT", DIST_FAULT_LOST_HEARTBEAT},
        {507034, "ACL_ERROR_RT_VECTOR_CORE_TIMEOUT", DIST_FAULT_OTHER},
        {507027, "ACL_ERROR_RT_KERNEL_LOOKUP", DIST_FAULT_OTHER},
        {0x07150025, "RT_ERROR_TSFW_AICORE_TIMEOUT", DIST_FAULT_TIMEOUT},
        {0x07150026, "RT_ERROR_TSFW_AICORE_EXCEPTION", DIST_FAULT_AIC_ERROR},
        {0x07150027, "RT_ERROR_TSFW_AICORE_TRAP_EXCEPTION", DIST_FAULT_TRAP},
        {0x0711000b, "RT_ERROR_LOST_HEARTBEAT", DIST_FAULT_LOST_HEARTBEAT},
        {0x07030001, "RT_ERROR_STREAM", DIST_FAULT_OTHER},
        {0x07080003, "RT_ERROR_KERNEL", DIST_FAULT_OTHER},
        {0x07000001, "UNKNOWN", DIST_FAULT_OTHER},
        {0xffffffff, "UNKNOWN", DIST_FAULT_OTHER},
    };
    for (const auto &[code, name, fault_class] : codes) {
        auto fault = blank<DistDeviceFault>();
        CHECK_OK(dist_device_decode_fault(code, &fault));
        CHECK(fault.code == code && !std::strcmp(fault.name, name) && fault.fault_class == fault_class);
    }
}
