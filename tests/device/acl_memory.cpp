// ACL: copies, pinned and virtual memory, and memory that processes share.
#include <vector>

#include "acl.hpp"

CASE(a_copy_with_pageable_memory_has_ended_when_it_returns) {
    aclrtStream stream = new_stream();
    volatile Word *cells = words(1000);
    for (Word i = 0; i < 1000; i++) RT(copy_word(cells + i, &i, stream, ACL_MEMCPY_HOST_TO_DEVICE));
    for (Word i = 0; i < 1000; i++) CHECK_EQ(cells[i], i);
    Word seen = 0;
    for (int i = 0; i < 100; i++) launch(stream, "increment", {cells});
    RT(copy_word(&seen, cells, stream, ACL_MEMCPY_DEVICE_TO_HOST));
    CHECK_EQ(seen, 100);
    RT(aclrtMemsetAsync(&seen, 8, 0, 8, stream)), CHECK_EQ(seen, 0);
    launch(stream, "refuse");
    REFUSED(copy_word(&seen, cells, stream), AICORE_TRAP_EXCEPTION, "refuse");
}

CASE(pinned_registered_and_buffered_copies_do_not_wait) {
    aclrtStream stream = new_stream();
    volatile Word *cells = words(3);
    Word *locked = pinned(), registered = 2, reused = 3;
    *locked = 1;
    RT(aclrtHostRegisterV2(&registered, 8, ACL_HOST_REG_PINNED));
    ACL_REFUSED(aclrtHostRegisterV2(&registered, 4, ACL_HOST_REG_PINNED), HOST_MEMORY_ALREADY_REGISTERED, "already");
    Latch latch(stream);
    RT(copy_word(cells, locked, stream)), RT(copy_word(cells + 1, &registered, stream));
    RT(copy_word(cells + 2, &reused, stream, ACL_MEMCPY_HOST_TO_BUF_TO_DEVICE));
    reused = 0;
    CHECK(!is_idle(stream) && cells[0] + cells[1] + cells[2] == 0);
    latch.open();
    RT(sync(stream));
    CHECK(cells[0] == 1 && cells[1] == 2 && cells[2] == 3);
    RT(aclrtHostUnregister(&registered));
    ACL_REFUSED(aclrtHostUnregister(&registered), HOST_MEMORY_NOT_REGISTERED, "no registered");

    void *mapped;
    REFUSED(aclrtHostRegister(&reused, 8, ACL_HOST_REGISTER_MAPPED, &mapped), FEATURE_NOT_SUPPORT, "aclrtMallocHost");
    RT(aclrtHostRegister(locked, 8, ACL_HOST_REGISTER_MAPPED, &mapped));
    launch(stream, "increment", {mapped}), RT(sync(stream)), CHECK_EQ(*locked, 2);
}

CASE(the_direction_of_a_copy_is_found_from_its_addresses) {
    volatile Word *cell = words();
    for (uint32_t kind = 0; kind <= ACL_MEMCPY_INTER_DEVICE_TO_DEVICE; kind++) {
        Word value = kind + 1, back = 0;
        RT(aclrtMemcpy(raw(cell), 8, &value, 8, kind)), RT(aclrtMemcpy(&back, 8, raw(cell), 8, kind));
        CHECK_EQ(back, value);
        if (kind <= 3) RT(rtMemcpy(&back, 8, raw(cell), 8, kind));
    }
    ACL_REFUSED(aclrtMemcpy(raw(cell), 8, raw(cell), 8, 8), INVALID_PARAM, "no aclrtMemcpyKind");
}

CASE(an_allocation_is_padded_and_says_where_it_is) {
    RT(aclrtSetDevice(3));
    void *padded, *aligned, *managed, *elsewhere;
    RT(aclrtMalloc(&padded, 1, 99)), RT(aclrtMallocAlign32(&aligned, 1, 0)), RT(aclrtMemAllocManaged(&managed, 1, 1));
    RT(aclrtMemset(padded, 64, 1, 64)), RT(aclrtMemset(aligned, 32, 1, 32));
    REFUSED(aclrtMemset(padded, 65, 1, 65), PARAM_INVALID, "past the end");
    REFUSED(aclrtMemset(aligned, 33, 1, 33), PARAM_INVALID, "past the end");
    REFUSED(aclrtMalloc(&padded, SIZE_MAX, 0), MEMORY_ALLOCATION, "no room");
    aclrtMallocAttribute device{ACL_RT_MEM_ATTR_DEVICE_ID, {}};
    device.value.deviceId = 5;
    aclrtMallocConfig config{&device, 1};
    RT(aclrtMallocWithCfg(&elsewhere, 8, 0, &config));
    const auto is_at = [](const void *address, aclrtMemLocationType kind, uint32_t id) {
        aclrtPtrAttributes it;
        return RT(aclrtPointerGetAttributes(address, &it)), it.location.type == kind && it.location.id == id;
    };
    CHECK(is_at(aligned, ACL_MEM_LOCATION_TYPE_DEVICE, 3) && is_at(elsewhere, ACL_MEM_LOCATION_TYPE_DEVICE, 5));
    CHECK(is_at(managed, ACL_MEM_LOCATION_TYPE_MANAGED, 3) && is_at(pinned(), ACL_MEM_LOCATION_TYPE_HOST, 0));
    CHECK(is_at(&config, ACL_MEM_LOCATION_TYPE_UNREGISTERED, 0));
    RT(aclrtFree(managed));
}

