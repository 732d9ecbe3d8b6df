// dist_hccl_task_* on a runtime that takes notes. ../ge has what only GraphEngine's side can get wrong.
#include <dlfcn.h>

#include <string>
#include <vector>

#include "worker.hpp"

using namespace test;
using Handles = std::vector<uintptr_t>;

struct Fixture {
    DistDevice *device = nullptr;
    void *library = dlopen(FAKE, RTLD_NOW);
    char *calls = static_cast<char *>(dlsym(library, "calls"));
    int &countdown = *static_cast<int *>(dlsym(library, "countdown")), &live = *static_cast<int *>(dlsym(library, "live"));
    uintptr_t streams[2] = {100, 101};
    DistHcclTaskConfig config = sized<DistHcclTaskConfig>();
    /// For each load: the stream, the workspace, and the secondary streams.
    std::vector<Handles> loads;
    uint32_t verdict = 0;

    Fixture() {
        auto choice = sized<DistDeviceConfig>();
        choice.runtime = FAKE, choice.flags = DIST_DEVICE_ATTACH;
        CHECK_OK(dist_device_create(&choice, &device));
        config.model = reinterpret_cast<void *>(50), config.priority = 7, config.store = this;
        config.streams = reinterpret_cast<void **>(streams), config.num_streams = 2;
        config.load = [](void *store, const DistHcclLoad *load) {
            Handles given{uintptr_t(load->stream), uintptr_t(load->workspace)};
            for (size_t at = 0; at < load->num_secondary_streams; at++) given.push_back(uintptr_t(load->secondary_streams[at]));
            return static_cast<Fixture *>(store)->loads.push_back(given), static_cast<Fixture *>(store)->verdict;
        };
    }
    ~Fixture() { CHECK_EQ(live, 0), dist_device_destroy(device); }

    DistStatus distribute(DistHcclTask *&task) { return dist_hccl_task_distribute(device, &config, &task); }
    DistHcclTask *with_streams(int count) {
        DistHcclTask *task = nullptr;
        config.num_secondary_streams = count;
        return CHECK_OK(distribute(task)), task;
    }
    void saw(const char *expected) {
        if (std::strcmp(calls, expected)) FAIL("the calls are \"%s\", not \"%s\"", calls, expected);
        *calls = 0;
    }
};

CASE(makes_and_releases_in_order_with_a_workspace_in_hbm) {
    Fixture f;
    f.config.workspace_bytes = 64, f.config.stream_id = 1;
    DistHcclTask *task = f.with_streams(2);
    f.saw("create(7,3) bind(50,1,1) create(7,3) bind(50,2,1) malloc(64,2) ");
    CHECK(f.loads == std::vector<Handles>{{101, 3, 1, 2}});
    CHECK_ERROR(f.distribute(task), DIST_INVALID_ARGUMENT, "distributed already");
    CHECK_OK(dist_hccl_task_destroy(task));
    f.saw("free(3) unbind(50,1) destroy(1) unbind(50,2) destroy(2) ");

    f.config.workspace = reinterpret_cast<void *>(77), f.config.num_streams = 1;
    CHECK_OK(dist_hccl_task_destroy(f.with_streams(0)));
    f.saw("");
    CHECK(f.loads.back() == Handles{100, 77});
}

CASE(a_pool_is_shared_grows_and_ends_with_its_last_holder) {
    Fixture f;
    DistHcclTask *two = f.with_streams(2), *three = f.with_streams(3), *one = f.with_streams(1);
    f.config.stream_id = 1;
    DistHcclTask *elsewhere = f.with_streams(1);
    CHECK(f.loads == std::vector<Handles>{{100, 0, 1, 2}, {100, 0, 1, 2, 3}, {100, 0, 1}, {101, 0, 4}});
    *f.calls = 0;
    CHECK_OK(dist_hccl_task_destroy(three));
    f.saw("unbind(50,3) destroy(3) ");
    for (DistHcclTask *task : {two, one, elsewhere}) CHECK_OK(dist_hccl_task_destroy(task));
    CHECK_EQ(f.live, 0);
    // A new model at the address of the old one.
    CHECK_OK(dist_hccl_task_destroy(f.with_streams(1)));
    CHECK(f.loads.back() == Handles{101, 0, 5});
}

CASE(each_failed_call_is_reported_and_leaks_nothing) {
    Fixture f;
    f.config.workspace_bytes = 64, f.config.num_secondary_streams = 3;
    // The first stream is another task's: five calls make the rest, and five release it.
    for (int failing = 1; failing <= 11; failing++) {
        f.countdown = 0;
        DistHcclTask *holder = f.with_streams(1), *task = nullptr;
        f.countdown = failing, f.config.num_secondary_streams = 3, *f.calls = 0, f.loads.clear();
        CHECK_STATUS(f.distribute(task), failing <= 5 ? DIST_DEVICE_ERROR : DIST_OK);
        CHECK(!task == (failing <= 5) && f.loads.empty() == !task);
        CHECK_STATUS(dist_hccl_task_destroy(task), failing > 5 && failing <= 10 ? DIST_DEVICE_ERROR : DIST_OK);
        CHECK_EQ(f.live, 2);
        f.countdown = 0;
        CHECK_OK(dist_hccl_task_destroy(holder));
    }
    DistHcclTask *task = nullptr;
    f.verdict = 0x2A;
    CHECK_ERROR(f.distribute(task), DIST_TASK_FAILED, "0x2a");
}

CASE(bad_values_are_refused_before_any_call) {
    Fixture f;
    DistHcclTask *task = nullptr;
    for (int64_t count : {-1, DIST_MAX_SECONDARY_STREAMS + 1}) {
        f.config.num_secondary_streams = count;
        CHECK_ERROR(f.distribute(task), DIST_INVALID_ARGUMENT, "`num_secondary_streams`");
    }
    f.config.stream_id = 2;
    CHECK_ERROR(f.distribute(task), DIST_INVALID_ARGUMENT, "`stream_id` is 2, but the model has 2");
    f.config.load = nullptr;
    CHECK_ERROR(f.distribute(task), DIST_INVALID_ARGUMENT, "`load` is NULL");
    CHECK_ERROR(dist_hccl_task_distribute(f.device, nullptr, &task), DIST_INVALID_ARGUMENT, "`config` is NULL");
    f.saw("");
}
