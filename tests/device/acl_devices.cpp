// ACL: initialisation, errors, devices and contexts, by CANN's manual.
#include <cmath>
#include <fstream>

#include "acl.hpp"

CASE(visible_devices_are_counted_from_zero) {
    const auto sees = [](const char *list, uint32_t want, int32_t last) {
        in_fork([&] {
            setenv("ASCEND_RT_VISIBLE_DEVICES", list, 1);
            uint32_t count;
            int32_t id;
            if (want == 0) return REFUSED(aclrtGetDeviceCount(&count), NO_DEVICE, "ASCEND_RT_VISIBLE_DEVICES");
            RT(aclrtGetDeviceCount(&count));
            RT(aclrtGetLogicDevIdByUserDevId(int32_t(want) - 1, &id));
            CHECK(count == want && id == last);
            REFUSED(aclrtSetDevice(int32_t(want)), INVALID_DEVICEID, "ASCEND_RT_VISIBLE_DEVICES");
        });
    };
    sees("2,3", 2, 3), sees("1, 2,3", 1, 1), sees("1,3,8,4", 2, 3), sees("3,2", 0, 0), sees("1,1", 0, 0), sees("", 0, 0);
    setenv("ASCEND_RT_VISIBLE_DEVICES", "6,7", 1);
    RT(aclrtSetDevice(1));
    volatile Word *cell = words();
    launch(nullptr, "increment", {cell});
    RT(sync(nullptr));
    CHECK_EQ(*cell, 1);
}

CASE(each_set_of_a_device_is_counted) {
    int32_t is_active;
    REFUSED(aclrtResetDevice(0), CONTEXT_RELEASE_ERROR, "has not been set");
    for (int i = 0; i < 2; i++) RT(aclrtSetDevice(0));
    aclrtStream stream = new_stream();
    RT(aclrtResetDevice(0));
    RT(aclrtSynchronizeStream(stream));
    RT(aclrtGetPrimaryCtxState(0, nullptr, &is_active)), CHECK_EQ(is_active, 1);
    RT(aclrtResetDevice(0));
    RT(aclrtGetPrimaryCtxState(0, nullptr, &is_active)), CHECK_EQ(is_active, 0);
    REFUSED(aclrtSynchronizeStream(stream), INVALID_HANDLE, "reset");

    for (int i = 0; i < 3; i++) RT(aclrtSetDevice(0));
    Word *seen = pinned();
    volatile Word *cell = words();
    for (int i = 0; i < 100; i++) launch(nullptr, "increment", {cell});
    RT(copy_word(seen, cell, nullptr));
    RT(aclrtResetDeviceForce(0));
    CHECK_EQ(*seen, 100);
    REFUSED(aclrtResetDeviceForce(0), CONTEXT_RELEASE_ERROR, "reset already");
}

CASE(an_error_is_kept_until_it_is_taken) {
    CHECK(!aclGetRecentErrMsg());
    ACL_REFUSED(aclrtGetRunMode(nullptr), INVALID_PARAM, "null");
    std::thread([] { CHECK(!aclGetRecentErrMsg() && aclrtPeekAtLastError(ACL_RT_THREAD_LEVEL) == 0); }).join();
    const char *text = aclGetRecentErrMsg();
    CHECK(aclrtSetDevice(99) != 0);
    CHECK_CONTAINS(text, "null");
    CHECK_CONTAINS(aclGetRecentErrMsg(), "no device 99");
    CHECK(!aclGetRecentErrMsg());
    CHECK_EQ(aclrtPeekAtLastError(ACL_RT_THREAD_LEVEL), ACL_ERROR_RT_INVALID_DEVICEID);
    CHECK_EQ(aclrtGetLastError(ACL_RT_THREAD_LEVEL), ACL_ERROR_RT_INVALID_DEVICEID);
    CHECK_EQ(aclrtGetLastError(ACL_RT_THREAD_LEVEL), ACL_SUCCESS);

    setenv("DISTWORKER_CPU_LOG", scratch("log").c_str(), 1);
    CHECK(aclrtGetRunMode(nullptr) != 0 && !acltdtGetDataItem(nullptr, 0));
    for (const char *part : {"] aclrtGetRunMode: ", "] acltdtGetDataItem: "}) CHECK_CONTAINS(read_file(scratch("log")).c_str(), part);
}

