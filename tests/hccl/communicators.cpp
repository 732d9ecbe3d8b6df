// Sub-communicators, groups of calls, recovery and settings.
#include <dlfcn.h>

#include <atomic>

#include "ranks.hpp"

constexpr HcclDataType INT = HCCL_DATA_TYPE_INT32;

static HcclResult sum(int *x, HcclComm comm, rtStream_t stream) { return HcclAllReduce(x, x, 1, INT, HCCL_REDUCE_SUM, comm, stream); }

static std::string name_of(HcclComm comm) {
    char name[COMM_NAME_MAX_LENGTH];
    HCCL_OK(HcclGetCommName(comm, name));
    return name;
}

/// Gives `rank` a stream on the device with its number.
static Rank on_own_device(uint32_t id, HcclComm comm) {
    Rank rank{id, comm};
    HCCL_OK(rtSetDevice(id) || rtStreamCreate(&rank.stream, 0));
    return rank;
}

CASE(one_thread_makes_a_world_in_a_group_and_splits_it) {
    on_device([] {
        HcclRootInfo root;
        HcclComm world[3], pair[3] = {};
        HcclCommConfig config;
        HcclCommConfigInit(&config);
        HCCL_OK(HcclGetRootInfo(&root) || HcclGroupStart());
        for (uint32_t id : {0, 1, 2}) HCCL_OK(HcclCommInitRootInfo(3, &root, id, &world[id]));
        HCCL_OK(HcclGroupEnd());

        uint32_t members[] = {2, 0}, wrong[] = {2, 3, 2}, own, size;
        HCCL_FAILS(HcclCreateSubCommConfig(&world[2], 2, wrong, 5, 0, &config, &pair[2]), HCCL_E_PARA, "has rank 3");
        wrong[1] = 1;
        HCCL_FAILS(HcclCreateSubCommConfig(&world[2], 3, wrong, 5, 0, &config, &pair[2]), HCCL_E_PARA, "rank 2 twice");
        HCCL_FAILS(HcclCreateSubCommConfig(&world[2], 2, members, 5, 1, &config, &pair[2]), HCCL_E_PARA, "`subCommRankId` is 1");
        HCCL_FAILS(HcclCreateSubCommConfig(&world[2], 2, nullptr, 5, 0, &config, &pair[2]), HCCL_E_PTR, "`rankIds`");
        HCCL_OK(HcclCreateSubCommConfig(&world[1], 0, nullptr, 0xFFFFFFFF, 0, &config, &pair[1]));
        CHECK(!pair[1]);
        // Each rank's first is destroyed before the ranks can have met.
        for (uint32_t id : {0, 2})
            for (bool is_kept : {false, true}) {
                HCCL_OK(HcclCreateSubCommConfig(&world[id], 2, members, 5, id == 0, &config, &pair[id]));
                if (!is_kept) HCCL_OK(HcclCommDestroy(pair[id]));
            }
        HCCL_OK(HcclGetRankId(pair[0], &own) || HcclGetRankSize(pair[0], &size));
        CHECK(own == 1 && size == 2 && name_of(pair[0]) == name_of(world[0]) + "_sub_5");
        for (HcclComm comm : world) HCCL_OK(HcclCommDestroy(comm));

        int ids[] = {0, 1, 2}, got[3][2];
        std::vector<Rank> ranks;
        for (uint32_t id : {0, 2}) {
            ranks.push_back(on_own_device(id, pair[id]));
            HCCL_OK(HcclAllGather(&ids[id], got[id], 1, INT, pair[id], ranks.back().stream));
        }
        for (const Rank &r : ranks) CHECK(r.has(got[r.id], {2, 0}));
    });
}

CASE(a_group_makes_its_messages_at_once) {
    two_ranks([](Rank r) {
        HcclComm second;
        HcclCommConfig config;
        HcclCommConfigInit(&config);
        std::strcpy(config.hcclCommName, "second");
        uint32_t both[] = {0, 1}, peer = 1 - r.id;
        HCCL_OK(HcclCreateSubCommConfig(&r.comm, 2, both, r.id, r.id, &config, &second));
        CHECK(name_of(second) == "second");

        int *in = r.upload({int(r.id), int(r.id) + 10}), *out = r.upload({-1, -1});
        HCCL_FAILS(HcclGroupEnd(), HCCL_E_NOT_SUPPORT, "HcclGroupStart");
        HCCL_OK(HcclGroupStart());
        // Both send first, and they take the communicators in opposite orders.
        for (uint32_t index : {r.id, peer}) {
            HcclComm comm = index ? second : r.comm;
            HCCL_OK(HcclGroupStart() || HcclSend(in + index, 1, INT, peer, comm, r.stream) || HcclGroupEnd());
            HCCL_OK(HcclRecv(out + index, 1, INT, peer, comm, r.stream));
        }
        CHECK(r.has(out, {-1, -1}));
        HCCL_OK(HcclGroupEnd());
        CHECK(r.has(out, {int(peer), int(peer) + 10}));

        if (r.id == 0) HCCL_OK(HcclSend(nullptr, 0, INT, 1, r.comm, r.stream) || rtStreamSynchronize(r.stream));
    });
}