CASE(rows_and_batches_are_copied) {
    char *device = static_cast<char *>(raw(words(2))), *back = pinned<char>(7);
    RT(aclrtMemcpy2d(device, 4, "ab.cd.ef", 3, 2, 3, ACL_MEMCPY_HOST_TO_DEVICE));
    RT(aclrtMemcpy2dAsync(back, 2, device, 4, 2, 3, ACL_MEMCPY_DEVICE_TO_HOST, nullptr)), RT(sync(nullptr));
    CHECK(!strcmp(back, "abcdef"));
    REFUSED(aclrtMemcpy2d(device, 8, back, 1, 1, 3, 1), PARAM_INVALID, "past the end");
    REFUSED(aclrtMemcpy2d(device, 1, back, 2, 2, 3, 1), PARAM_INVALID, "pitch");

    void *to[] = {back, back + 2}, *from[] = {device + 8, device};
    size_t rooms[] = {2, 1}, sizes[] = {2, 2}, failed;
    REFUSED(aclrtMemcpyBatch(to, rooms, from, sizes, 2, nullptr, nullptr, 0, &failed), PARAM_INVALID, "do not fit");
    CHECK(failed == 1 && !strcmp(back, "abcdef"));
    rooms[1] = 2;
    RT(aclrtMemcpyBatchAsync(to, rooms, from, sizes, 2, nullptr, nullptr, 0, &failed, nullptr)), RT(sync(nullptr));
    CHECK(failed == SIZE_MAX && !strcmp(back, "efabef"));
}

namespace {

constexpr size_t GRAIN = 2 << 20;

aclrtDrvMemHandle physical(size_t bytes = GRAIN) {
    aclrtPhysicalMemProp properties{};
    properties.location.type = ACL_MEM_LOCATION_TYPE_DEVICE;
    size_t granularity;
    RT(aclrtMemGetAllocationGranularity(&properties, ACL_RT_MEM_ALLOC_GRANULARITY_MINIMUM, &granularity));
    CHECK_EQ(granularity, GRAIN);
    aclrtDrvMemHandle handle;
    RT(aclrtMallocPhysical(&handle, bytes, &properties, 0));
    return handle;
}

char *reserve(size_t bytes) {
    void *address;
    RT(aclrtReserveMemAddress(&address, bytes, 0, nullptr, 1));
    return static_cast<char *>(address);
}

Word word_at(const void *address) {
    Word word;
    return RT(aclrtMemcpy(&word, 8, address, 8, ACL_MEMCPY_DEVICE_TO_HOST)), word;
}

void increment(const volatile void *address) { launch(nullptr, "increment", {address}), RT(sync(nullptr)); }

size_t free_bytes() {
    size_t unused, total;
    return RT(aclrtGetMemInfo(ACL_HBM_MEM, &unused, &total)), unused;
}

}  // namespace

CASE(kernels_and_copies_follow_virtual_memory) {
    setenv("DISTWORKER_CPU_MEMORY_BYTES", "67108864", 1);
    char *range = reserve(size_t(1) << 38);
    aclrtDrvMemHandle a = physical(), b = physical(1), refused;
    REFUSED(aclrtMemset(range, 8, 0, 8), PARAM_INVALID, "not mapped");
    RT(aclrtMapMem(range, GRAIN, 0, a, 0)), RT(aclrtMapMem(range + GRAIN, GRAIN, 0, b, 0));
    RT(aclrtMapMem(range + 9 * GRAIN, GRAIN, 0, a, 0));
    REFUSED(aclrtMapMem(range, GRAIN, 0, b, 0), PARAM_INVALID, "mapped already");
    REFUSED(aclrtMapMem(range + 2 * GRAIN, 2 * GRAIN, 0, b, 0), PARAM_INVALID, "must be mapped");
    REFUSED(aclrtMapMem(raw(words()), GRAIN, 0, b, 0), PARAM_INVALID, "reserved");
    RT(aclrtMemsetAsync(range + GRAIN - 1, 2, 5, 2, nullptr));
    REFUSED(aclrtMemset(range + GRAIN, GRAIN + 1, 0, GRAIN + 1), PARAM_INVALID, "not mapped");
    increment(range), increment(range + 9 * GRAIN), increment(range + GRAIN);
    CHECK(word_at(range) == 2 && word_at(range + GRAIN) == 6);

    // Other memory at the same address, for the same process of the device and then for a new one.
    RT(aclrtUnmapMem(range)), RT(aclrtMapMem(range, GRAIN, 0, b, 0));
    increment(range);
    launch(nullptr, "crash"), CHECK(sync(nullptr) != 0);
    increment(range);
    CHECK(word_at(range + GRAIN) == 8 && word_at(range + 9 * GRAIN) == 2);

    const size_t before = free_bytes();
    RT(aclrtFreePhysical(a));
    CHECK(free_bytes() == before && word_at(range + 9 * GRAIN) == 2);
    RT(aclrtUnmapMem(range + 9 * GRAIN));
    CHECK_EQ(free_bytes(), before + GRAIN);
    launch(nullptr, "increment", {range + 9 * GRAIN});
    REFUSED(sync(nullptr), AICORE_EXCEPTION, "SIGSEGV");
    const aclrtPhysicalMemProp properties{};
    REFUSED(aclrtMallocPhysical(&refused, 64 << 20, &properties, 0), MEMORY_ALLOCATION, "no room");
    REFUSED(aclrtReleaseMemAddress(range), PARAM_INVALID, "still mapped");
    RT(aclrtUnmapMem(range)), RT(aclrtUnmapMem(range + GRAIN)), RT(aclrtReleaseMemAddress(range));
}

