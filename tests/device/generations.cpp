// The device layer on fake runtimes of the older generations.
#include <dlfcn.h>

#include <vector>

#include "fake.h"
#include "layer.hpp"

namespace {

const char *const GENERATIONS[] = {"old", "mid", "0903", "simulator"};

std::string directory_of(const std::string &name) { return FAKES "/" + name; }

/// The notes of a fake runtime, wiped.
Fake &notes_of(const std::string &name, int flags = 0) {
    const std::string path = directory_of(name) + (name == "simulator" ? "/libruntime_camodel.so" : "/libruntime.so");
    void *library = dlopen(path.c_str(), RTLD_NOW | flags);
    CHECK(library);
    std::snprintf(context, sizeof context, "the runtime %s", name.c_str());
    return *static_cast<Fake *>(dlsym(library, "fake")) = {};
}

void check_calls(Fake &fake, const char *calls) {
    if (std::strcmp(fake.calls, calls)) FAIL("the calls were \"%s\", not \"%s\"", fake.calls, calls);
    fake.calls[0] = 0;
}

}  // namespace

CASE(each_is_probed_and_left_with_nothing) {
    for (const std::string name : GENERATIONS) {
        Fake &fake = notes_of(name);
        Device device(directory_of(name));
        const bool has_probe = name == "0903" || name == "simulator";
        check_calls(fake, has_probe ? "rtSetDevice rtCreateLaunchArgs rtDestroyLaunchArgs rtCtxCreate " : "rtSetDevice rtCtxCreate ");
        const DistDeviceInfo info = device.info();
        CHECK(info.generation == (name == "old" ? 1 : 2) && info.is_simulator == (name == "simulator") && !info.is_cpu && !*info.soc);
        device.alloc(40, "guarded");
        CHECK(fake.malloc_bytes == 864 && fake.malloc_type == 2 && fake.malloc_module == 58);
        device.alloc(2017);
        CHECK(fake.malloc_bytes == 2048 + 32 + 512 && fake.malloc_type == 0x802);
        CHECK_OK(device.launch(device.load("add", ", \"coreType\": \"CubeCore\"")));
        CHECK_EQ(fake.magic, name == "old" ? 0x41415247 : 0x41494343);
        fake.calls[0] = 0;
        device.close();
        CHECK_CONTAINS(fake.calls, " rtDevBinaryUnRegister rtFree rtFree rtCtxDestroy rtDeviceReset ");
        CHECK_EQ(fake.live, 0);
    }
}

CASE(each_gets_the_same_argument_block) {
    for (const std::string name : GENERATIONS) {
        Fake &fake = notes_of(name);
        const Device device(directory_of(name), "Ascend910B");
        const char tiling[33] = "tiling";
        const int64_t shape[] = {5, 6};
        const DistDeviceTensor tensors[] = {{&fake, shape, 2}, {nullptr, shape, 1}};
        const DistLaunchArg debug = value(0xdeb);
        DistLaunch launch = with_tiling(tiling, 2);
        launch.debug_args = &debug, launch.num_debug_args = 1;
        const bool is_old = name == "old";
        const DistKernelId kernel = device.load("binary", TWO_KEYS + std::string(is_old ? "" : ", \"coreType\": \"MIX\""));
        CHECK_OK(device.launch(kernel, {value(11), {0, tensors, 2}}, launch));
        CHECK(is_old ? !std::strncmp(fake.symbol, "binary_2", 8) : fake.key == 2 && fake.args[0] == 0xc2c && !fake.has_config);
        const uint64_t *slots = fake.args + !is_old, list[] = {48, 2 | 1ull << 32, 5, 6, 1 | 1ull << 32, 5, at(&fake).value, 0};
        CHECK(fake.blocks == 2 && fake.args_bytes == (is_old ? 32 : 40) + 64 + sizeof list);
        CHECK(slots[0] == 11 && slots[1] == slots[2] + 64 && slots[3] == 0xdeb);
        CHECK(!std::memcmp(reinterpret_cast<void *>(slots[1]), list, sizeof list));
        CHECK(!std::memcmp(reinterpret_cast<void *>(slots[2]), tiling, sizeof tiling));
        const int live = fake.live;
        CHECK_OK(device.sync());
        CHECK_EQ(fake.live, live - is_old);

        const std::vector<char> large(65536);
        launch.tiling = large.data(), launch.tiling_bytes = large.size();
        CHECK_STATUS(device.launch(kernel, {{0, tensors, 2}}, launch), is_old ? DIST_OK : DIST_INVALID_ARGUMENT);
    }
}