CASE(init_reads_its_configuration_and_counts) {
    const std::string path = scratch("acl.json");
    const auto init = [&](const char *text) { return std::ofstream(path) << text << std::flush, aclInit(path.c_str()); };
    int32_t device;
    uint64_t left;
    ACL_REFUSED(init("{"), PARSE_FILE, "no JSON");
    REFUSED(init(R"({"defaultDevice": {"default_device": "8"}})"), INVALID_DEVICEID, "no device 8");
    RT(init("\xef\xbb\xbf{\"defaultDevice\": {\"default_device\": \"3\"},\r\n\"err_msg_mode\": \"1\"}\r\n"));
    RT(aclrtGetDevice(&device)), CHECK_EQ(device, 3);
    std::thread([] { CHECK(aclrtSetDevice(99) != 0); }).join();
    CHECK_CONTAINS(aclGetRecentErrMsg(), "no device 99");
    ACL_REFUSED(aclInit(nullptr), REPEAT_INITIALIZE, "already");
    RT(aclFinalizeReference(&left)), CHECK_EQ(left, 1);
    RT(aclFinalizeReference(&left)), CHECK_EQ(left, 0);
    ACL_REFUSED(aclFinalize(), REPEAT_FINALIZE, "already");
    RT(init("")), RT(aclFinalize());
}

CASE(the_device_describes_itself) {
    setenv("DISTWORKER_CPU_CORES", "6", 1), setenv("DISTWORKER_CPU_MEMORY_BYTES", "67108864", 1);
    char package[] = "runtime", absent[] = "opp", text[ACL_PKG_VERSION_MAX_SIZE];
    aclCANNPackageVersion version;
    aclrtRunMode mode;
    int32_t number;
    int64_t value;
    RT(aclrtGetRunMode(&mode)), CHECK_EQ(mode, ACL_HOST);
    RT(aclsysGetVersionStr(package, text)), CHECK(!strcmp(text, "9.1.0"));
    RT(aclsysGetVersionNum(package, &number)), CHECK_EQ(number, 90100000);
    RT(aclsysGetCANNVersion(ACL_PKG_NAME_CANN, &version)), CHECK(!strcmp(version.minorVersion, "1"));
    ACL_REFUSED(aclsysGetVersionStr(absent, text), INVALID_FILE, "opp");
    RT(aclGetCannAttribute(ACL_CANN_ATTR_BF16, &number)), CHECK_EQ(number, 1);
    RT(aclrtCheckArchCompatibility("Ascend910B4", &number)), CHECK_EQ(number, 1);
    RT(aclrtCheckArchCompatibility("Ascend310P3", &number)), CHECK_EQ(number, 0);
    RT(aclrtGetDeviceInfo(1, ACL_DEV_ATTR_VECTOR_CORE_NUM, &value)), CHECK_EQ(value, 6);
    RT(aclGetDeviceCapability(1, ACL_DEVICE_INFO_AI_CORE_NUM, &value)), CHECK_EQ(value, 6);
    RT(aclrtGetDeviceInfo(1, ACL_DEV_ATTR_TOTAL_GLOBAL_MEM_SIZE, &value)), CHECK_EQ(value, 64 << 20);
    REFUSED(aclrtGetDeviceInfo(1, aclrtDevAttr(202), &value), FEATURE_NOT_SUPPORT, "202");
    aclrtUuid first, second;
    RT(aclrtDeviceGetUuid(0, &first)), RT(aclrtDeviceGetUuid(1, &second)), CHECK(memcmp(&first, &second, 16));
    aclrtUtilizationInfo use{};
    words(4 << 20);
    RT(aclrtGetDeviceUtilizationRate(0, &use)), CHECK(use.memoryUtilization == 50 && use.cubeUtilization == -1);
    CHECK(aclDataTypeSize(ACL_BF16) == 2 && aclDataTypeSize(ACL_COMPLEX128) == 16 && aclDataTypeSize(ACL_STRING) == 0);
    CHECK(aclFloatToFloat16(1.625f) == 0x3e80 && aclFloat16ToFloat(0xc000) == -2.0f);
    CHECK(aclFloatToFloat16(NAN) == 0x7bff && aclFloatToFloat16(-INFINITY) == 0xfbff && aclFloatToFloat16(1e6f) == 0x7bff);
    CHECK(aclFloat16ToFloat(0xfc00) == -65536.0f && aclFloat16ToFloat(0x7e00) == 98304.0f);
    static_assert(sizeof(aclrtErrorInfo) == 2576 && sizeof(aclrtRandomNumTaskInfo) == 104 && sizeof version == 512 &&
                  sizeof(aclrtMemAccessDesc) == 24 && sizeof(aclrtPtrAttributes) == 28 && sizeof(aclrtMallocAttribute) == 12);
}