CASE(the_end_of_a_group_reports_a_rank_that_never_came) {
    on_device([] {
        HcclRootInfo root;
        HcclComm comm;
        setenv("HCCL_CONNECT_TIMEOUT", "0.05", 1);
        HCCL_OK(HcclGetRootInfo(&root) || HcclGroupStart() || HcclCommInitRootInfo(2, &root, 0, &comm));
        HCCL_FAILS(HcclGroupEnd(), HCCL_E_TIMEOUT, "rank 1 did not come");
        HCCL_FAILS(HcclCommDestroy(comm), HCCL_E_PARA, "no live communicator");
    });
}

CASE(resuming_mends_what_a_stopped_stream_has_broken) {
    on_device([] {
        int32_t devices[] = {0, 1};
        HcclComm comms[2];
        HCCL_OK(HcclCommInitAll(2, devices, comms));
        int x[] = {1, 2};
        // The send is never received, so the all-reduce behind it is dropped without having run.
        HcclComm others[2];
        HCCL_OK(HcclCommInitAll(2, devices, others));
        Rank first = on_own_device(0, comms[0]);
        HCCL_OK(HcclSend(x, 1, INT, 1, others[0], first.stream) || sum(x, comms[0], first.stream));
        HCCL_OK(rtStreamDestroyForce(first.stream));
        Rank second = on_own_device(1, comms[1]);
        HCCL_OK(sum(x + 1, comms[1], second.stream));
        HCCL_FAILS(rtStreamSynchronize(second.stream), ACL_ERROR_RT_INTERNAL_ERROR, "rank 0 has failed: its stream");

        HCCL_OK(HcclCommSuspend(comms[1]));
        HCCL_FAILS(sum(x + 1, comms[1], second.stream), HCCL_E_SUSPENDING, "suspended");
        HcclResult error;
        HCCL_OK(HcclCommResume(comms[1]) || HcclGetCommAsyncError(comms[1], &error) || error);
        HCCL_OK(sum(x + 1, comms[1], second.stream));
        first = on_own_device(0, comms[0]);
        HCCL_OK(HcclCommResume(comms[0]) || sum(x, comms[0], first.stream));
        CHECK(first.has(x, {3}) && second.has(x + 1, {3}));
    });
}

static std::atomic<uint64_t> last_timeout_ms;

/// Shows what libhccl.so asks of the engine.
extern "C" DistStatus dist_comm_run(DistComm *comm, const DistCollective *call, const DistCommWait *wait) {
    last_timeout_ms = wait->timeout_ms;
    return reinterpret_cast<decltype(&dist_comm_run)>(dlsym(RTLD_NEXT, "dist_comm_run"))(comm, call, wait);
}

CASE(a_task_waits_as_long_as_in_hccl) {
    on_device([] {
        auto timeout_with = [](int32_t seconds) {
            HcclRootInfo root;
            HcclCommConfig config;
            HcclComm comm;
            HcclCommConfigInit(&config), config.hcclExecTimeOut = seconds;
            HCCL_OK(rtSetDevice(0) || HcclGetRootInfo(&root) || HcclCommInitRootInfoConfig(1, &root, 0, &config, &comm));
            HCCL_OK(HcclBarrier(comm, nullptr) || rtStreamSynchronize(nullptr));
            return last_timeout_ms.load();
        };
        unsetenv("HCCL_EXEC_TIMEOUT"), unsetenv("DISTWORKER_COLLECTIVE_TIMEOUT_MS");
        CHECK_EQ(timeout_with(HCCL_COMM_EXECTIMEOUT_CONFIG_NOT_SET), 1836000);
        setenv("HCCL_EXEC_TIMEOUT", "5", 1);
        CHECK_EQ(timeout_with(HCCL_COMM_EXECTIMEOUT_CONFIG_NOT_SET), 5000);
        CHECK_EQ(timeout_with(7), 7000);
        CHECK_EQ(timeout_with(0), UINT64_MAX);
    });
}

CASE(the_level_of_determinism_is_given_back) {
    on_device([] {
        HcclConfigValue level;
        setenv("HCCL_DETERMINISTIC", "strict", 1);
        HCCL_OK(HcclGetConfig(HCCL_DETERMINISTIC, &level));
        CHECK_EQ(level.value, 2);
        HCCL_OK(HcclSetConfig(HCCL_DETERMINISTIC, {1}));
        HCCL_FAILS(HcclSetConfig(HCCL_DETERMINISTIC, {3}), HCCL_E_PARA, "0, 1 or 2");
        HCCL_FAILS(HcclSetConfig(HCCL_CONFIG_RESERVED, {0}), HCCL_E_PARA, "no HcclConfig");
        HCCL_OK(HcclGetConfig(HCCL_DETERMINISTIC, &level));
        CHECK_EQ(level.value, 1);
    });
}
