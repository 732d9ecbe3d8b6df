// Rank tables, in unrelated processes.
#include "ranks.hpp"

static pid_t rank_of(const Table &table, const std::string &job, uint32_t rank, int given, int expected) {
    return in_process([&] {
        setenv("DISTWORKER_JOB_ID", (table.path + job).c_str(), 1);
        HcclComm comm;
        int value = given;
        HCCL_OK(HcclCommInitClusterInfo(table.path.c_str(), rank, &comm));
        HCCL_OK(HcclAllReduce(&value, &value, 1, HCCL_DATA_TYPE_INT32, HCCL_REDUCE_SUM, comm, nullptr));
        HCCL_OK(rtStreamSynchronize(nullptr));
        CHECK_EQ(value, expected);
    });
}

CASE(every_version_is_read_and_jobs_stay_apart) {
    for (const char *text : {
             "\xEF\xBB\xBF" R"({"version": "1.0", "status": "completed", "server_list": [{"server_id": "SERVER_ID",
                "device": [{"device_id": "1", "rank_id": "1", "device_ip": ""}, {"device_id": 0, "rank_id": 0}]}]})",
             R"({"version": "1.2", "status": "completed", "super_pod_list": [], "server_list": [
                {"server_id": "a", "host_ip": "x.x.x.x", "device": [{"device_id": "0", "rank_id": "0"}]},
                {"server_id": "b", "device": [{"device_id": "0", "rank_id": "1", "device_port": "1"}]}]})",
             R"({"version": "2.0", "rank_count": 2, "rank_list": [{"rank_id": 0, "device_id": 0, "level_list": []},
                {"rank_id": 1, "local_id": 1, "device_id": 1}]})",
             R"({"status": "completed", "group_count": "1", "group_list": [{"group_name": "", "instance_list": [
                {"pod_name": "p", "server_id": "s", "devices": [{"device_id": "0"}, {"device_id": "1"}]}]}]})",
             R"({"board_id": "0x0", "status": "completed", "group_list": [{"device_num": "2", "instance_list": [
                {"rank_id": "1", "devices": [{"device_id": "1"}]}, {"rank_id": "0", "devices": [{"device_id": "0"}]}]}]})",
         }) {
        Table table(text);
        for (pid_t pid : {rank_of(table, "a", 0, 1, 3), rank_of(table, "b", 1, 10, 30), rank_of(table, "b", 0, 20, 30),
                          rank_of(table, "a", 1, 2, 3)})
            await_success(pid);
    }
}

CASE(a_bad_one_names_the_file_and_the_entry) {
    on_device([] {
        HcclComm comm;
        auto refused = [&](const std::string &text, const std::string &why) {
            Table table(text);
            HCCL_FAILS(HcclCommInitClusterInfo(table.path.c_str(), 1, &comm), HCCL_E_PARA, why.c_str());
            CHECK_CONTAINS(dist_cpu_last_error(), table.path.c_str());
        };
        auto with = [](const std::string &second) { return R"({"server_list": [{"device": [{"rank_id": "0"})" + second + "]}]}"; };
        refused(with(R"(, {"rank_id": 0})"), "server_list[0].device[1] repeats rank 0 of server_list[0].device[0]");
        refused(with(R"(, {"rank_id": 2})"), "rank 1 is missing: server_list[0].device[1] has rank 2");
        refused(with(R"(, {"rank_id": "-1"})"), "device[1] has rank_id \"-1\"");
        refused(with(", {}"), "device[1] has no rank_id");
        refused(with(""), "`rank` is 1");
        refused(R"({"status": "initializing"})", "initializing");
        refused(R"({"server_list": [7]})", "server_list[0].device is not a list");
        refused("[]", "no server_list");
        refused(std::string(100000, '['), "not JSON");
        HCCL_FAILS(HcclCommInitClusterInfo("absent.json", 0, &comm), HCCL_E_OPEN_FILE_FAILURE, "absent.json");

        Table table(with(R"(, {"rank_id": 1})"));
        setenv("DISTWORKER_JOB_ID", table.path.c_str(), 1), setenv("HCCL_CONNECT_TIMEOUT", "0.05", 1);
        HCCL_FAILS(HcclCommInitClusterInfo(table.path.c_str(), 0, &comm), HCCL_E_TIMEOUT, "rank 1 did not come");
    });
}