CASE(each_gets_its_own_form_of_the_config) {
    for (const std::string name : GENERATIONS) {
        Fake &fake = notes_of(name);
        const Device device(directory_of(name));
        const DistStatus status = device.launch(device.load("add", ", \"schedule_mode\": 1, \"localMemorySize\": 77"));
        CHECK_STATUS(status, name == "old" ? DIST_UNSUPPORTED : DIST_OK);
        const uint32_t early[] = {1 << 16, 0, 77, 0}, later[] = {1 << 16, 0, 0, 77};
        CHECK(name == "old" || !std::memcmp(fake.config, name == "simulator" ? later : early, 16));
    }
}

CASE(the_profiler_starts_in_the_way_that_works_and_remembers_it) {
    for (const std::string name : GENERATIONS) {
        Fake &fake = notes_of(name);
        const Device device(directory_of(name));
        for (bool is_first : {true, false}) {
            fake.calls[0] = 0, fake.refused = "rtSetMsprofReporterCallback", fake.code = 207000;
            CHECK_OK(dist_device_profiler_start(device));
            check_calls(fake, name == "old"               ? "rtProfilerStart "
                              : name == "mid" && is_first ? "rtSetMsprofReporterCallback rtProfSetProSwitch rtProfSetProSwitch "
                                                          : "rtSetMsprofReporterCallback rtProfSetProSwitch ");
            CHECK_EQ(fake.profile_type, 1);
            CHECK_OK(is_first ? dist_device_profiler_stop(device) : dist_device_reset(device));
            CHECK(fake.profile_type == 2 && fake.profile_bytes == (name == "old" ? 0 : name == "mid" ? 5416 : 5424));
        }
    }
}

CASE(a_missing_function_fails_only_the_call_that_needs_it) {
    Fake &fake = notes_of("old");
    const Device device(directory_of("old"));
    void *stream, *address;
    CHECK_OK(dist_device_stream_create(device, 0, &stream));
    CHECK_ERROR(dist_device_stream_synchronize(device, stream, 5), DIST_UNSUPPORTED, "has no rtStreamSynchronizeWithTimeout");
    CHECK_ERROR(dist_device_stream_destroy(device, stream, true), DIST_UNSUPPORTED, "rtStreamDestroyForce");
    CHECK_ERROR(dist_device_overflow_address(device, &address), DIST_UNSUPPORTED, "rtCtxGetOverflowAddr");
    CHECK_ERROR(dist_device_set_saturation(device, DIST_SATURATION_CLAMP), DIST_UNSUPPORTED, "rtSetDeviceSatMode");
    CHECK_ERROR(dist_device_set_stack_limit(device, DIST_STACK_WARP, 1), DIST_UNSUPPORTED, "rtDeviceSetLimit");
    CHECK_OK(device.sync(stream));

    static uint32_t heard[3];
    const DistDeviceFailureFn listen = [](void *, const DistDeviceFault *fault, uint32_t task, uint32_t id) {
        heard[0] = task, heard[1] = id, heard[2] = fault->fault_class;
    };
    CHECK_OK(dist_device_set_failure_hook(device, listen, nullptr));
    uint32_t info[] = {4, 5, 6, 0, 0x07150027};
    fake.on_failure(info);
    CHECK(heard[0] == 4 && heard[1] == 5 && heard[2] == DIST_FAULT_TRAP);
}

