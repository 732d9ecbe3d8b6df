// The store and the plug-in, as CANN 9's GraphEngine calls them.
#include <dlfcn.h>

#include <distworker/ge/hccl_store.hpp>

#include "device.hpp"

using namespace device;
using distworker::GeHcclStore;
using Bytes = std::vector<uint8_t>;

/// The last allocation of the device, and how many there have been.
static thread_local void *last_allocation;
static thread_local int allocations;

extern "C" int32_t rtMalloc(void **out, uint64_t bytes, uint32_t type) {
    const int32_t code = reinterpret_cast<int32_t (*)(void **, uint64_t, uint32_t, uint16_t)>(dlsym(RTLD_NEXT, "rtMalloc"))(out, bytes, type, 0);
    return last_allocation = *out, allocations++, code;
}

/// A `privateDef` as CANN's compiler writes it.
static Bytes cann_def(const char *group, uint32_t source = 9, uint32_t destination = 9, void *comm = nullptr) {
    Bytes bytes(232);
    const uint64_t size = bytes.size();
    std::memcpy(&bytes[0], group, std::strlen(group)), std::memcpy(&bytes[144], &size, 8);
    std::memcpy(&bytes[156], &source, 4), std::memcpy(&bytes[160], &destination, 4), std::memcpy(&bytes[176], &comm, 8);
    return bytes;
}

struct Call {
    const char *type;
    void *in, *out;
    int64_t count;
    Bytes def = cann_def("hccl_world_group");
    bool refreshes = false;
    uint32_t id = 0;

    ge::GETaskInfo task(const Model &model) {
        ge::GETaskInfo task{id, 6, 0, model.stream, nullptr, def.data(), uint32_t(def.size())};
        task.kernelHcclInfo.push_back({"", type, in, out, nullptr, count, 2, 0, 1});
        task.needRefresh = refreshes;
        return task;
    }

    // By the slots of the table of virtual functions, as a GraphEngine that is built already does.
    ge::Status through(int slot, ge::OpsKernelInfoStore &store, const Model &model) {
        using Method = ge::Status (*)(ge::OpsKernelInfoStore *, ge::GETaskInfo &);
        ge::GETaskInfo fresh = task(model);
        return (*reinterpret_cast<Method **>(&store))[slot](&store, fresh);
    }
    ge::Status load(ge::OpsKernelInfoStore &store, const Model &model) { return CHECK_EQ(through(12, store, model), 0), through(13, store, model); }
    ge::Status unload(ge::OpsKernelInfoStore &store, const Model &model) { return through(17, store, model); }
};

static int **make_slots() { return reinterpret_cast<int **>(upload(Ints(4))); }

CASE(with_need_refresh_every_type_follows_its_slots) {
    struct Expected {
        const char *types[2];
        int64_t count;
        /// By rank, with the inputs {1, 2} and {10, 20}, and outputs of 0.
        Ints outputs[2];
    };
    const Expected all[] = {
        {{"HcomAllReduce", "HcomAllReduce"}, 2, {{11, 22, 0}, {11, 22, 0}}},
        {{"HcomReduce", "HcomReduce"}, 2, {{0, 0, 0}, {11, 22, 0}}},
        {{"HcomReduceScatter", "HcomReduceScatter"}, 1, {{11, 0}, {22, 0}}},
        {{"HcomAllGather", "HcomAllGather"}, 2, {{1, 2, 10, 20, 0}, {1, 2, 10, 20, 0}}},
        {{"HcomAllToAll", "HcomAllToAll"}, 2, {{1, 10, 0}, {2, 20, 0}}},
        {{"HcomSend", "HcomReceive"}, 2, {{0, 0}, {1, 2, 0}}},
        {{"HcomBroadcast", "HcomBroadcast"}, 2, {{0, 0}, {0, 0}}},
        {{"HcomAllReduce", "HcomAllReduce"}, 0, {{0}, {0}}},
    };
    two_ranks([&](int rank, void *comm) {
        GeHcclStore store(comm);
        Model model;
        std::vector<int **> slots;
        for (const Expected &it : all) {
            slots.push_back(make_slots());
            const Bytes def = rank ? cann_def("hccl_world_group", 0) : cann_def("hccl_world_group", 9, 1);
            CHECK_EQ((Call{it.types[rank], slots.back(), slots.back() + 1, it.count, def, true, uint32_t(slots.size())}.load(store, model)), 0);
        }
        for (int k : {1, 7}) {
            const auto times = [&](Ints values) {
                for (int &value : values) value *= k;
                return values;
            };
            const Ints inputs[] = {times({1, 2}), times({10, 20})};
            for (int **slot : slots) slot[0] = upload(inputs[rank]), slot[1] = upload(Ints(5));
            model.run();
            for (size_t at = 0; at < slots.size(); at++) {
                CHECK(holds(slots[at][1], times(all[at].outputs[rank])));
                CHECK(holds(slots[at][0], inputs[std::strcmp(all[at].types[0], "HcomBroadcast") ? rank : 1]));
            }
        }
        model.unbind();
    });
}