CASE(a_streams_core_limit_comes_before_its_devices) {
    setenv("DISTWORKER_CPU_CORES", "6", 1);
    RT(aclrtSetDevice(1));
    aclrtStream stream = new_stream();
    const auto mine = [](aclrtDevResLimitType kind = ACL_RT_DEV_RES_CUBE_CORE) {
        uint32_t cores;
        return RT(aclrtGetResInCurrentThread(kind, &cores)), cores;
    };
    CHECK_EQ(mine(), 6);
    REFUSED(aclrtSetDeviceResLimit(1, ACL_RT_DEV_RES_CUBE_CORE, 7), PARAM_INVALID, "6 cores");
    RT(aclrtSetDeviceResLimit(1, ACL_RT_DEV_RES_CUBE_CORE, 4));
    RT(aclrtSetStreamResLimit(stream, ACL_RT_DEV_RES_CUBE_CORE, 2));
    CHECK(mine() == 4 && mine(ACL_RT_DEV_RES_VECTOR_CORE) == 6);
    RT(aclrtUseStreamResInCurrentThread(stream)), CHECK_EQ(mine(), 2);
    RT(aclrtUnuseStreamResInCurrentThread(stream)), CHECK_EQ(mine(), 4);
    RT(aclrtResetDeviceResLimit(1)), CHECK_EQ(mine(), 6);
}

CASE(peers_and_options_are_kept) {
    int32_t answer;
    int64_t value;
    RT(aclrtSetDevice(2));
    RT(aclrtDeviceCanAccessPeer(&answer, 2, 3)), CHECK_EQ(answer, 1);
    REFUSED(aclrtDeviceEnablePeerAccess(2, 0), PARAM_INVALID, "own");
    RT(aclrtDeviceEnablePeerAccess(3, 0));
    RT(aclrtDevicePeerAccessStatus(2, 3, &answer)), CHECK_EQ(answer, 1);
    RT(aclrtDevicePeerAccessStatus(3, 2, &answer)), CHECK_EQ(answer, 0);
    RT(aclrtDeviceDisablePeerAccess(3));
    RT(aclrtDevicePeerAccessStatus(2, 3, &answer)), CHECK_EQ(answer, 0);
    REFUSED(aclrtCtxGetSysParamOpt(ACL_OPT_DETERMINISTIC, &value), SYSPARAMOPT_NOT_SET, "not been set");
    RT(aclrtCtxSetSysParamOpt(ACL_OPT_DETERMINISTIC, 1));
    RT(aclrtCtxGetSysParamOpt(ACL_OPT_DETERMINISTIC, &value)), CHECK_EQ(value, 1);
}

CASE(a_saturation_mode_is_for_streams_that_are_made_later) {
    RT(aclrtSetDevice(0));
    auto *block = static_cast<DistBlock *>(raw(words(16)));
    const auto mode_of = [&](aclrtStream stream) { return launch(stream, "show_block", {block}), RT(sync(stream)), block->saturation_mode; };
    aclrtStream before = new_stream();
    RT(aclrtSetDeviceSatMode(ACL_RT_OVERFLOW_MODE_INFNAN));
    CHECK(mode_of(before) == 0 && mode_of(new_stream()) == 1 && mode_of(nullptr) == 1);
}

CASE(a_program_sets_its_own_timeouts) {
    uint64_t actual;
    aclrtStream stream = new_stream(), waiting = new_stream();
    RT(aclrtSetOpWaitTimeout(1));
    Latch never(waiting);
    REFUSED(aclrtSynchronizeDeviceWithTimeout(1), STREAM_SYNC_TIMEOUT, "still busy");
    RT(aclrtSetOpExecuteTimeOutV2(20001, &actual)), CHECK_EQ(actual, 21000);
    launch(stream, "forever");
    REFUSED(sync(stream), AICORE_TIMEOUT, "forever");
    REFUSED(sync(waiting), WAIT_TIMEOUT, "1000 ms");
}