CASE(a_lost_heartbeat_is_an_error_and_the_last_call) {
    for (uint32_t code : {507010, 0x0711000b}) {
        Fake &fake = notes_of("mid");
        Device device(directory_of("mid"));
        device.alloc(8);
        fake.refused = "rtStreamSynchronize", fake.code = code;
        CHECK_ERROR(device.sync(), DIST_DEVICE_ERROR, "LOST_HEARTBEAT");
        fake.calls[0] = 0;
        CHECK_ERROR(device.sync(), DIST_DEVICE_ERROR, "the device is lost");
        CHECK_STATUS(dist_device_reset(device), DIST_DEVICE_ERROR);
        CHECK(last_fault().fault_class == DIST_FAULT_LOST_HEARTBEAT && last_fault().code == code);
        device.close();
        check_calls(fake, "");
    }
}

CASE(a_refusal_of_any_call_leaks_nothing) {
    kernel_files("warmup"), kernel_files("clear_ub");
    for (const std::string name : {"old", "0903"})
        for (int nth = 1;; nth++) {
            Fake &fake = notes_of(name);
            fake.countdown = nth, fake.code = 507000;
            DistDevice *device;
            DistStatus status = try_open(directory_of(name).c_str(), &device);
            if (status == DIST_OK) status = dist_device_clear_core(device, scratch().c_str(), DIST_CORE_UB, "x", 1);
            const DistDeviceFault fault = last_fault();
            const bool has_failed = fake.countdown <= 0;
            CHECK_STATUS(status, has_failed ? DIST_DEVICE_ERROR : DIST_OK);
            fake.countdown = 0;
            CHECK_OK(dist_device_destroy(device));
            // What the runtime has refused to release is not offered again.
            const auto is = [&](const char *call) { return has_failed && !std::strcmp(fault.call, call); };
            CHECK_EQ(fake.live, is("rtFree") || is("rtDevBinaryUnRegister") || is("rtDestroyLaunchArgs"));
            if (!has_failed) break;
        }
}

CASE(a_simulator_only_warms_up_and_may_skip_its_teardown) {
    Fake &fake = notes_of("simulator");
    Device device(directory_of("simulator"), nullptr, DIST_DEVICE_NO_TEARDOWN);
    kernel_files("warmup");
    fake.calls[0] = 0;
    CHECK_OK(dist_device_warm_up(device, scratch().c_str()));
    CHECK_ERROR(dist_device_clear_core(device, scratch().c_str(), DIST_CORE_L1, "x", 1), DIST_UNSUPPORTED, "simulator");
    device.close();
    check_calls(fake, "rtStreamCreate rtDevBinaryRegister rtFunctionRegister rtKernelLaunchWithFlagV2 rtStreamSynchronize "
                      "rtDevBinaryUnRegister rtStreamDestroy ");
    CHECK(fake.args_bytes == 8 && fake.args[0] == 0);
}

CASE(an_attached_device_is_neither_selected_nor_reset) {
    Fake &fake = notes_of("mid");
    Device device(directory_of("mid"), nullptr, DIST_DEVICE_ATTACH);
    CHECK_OK(device.sync(&fake));
    CHECK_OK(device.sync());
    device.alloc(8);
    device.close();
    check_calls(fake, "rtStreamSynchronize rtStreamSynchronize rtMalloc rtMemcpy rtFree ");
}

CASE(a_profiler_in_the_global_scope_is_called_in_the_runtimes_place) {
    Fake &profiler = notes_of("0903", RTLD_GLOBAL), &runtime = notes_of("mid");
    CHECK_OK(Device(directory_of("mid")).sync());
    CHECK(*runtime.calls && !*profiler.calls);
    runtime = {};
    setenv("MSOP_SOCKET_PATH", scratch("unused").c_str(), 1);
    CHECK_OK(Device(directory_of("mid")).sync());
    CHECK(!*runtime.calls && *profiler.calls);
}
