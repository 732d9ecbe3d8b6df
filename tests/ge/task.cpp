// The adapters of the task, as ge_runtime makes them: GraphEngine's, or with MINDSPORE that project's.
#include <distworker/ge/hccl_store.hpp>
#ifdef MINDSPORE
#include <distworker/ge/mindspore_hccl_task.hpp>
DISTWORKER_REGISTER_MINDSPORE_HCCL_TASK
namespace runner = mindspore::ge::model_runner;
#else
#include <distworker/ge/hccl_task.hpp>
DISTWORKER_REGISTER_HCCL_TASK
namespace runner = ge::model_runner;
#endif

#include "device.hpp"

using namespace device;
using distworker::GeHcclStore;
using Info = runner::HcclTaskInfo;

struct TaskModel : Model {
    std::vector<std::shared_ptr<runner::Task>> tasks;
    std::string error;

    ~TaskModel() { unbind(), tasks.clear(); }

    /// Makes a task and distributes it.
    bool add(Info info, ge::OpsKernelInfoStore *store) {
        info.ops_kernel_store_ = store, info.data_type_ = 2, info.root_id_ = 1;
        info.workspace_size_ = 256, info.hccl_stream_num_ = 2;
        return create(std::make_shared<Info>(info)) && distribute();
    }

    bool create(std::shared_ptr<Info> info) {
        return works([&] { return tasks.push_back(runner::create_task({0, 0, handle, {stream}}, info)), true; });
    }

    bool distribute() {
#ifdef MINDSPORE
        return works([&] { return tasks.back()->Distribute(), true; });
#else
        return tasks.back()->Distribute() || (error = static_cast<distworker::GeHcclTask &>(*tasks.back()).error(), false);
#endif
    }

    bool works(const std::function<bool()> &step) try { return step(); } catch (const std::runtime_error &thrown) {
        return error = thrown.what(), false;
    }
};

struct Spy : GeHcclStore {
    ge::GETaskInfo seen;
    std::string calls;

    ge::Status note(const char *call, const ge::GETaskInfo &task) { return calls += call + std::to_string(task.id) + " ", seen = task, 0; }
    ge::Status LoadTask(ge::GETaskInfo &task) override {
        note("load", task);
        if (task.kernelHcclInfo.at(0).count == 13) throw std::runtime_error("unlucky");
        return 0;
    }
#ifdef MINDSPORE
    ge::Status PrepareTaskAsync(ge::GETaskInfo &task) override { return note("prepare", task); }
    ge::Status UnloadTask(ge::GETaskInfo &task) override {
        CHECK(is_allocated(task.kernelHcclInfo.at(0).workSpaceAddr));
        return note("unload", task);
    }
#endif
};

CASE(a_model_replays_every_type_of_task) {
    two_ranks([](int rank, void *comm) {
        GeHcclStore store(comm);
        TaskModel model;
        int *in = upload({0, 0}), *out = upload(Ints(9));
        CHECK(model.add({"a", "HcomAllReduce", in, out, 2}, &store));
        CHECK(model.add({"b", "HcomAllGather", in, out + 2, 1}, &store));
        CHECK(model.add({"c", "HcomReduceScatter", in, out + 4, 1}, &store));
        CHECK(model.add({"d", "HcomReduce", in, out + 5, 1}, &store));
        CHECK(model.add({"e", rank ? "HcomReceive" : "HcomSend", in, out + 6, 1, GeHcclStore::private_def(1 - rank)}, &store));
        CHECK(model.add({"f", "HcomAllToAll", in, out + 7, 2}, &store));
        CHECK(model.add({"g", "HcomBroadcast", in, nullptr, 2}, &store));
        for (int k : {1, 100}) {
            in[0] = k * (rank ? 10 : 1), in[1] = 2 * in[0];
            model.run();
            CHECK(holds(out, {11 * k, 22 * k, k, 10 * k}) && holds(in, {10 * k, 20 * k}));
            CHECK(holds(out + 4, rank ? Ints{22 * k, 11 * k, k, 2 * k, 20 * k} : Ints{11 * k, 0, 0, k, 10 * k}));
        }
    });
}

CASE(the_store_gets_every_field_and_failures_are_explained) {
    one_rank([] {
        Spy spy;
        GeHcclStore store(nullptr);
        TaskModel model;
        Info info{"sum", "HcomAllReduce", nullptr, nullptr, 5, {1, 2, 3}, 4};
        CHECK(model.add(info, &spy));
        const ge::GETaskInfo &seen = spy.seen;
        CHECK(seen.id == 0 && seen.type == 6 && seen.streamID == 4 && !seen.event && seen.privateDefLen == 3);
        CHECK(seen.stream == model.stream && seen.opsKernelStorePtr == &spy && seen.kernelHcclInfo.size() == 1);
        const ge::GETaskKernelHcclInfo call = seen.kernelHcclInfo[0];
        CHECK(call.count == 5 && call.workSpaceMemSize == 256 && call.hcclStreamList.size() == 2);

        const auto says = [&](const char *text) { CHECK_CONTAINS(model.error.c_str(), text); };
        CHECK(!model.distribute() && is_allocated(call.workSpaceAddr)), says("distributed already");
        CHECK(!model.add(info, nullptr)), says("no store");
        CHECK(!model.add({"", "HcomAllReduce", nullptr, nullptr, 13}, &spy)), says("unlucky");
        CHECK(!is_allocated(seen.kernelHcclInfo[0].workSpaceAddr));
        CHECK(!model.add({"", "HcomGossip"}, &store)), says("status 0x5");
        CHECK(!model.add({"", "HcomSend"}, &store)), says("status 0x1");
        CHECK(!(model.create(nullptr) && model.distribute())), says("no info");
    });
}

CASE(the_workspace_is_the_callers_if_it_supplies_one) {
    one_rank([] {
        Spy spy;
        Info info{"sum", "HcomAllReduce"};
        void *own = upload(Ints(64));
#if GENERATION >= 102
        info.workspace_addr_ = own;
#endif
        CHECK(TaskModel().add(info, &spy));
        void *used = spy.seen.kernelHcclInfo.at(0).workSpaceAddr;
        CHECK(used && is_allocated(own));
        CHECK(GENERATION >= 102 ? used == own : !is_allocated(used));
    });
}

CASE(the_store_is_called_in_the_callers_order) {
    one_rank([] {
        Spy spy;
        {
            TaskModel model;
            Info info{"sum", "HcomAllReduce"};
#ifdef MINDSPORE
            info.global_workspace_addr_ = {&spy};
#endif
            CHECK(model.add(info, &spy) && model.add(info, &spy));
#ifdef MINDSPORE
            CHECK(model.tasks[0]->task_name() == "sum" && spy.seen.kernelHcclInfo[0].global_workspace_addr.at(0) == &spy);
            model.tasks[0].reset();
#endif
        }
#ifdef MINDSPORE
        CHECK(spy.calls == "prepare0 load0 prepare1 load1 unload0 unload1 ");
#else
        CHECK(spy.calls == "load0 load0 ");
#endif
    });
}