CASE(many_mappings_take_no_descriptor_each) {
    char *range = reserve(200 * GRAIN);
    aclrtDrvMemHandle first = physical();
    increment(words());
    const int descriptors = count_descriptors();
    for (size_t i = 0; i < 200; i++) {
        RT(aclrtMapMem(range + i * GRAIN, GRAIN, 0, i % 8 ? first : physical(), 0));
        launch(nullptr, "increment", {range + i * GRAIN});
    }
    RT(sync(nullptr));
    CHECK(word_at(range + GRAIN) == 175 && word_at(range) == 1 && count_descriptors() <= descriptors);
}

CASE(processes_share_physical_memory) {
    char *range = reserve(GRAIN);
    aclrtDrvMemHandle own = physical(), imported;
    uint64_t shareable;
    RT(aclrtMapMem(range, GRAIN, 0, own, 0));
    increment(range);
    RT(aclrtMemExportToShareableHandle(own, ACL_MEM_HANDLE_TYPE_NONE, 0, &shareable));
    in_fork([&] { REFUSED(aclrtMemImportFromShareableHandle(shareable, 0, &imported), NO_PERMISSION, "not allowed"); });

    // The stage is in the parent's pinned memory, which a fork shares.
    volatile Word *stage = pinned();
    int32_t child = fork();
    if (child == 0) {
        EVENTUALLY(*stage == 1);
        char *there = reserve(GRAIN);
        RT(aclrtMemImportFromShareableHandle(shareable, 1, &imported)), RT(aclrtMapMem(there, GRAIN, 0, imported, 0));
        increment(there);
        *stage = 2;
        EVENTUALLY(*stage == 3);
        CHECK_EQ(word_at(there), 2);
        RT(aclrtUnmapMem(there)), RT(aclrtFreePhysical(imported));
        _exit(0);
    }
    RT(aclrtMemSetPidToShareableHandle(shareable, &child, 1));
    *stage = 1;
    EVENTUALLY(*stage == 2);
    CHECK_EQ(word_at(range), 2);
    RT(aclrtUnmapMem(range)), RT(aclrtFreePhysical(own));
    *stage = 3;
    int status = -1;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    REFUSED(aclrtMemImportFromShareableHandle(shareable, 0, &imported), PARAM_INVALID, "freed");
    REFUSED(aclrtMemImportFromShareableHandle(0, 0, &imported), PARAM_INVALID, "no shareable");
}

CASE(processes_share_an_allocation_by_its_key) {
    volatile Word *cells = words(3);
    char key[65];
    void *there;
    RT(aclrtIpcMemGetExportKey(raw(cells + 1), 8, key, sizeof key, ACL_RT_IPC_MEM_EXPORT_FLAG_DISABLE_PID_VALIDATION));
    cells[1] = 41;
    in_fork([&] {
        RT(aclrtIpcMemImportByKey(&there, key, 0));
        increment(there);
        REFUSED(aclrtMemset(there, 9, 0, 9), PARAM_INVALID, "past the end");
        RT(aclrtIpcMemClose(key));
    });
    CHECK(cells[0] == 0 && cells[1] == 42 && cells[2] == 0);
    RT(aclrtIpcMemClose(key));
    REFUSED(aclrtIpcMemClose(key), PARAM_INVALID, "not open");
    REFUSED(aclrtIpcMemImportByKey(&there, key, 0), PARAM_INVALID, "freed");
    REFUSED(aclrtIpcMemImportByKey(&there, "name", 0), PARAM_INVALID, "no key");
}