CASE(tasks_share_their_staging_until_the_last_is_unloaded) {
    one_rank([] {
        GeHcclStore store(lone_comm());
        Model model;
        int **slots = make_slots();
        Call first{"HcomAllReduce", slots, slots + 1, 100, {}, true, 1}, second = first, larger = first;
        second.id = 2, second.count = 50, larger.id = 3, larger.count = 200, allocations = 0;
        CHECK(!first.load(store, model) && !second.load(store, model) && allocations == 1);
        const void *shared = last_allocation;
        CHECK(!larger.load(store, model) && allocations == 2);
        model.unbind();
        CHECK(!first.unload(store, model) && !first.unload(store, model) && is_allocated(shared));
        CHECK(!second.unload(store, model) && !is_allocated(shared) && is_allocated(last_allocation));
        CHECK(!store.Finalize() && !is_allocated(last_allocation));
    });
}

CASE(each_group_has_its_own_communicator) {
    two_ranks([](int rank, void *comm) {
        GeHcclStore store(comm);
        Model model;
        int *in = upload({rank + 1}), *out = upload(Ints(3));
        CHECK_EQ((Call{"HcomAllReduce", in, out, 1}.load(store, model)), 0);
        Call alone{"HcomAllReduce", in, out + 1, 1, cann_def("alone")};
        CHECK_EQ(alone.load(store, model), 6), CHECK_CONTAINS(GeHcclStore::error().c_str(), "\"alone\" has no communicator");
        store.add_group("alone", lone_comm());
        CHECK_EQ(alone.load(store, model), 0);
        CHECK_EQ((Call{"HcomAllReduce", in, out + 2, 1, cann_def("", 9, 9, lone_comm())}.load(store, model)), 0);
        model.run(), model.unbind();
        CHECK(holds(out, {3, rank + 1, rank + 1}));
    });
}

CASE(a_bad_task_is_refused_with_its_cause) {
    one_rank([] {
        GeHcclStore store(lone_comm());
        Model model;
        int *data = upload({0, 0});
        Bytes to_be_mapped = cann_def("hccl_world_group", 0, 0), cut_short = to_be_mapped;
        to_be_mapped[188] = 1, cut_short.resize(170);
        const auto refuses = [&](Call call, ge::Status code, const char *text) {
            CHECK_EQ(call.load(store, model), code), CHECK_CONTAINS(GeHcclStore::error().c_str(), text);
        };
        refuses({"HcomAllToAllV", data, data, 1}, 5, "HcomAllToAllV is not supported");
        refuses({"HcomAllReduce", data, data, -1}, 1, "the count is -1");
        // Not cut to 32 bits, which would leave 1.
        refuses({"HcomAllReduce", data, data, (int64_t(1) << 32) + 1}, 1, "libhccl.so refused");
        refuses({"HcomAllReduce", data, data, INT64_MAX, {}, true}, 1, "too large");
        refuses({"HcomAllReduce", data, nullptr, 1, {}, true}, 1, "is null");
        refuses({"HcomSend", data, data, 1, to_be_mapped}, 1, "names no peer");
        refuses({"HcomSend", data, data, 1, cut_short}, 1, "names no peer");
        model.unbind();
    });
}

CASE(the_plug_in_joins_the_ranks_of_a_table) {
    using Options = std::map<std::string, std::string>;
    using Stores = std::map<std::string, std::shared_ptr<ge::OpsKernelInfoStore>>;
    two_processes([](int rank, const char *table) {
        void *library = dlopen(PLUGIN, RTLD_NOW);
        CHECK(library);
        auto initialize = reinterpret_cast<ge::Status (*)(Options &)>(dlsym(library, "Initialize"));
        Options options{{"ge.exec.rankTableFile", table}, {"ge.exec.rankId", "first"}};
        CHECK_EQ(initialize(options), 1);
        if (rank) options.clear(), setenv("RANK_TABLE_FILE", table, 1), setenv("RANK_ID", "1", 1);
        else options["ge.exec.rankId"] = "0";
        CHECK_EQ(initialize(options), 0);
        Stores stores;
        reinterpret_cast<void (*)(Stores &)>(dlsym(library, "GetOpsKernelInfoStores"))(stores);
        ge::OpsKernelInfoStore &store = *stores.at("ops_kernel_info_hccl");
        Model model;
        int *data = upload({rank + 1});
        Call sum{"HcomAllReduce", data, data, 1};
        CHECK_EQ((Call{"HcomAllReduce", data, data, 1, cann_def("another")}.load(store, model)), 6);
        CHECK_EQ(sum.load(store, model), 0);
        model.run(), model.unbind();
        CHECK(holds(data, {3}) && !sum.unload(store, model));
        stores.clear();
        CHECK_EQ(reinterpret_cast<ge::Status (*)()>(dlsym(library, "Finalize"))(), 0);
    });
}
