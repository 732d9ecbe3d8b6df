// Ranks on several servers, which mpirun has started.
#include "../collective/spy.hpp"
#include "ranks.hpp"

constexpr HcclDataType INT = HCCL_DATA_TYPE_INT32;

/// `servers` has a letter for each rank.
static std::string listing(const std::string &servers) {
    std::string text;
    for (char server = 'a'; servers.find(server) != servers.npos; server++) {
        std::string devices;
        for (size_t id = 0; id < servers.size(); id++)
            if (servers[id] == server) devices += (devices.empty() ? "" : ",") + (R"({"device_id": "0", "rank_id": ")" + std::to_string(id)) + "\"}";
        text += (text.empty() ? "" : ",") + (R"({"server_id": "192.0.2.)" + std::to_string(server)) + R"(", "device": [)" + devices + "]}";
    }
    return R"({"version": "1.0", "status": "completed", "server_list": [)" + text + "]}";
}

/// Each of four ranks calls every collective. Only those on different `servers` may speak through MPI.
static void play(HcclComm comm, const std::string &servers) {
    Rank r{uint32_t(rank()), comm};
    for (auto &bytes : sent_to) bytes = 0;
    HCCL_OK(rtSetDevice(0) || rtStreamCreate(&r.stream, 0));
    const int id = r.id, next = (id + 1) % 4, last = (id + 3) % 4;
    int *in = r.upload({10 * id, 10 * id + 1, 10 * id + 2, 10 * id + 3}), *out = r.upload({0, 0, 0, 0});
    HCCL_OK(HcclAllReduce(in, out, 4, INT, HCCL_REDUCE_SUM, comm, r.stream));
    CHECK(r.has(out, {60, 64, 68, 72}));
    HCCL_OK(HcclReduce(in, out, 2, INT, HCCL_REDUCE_MAX, 1, comm, r.stream));
    HCCL_OK(HcclBroadcast(out, 2, INT, 1, comm, r.stream));
    CHECK(r.has(out, {30, 31, 68}));
    HCCL_OK(HcclReduceScatter(in, out, 1, INT, HCCL_REDUCE_SUM, comm, r.stream));
    CHECK(r.has(out, {60 + 4 * id}));
    HCCL_OK(HcclAllGather(in, out, 1, INT, comm, r.stream));
    CHECK(r.has(out, {0, 10, 20, 30}));
    HCCL_OK(HcclScatter(in, out, 1, INT, 3, comm, r.stream));
    CHECK(r.has(out, {30 + id}));
    HCCL_OK(HcclAlltoAll(in, 1, INT, out, 1, INT, comm, r.stream));
    CHECK(r.has(out, {id, 10 + id, 20 + id, 30 + id}));
    uint64_t counts[] = {1, 0, 1, 2}, offsets[] = {3, 0, 2, 0};
    HCCL_OK(HcclAllGatherV(in, counts[id], out, counts, offsets, INT, comm, r.stream));
    CHECK(r.has(out, {30, 31, 20, 0}));

    constexpr size_t COUNT = 1 << 18;
    int *sent = r.upload(std::vector<int>(COUNT, id)), *got = r.upload(std::vector<int>(COUNT, -1));
    HcclSendRecvItem ring[] = {{HCCL_SEND, sent, COUNT, INT, uint32_t(next)}, {HCCL_RECV, got, COUNT, INT, uint32_t(last)}};
    HCCL_OK(HcclBatchSendRecv(ring, 2, comm, r.stream) || HcclBarrier(comm, r.stream));
    CHECK(r.has(got, std::vector<int>(COUNT, last)));
    CHECK_EQ(sent_to[next] >= COUNT * sizeof(int), servers[next] != servers[id]);
    for (int peer = 0; peer < 4; peer++) CHECK(servers[peer] != servers[id] || sent_to[peer] == 0);
    HCCL_OK(HcclCommDestroy(comm) || rtStreamDestroy(r.stream));
}

static void play_by_table(const std::string &servers) {
    HcclComm comm;
    HCCL_OK(HcclCommInitClusterInfo(Table(listing(servers)).path.c_str(), rank(), &comm));
    play(comm, servers);
}

CASE(share_memory_within_and_use_mpi_between) {
    if (!on_ranks(4)) return;
    setenv("DISTWORKER_JOB_ID", std::getenv("DISTWORKER_TEST_BOARD"), 1);
    play_by_table("aaaa");
    CHECK(!dlsym(RTLD_DEFAULT, "MPI_Init"));
    for (const char *servers : {"aabb", "abbb", "abca"}) play_by_table(servers);
}

CASE(a_sub_communicator_spans_its_parents_servers) {
    if (!on_ranks(4)) return;
    HcclComm world, whole, unused;
    HCCL_OK(HcclCommInitClusterInfo(Table(listing("abba")).path.c_str(), rank(), &world));
    HcclCommConfig config;
    HcclCommConfigInit(&config);
    uint32_t all[] = {0, 1, 2, 3}, pair[] = {uint32_t(rank() & 2), uint32_t(rank() | 1)};
    HCCL_OK(HcclCreateSubCommConfig(&world, 2, pair, 1, rank() % 2, &config, &unused));
    HCCL_OK(HcclCreateSubCommConfig(&world, 4, all, 2, rank(), &config, &whole));
    HCCL_OK(HcclCommDestroy(unused) || HcclCommDestroy(world));
    HCCL_OK(rtSetDevice(0) || HcclBarrier(whole, nullptr) || rtStreamSynchronize(nullptr));  // the ranks have met
    play(whole, "abba");
}

CASE(in_a_program_that_has_started_mpi) {
    if (!on_ranks(4)) return;
    const char *chosen = std::getenv("DISTWORKER_MPI_PLUGIN");
    void *mpi = dlopen(chosen ? chosen : PLUGIN, RTLD_NOW | RTLD_GLOBAL);
    CHECK(mpi);
    int level, multiple = 3;
    CHECK_EQ(reinterpret_cast<int (*)(int *, char ***, int, int *)>(dlsym(mpi, "MPI_Init_thread"))(nullptr, nullptr, multiple, &level), 0);
    play_by_table("aabb");

    auto *info = shared<HcclRootInfo>();
    if (rank() == 0) HCCL_OK(HcclGetRootInfo(info));
    gather_on_board(4);
    HcclComm comm;
    HCCL_OK(HcclCommInitRootInfo(4, info, rank(), &comm));
    play(comm, "aaaa");
    CHECK_EQ(reinterpret_cast<int (*)()>(dlsym(mpi, "MPI_Finalize"))(), 0);
}

/// Each of two machines is a network namespace.
CASE(root_info_across_machines) {
    if (!is_rank() && std::system("unshare --net true")) skip("this user may not make network namespaces");
    if (!on_ranks(4)) return;
    HcclComm comm;
    play_by_table("abcd");  // MPI has to reach its launcher while it starts
    if (rank() == 2) CHECK_EQ(unshare(CLONE_NEWNET), 0);
    int *mover = shared<int>();
    if (rank() == 2) *mover = getpid();
    auto *info = shared<HcclRootInfo>();
    if (rank() == 0) HCCL_OK(HcclGetRootInfo(info));
    gather_on_board(4);
    if (rank() == 3) CHECK_EQ(setns(open(("/proc/" + std::to_string(*mover) + "/ns/net").c_str(), O_RDONLY), CLONE_NEWNET), 0);
    if (rank() >= 2) HCCL_FAILS(HcclCommInitRootInfo(4, info, rank(), &comm), HCCL_E_NOT_SUPPORT, "from another machine");
    setenv("OMPI_COMM_WORLD_LOCAL_SIZE", "2", 1);
    HCCL_OK(HcclCommInitRootInfo(4, info, rank(), &comm));
    play(comm, "aabb");
}

CASE(without_mpi_the_error_says_what_is_needed) {
    on_device([] {
        Table table(listing("ab"));
        HcclComm comm;
        setenv("DISTWORKER_JOB_ID", table.path.c_str(), 1), setenv("HCCL_CONNECT_TIMEOUT", "0.05", 1);
        HCCL_FAILS(HcclCommInitClusterInfo(table.path.c_str(), 0, &comm), HCCL_E_TIMEOUT, "have to be started by mpirun");
        setenv("OMPI_COMM_WORLD_SIZE", "2", 1), setenv("DISTWORKER_MPI_PLUGIN", "./absent.so", 1);
        HCCL_FAILS(HcclCommInitClusterInfo(table.path.c_str(), 0, &comm), HCCL_E_NOT_SUPPORT, "apt-get install");
    });
}
