// Devices, contexts, memory, streams, events and notifies.
#include <thread>
#include <vector>

#include "cpu.hpp"

CASE(the_device_count_is_a_setting) {
    setenv("DISTWORKER_CPU_DEVICES", "3", 1);
    int32_t count, device;
    RT(rtGetDeviceCount(&count));
    CHECK_EQ(count, 3);
    CHECK_EQ(count_descendants(), 0);
    REFUSED(rtGetDevice(&device), CONTEXT_NULL, "no context");
    REFUSED(rtSetDevice(3), INVALID_DEVICEID, "the count is 3");
    REFUSED(rtSetDevice(-1), INVALID_DEVICEID, "no device -1");
    RT(rtSetDevice(2));
    RT(rtGetDevice(&device));
    CHECK_EQ(device, 2);
}

CASE(a_bad_setting_is_named) {
    setenv("DISTWORKER_CPU_CORES", "many", 1);
    REFUSED(rtSetDevice(0), PARAM_INVALID, "DISTWORKER_CPU_CORES is \"many\"");
}

CASE(each_thread_has_its_own_device_and_each_device_its_own_process) {
    Word pids[8];
    kernel("pid");
    std::vector<std::thread> threads;
    for (int device = 0; device < 8; device++)
        threads.emplace_back([&, device] {
            RT(rtSetDevice(device));
            volatile Word *pid = words();
            launch(nullptr, "pid", {pid});
            RT(sync(nullptr));
            pids[device] = *pid;
        });
    for (std::thread &thread : threads) thread.join();
    for (int a = 0; a < 8; a++)
        for (int b = 0; b < a; b++) CHECK(pids[a] != pids[b] && pids[a] != Word(getpid()));
}

CASE(a_stream_belongs_to_its_context) {
    rtContext_t first, second;
    void *flags[2];
    RT(rtCtxCreate(&first, RT_CTX_NORMAL_MODE, 0));
    RT(rtCtxGetOverflowAddr(flags));
    rtStream_t stream = new_stream();
    RT(rtCtxCreate(&second, RT_CTX_GEN_MODE, 0));
    RT(rtCtxGetOverflowAddr(flags + 1));
    CHECK(flags[0] != flags[1]);
    REFUSED(try_launch(stream, kernel("nothing")), STREAM_CONTEXT, "another");
    RT(rtCtxSetCurrent(first));
    launch(stream, "forever");
    RT(rtCtxDestroy(first));
    REFUSED(sync(stream), INVALID_HANDLE, "no live stream");
    REFUSED(sync(nullptr), CONTEXT_NULL, "destroyed");
    REFUSED(rtCtxSetCurrent(first), INVALID_HANDLE, "no live context");
    RT(rtCtxSetCurrent(second));
    launch(nullptr, "nothing");
    RT(sync(nullptr));
}

CASE(a_reset_waits_and_releases_everything) {
    size_t before, after, total;
    RT(rtSetDevice(1));
    RT(rtMemGetInfo(&before, &total));
    rtStream_t stream = new_stream();
    rtEvent_t event = new_event();
    volatile Word *memory = words(1 << 20);
    Model model;
    launch(model.head(), "increment", {memory});
    model.load();
    Hurdle hurdle(stream);
    hurdle.await();
    model.start();
    void *stub = kernel("gate"), *seen;
    RT(rtMallocHost(&seen, 8));
    RT(rtMemcpyAsync(seen, 8, raw(memory), 8, RT_MEMCPY_DEVICE_TO_HOST, model.runner));
    std::thread opener([&] { settle(), hurdle.open(); });
    RT(rtDeviceReset(1));
    opener.join();
    CHECK_EQ(*static_cast<Word *>(seen), 1);
    RT(rtFreeHost(seen));
    RT(rtSetDevice(1));
    REFUSED(rtFree(raw(memory)), PARAM_INVALID, "reset");
    REFUSED(rtStreamDestroy(stream), INVALID_HANDLE, "reset");
    REFUSED(rtEventDestroy(event), INVALID_HANDLE, "event");
    REFUSED(rtModelDestroy(model.handle), INVALID_HANDLE, "model");
    REFUSED(try_launch(nullptr, stub), KERNEL_LOOKUP, "no function");
    EVENTUALLY(rtMemGetInfo(&after, &total) == 0 && after == before);
}

CASE(the_last_thread_to_reset_a_device_releases_it) {
    RT(rtSetDevice(0));
    volatile Word *memory = words();
    std::thread([] { RT(rtSetDevice(0)), RT(rtDeviceReset(0)); }).join();
    RT(rtMemset(raw(memory), 8, 1, 8));
    RT(rtDeviceReset(0));
    REFUSED(rtMemset(raw(memory), 8, 1, 8), PARAM_INVALID, "freed");
}

CASE(memory_is_checked) {
    void *memory, *managed, *host;
    char bytes[256] = "text";
    REFUSED(rtMalloc(&memory, 0, 0), PARAM_INVALID, "size is 0");
    REFUSED(rtMalloc(nullptr, 8, 0), PARAM_INVALID, "null");
    REFUSED(rtMalloc(&memory, ~Word(0), 0), MEMORY_ALLOCATION, "no room");
    RT(rtMalloc(&memory, 100, 1));
    CHECK_EQ(reinterpret_cast<Word>(memory) % 64, 0);
    RT(rtMemcpy(nullptr, 0, nullptr, 0, RT_MEMCPY_HOST_TO_DEVICE));
    REFUSED(rtMemcpy(memory, 4, bytes, 5, RT_MEMCPY_HOST_TO_DEVICE), PARAM_INVALID, "do not fit");
    REFUSED(rtMemcpy(memory, 8, nullptr, 8, RT_MEMCPY_HOST_TO_DEVICE), PARAM_INVALID, "source is null");
    REFUSED(rtMemcpy(memory, 256, bytes, 101, RT_MEMCPY_HOST_TO_DEVICE), PARAM_INVALID, "1 bytes past the end");
    REFUSED(rtMemcpyAsync(bytes, 256, memory, 128, RT_MEMCPY_DEFAULT, nullptr), PARAM_INVALID, "28 bytes past the end");
    REFUSED(rtMemcpy(bytes, 8, bytes + 8, 8, RT_MEMCPY_HOST_TO_DEVICE), PARAM_INVALID, "not device memory");
    REFUSED(rtMemcpy(memory, 8, bytes, 8, 9), PARAM_INVALID, "kind is 9");
    RT(rtMemAllocManaged(&managed, 8, RT_MEMORY_SPM));
    RT(rtMallocHost(&host, 8));
    REFUSED(rtFree(managed), PARAM_INVALID, "Managed");
    REFUSED(rtFree(static_cast<char *>(memory) + 8), PARAM_INVALID, "not the start");
    RT(rtMemFreeManaged(managed)), RT(rtFreeHost(host)), RT(rtFree(memory));
    REFUSED(rtFree(memory), PARAM_INVALID, "freed already");
    REFUSED(rtMemcpy(bytes, 8, memory, 8, RT_MEMCPY_DEVICE_TO_HOST), PARAM_INVALID, "was it freed");
    REFUSED(rtMemcpyAsyncPtrV2(nullptr, 0, 0, 0, nullptr, nullptr), FEATURE_NOT_SUPPORT, "not supported");
}

CASE(reasons_go_to_the_log_that_is_set) {
    setenv("DISTWORKER_CPU_LOG", scratch("log").c_str(), 1);
    void *memory = raw(words());
    RT(rtFree(memory));
    CHECK(rtFree(memory) != 0);
    launch(nullptr, "crash");
    CHECK(sync(nullptr) != 0);
    for (const char *part : {"rtFree: ", "freed already", "ACL_ERROR_RT_PARAM_INVALID 107000", "\"crash\"", "SIGSEGV"})
        CHECK_CONTAINS(read_file(scratch("log")).c_str(), part);
}

CASE(every_kind_of_copy_copies) {
    volatile Word *a = words(), *b = words(), *pointers = words(2);
    Word host = 0, back = 0;
    pointers[0] = Slot(a).value, pointers[1] = Slot(b).value;
    const struct {
        uint32_t kind;
        const volatile Word *to, *from;
    } copies[] = {{0, &back, &host}, {1, a, &host}, {2, &back, a}, {3, b, a}, {4, b, &host}, {6, a, &host}, {7, &back, b}, {8, a, b}};
    Word value = 0;
    for (const auto &[kind, to, from] : copies)
        for (bool is_async : {false, true}) {
            *static_cast<Word *>(raw(from)) = ++value;
            RT(is_async ? rtMemcpyAsync(raw(to), 8, raw(from), 8, kind, nullptr) : rtMemcpy(raw(to), 8, raw(from), 8, kind));
            RT(sync(nullptr));
            CHECK_EQ(*to, value);
        }
    *a = 99;
    RT(rtMemcpyAsync(raw(pointers + 1), 8, raw(pointers), 8, RT_MEMCPY_ADDR_DEVICE_TO_DEVICE, nullptr));
    RT(sync(nullptr));
    CHECK_EQ(*b, 99);
    RT(rtMemcpyAsync(raw(pointers + 1), 80, raw(pointers), 80, RT_MEMCPY_ADDR_DEVICE_TO_DEVICE, nullptr));
    REFUSED(sync(nullptr), SYS_DMA, "past the end");
}

CASE(a_stream_is_asynchronous_and_in_order) {
    rtStream_t stream = new_stream(), other = new_stream();
    volatile Word *cell = words(), *elsewhere = words();
    Word *seen;
    RT(rtMallocHost(reinterpret_cast<void **>(&seen), 8));
    Latch latch(stream);
    launch(stream, "store", {cell, 41});
    launch(stream, "increment", {cell});
    RT(rtMemcpyAsync(seen, 8, raw(cell), 8, RT_MEMCPY_DEVICE_TO_HOST, stream));
    launch(other, "store", {elsewhere, 1});
    RT(sync(other));
    check_busy(stream);
    CHECK(*cell == 0 && *elsewhere == 1);
    REFUSED(rtStreamSynchronizeWithTimeout(stream, 0), PARAM_INVALID, "timeout is 0");
    latch.open();
    RT(rtStreamSynchronizeWithTimeout(stream, -1));
    CHECK_EQ(*seen, 42);
}

CASE(a_stream_goes_on_while_the_caller_is_away) {
    volatile Word *cell = words(), *copy = words();
    rtEvent_t event = new_event();
    for (int i = 0; i < 100; i++) launch(nullptr, "increment", {cell}), RT(rtEventRecord(event, nullptr));
    RT(rtMemcpyAsync(raw(copy), 8, raw(cell), 8, RT_MEMCPY_DEVICE_TO_DEVICE, nullptr));
    EVENTUALLY(*copy == 100);
}

CASE(threads_share_a_stream_past_its_depth) {
    rtStream_t stream = new_stream();
    volatile Word *cell = words();
    void *stub = kernel("increment");
    const auto fill = [&] {
        for (int i = 0; i < 15000; i++) RT(try_launch(stream, stub, {cell}));
    };
    Latch latch(stream);
    for (int i = 0; i < 4096; i++) RT(try_launch(stream, stub, {cell}));
    std::thread a(fill), b(fill);
    settle();
    latch.open();
    a.join(), b.join();
    RT(rtDeviceSynchronize());
    CHECK_EQ(*cell, 34096);
}

CASE(destroy_drains_and_force_does_not) {
    volatile Word *cell = words();
    rtStream_t patient = new_stream(), doomed = new_stream(), follower = new_stream();
    for (int i = 0; i < 500; i++) launch(patient, "increment", {cell});
    RT(rtStreamDestroy(patient));
    CHECK_EQ(*cell, 500);
    REFUSED(rtStreamDestroy(patient), INVALID_HANDLE, "destroyed");
    REFUSED(rtStreamDestroy(nullptr), PARAM_INVALID, "null");
    REFUSED(rtStreamDestroyForce(nullptr), PARAM_INVALID, "null");

    rtEvent_t event = new_event();
    Hurdle(doomed).await();
    launch(doomed, "increment", {cell});
    Latch never(doomed);
    RT(rtMemsetAsync(raw(cell), 8, 0, 8, doomed));
    RT(rtEventRecord(event, doomed));
    RT(rtStreamWaitEvent(follower, event));
    RT(rtStreamDestroyForce(doomed));
    REFUSED(sync(follower), DEVICE_TASK_ABORT, "destroyed");
    launch(follower, "increment", {cell});
    RT(sync(follower));
    CHECK_EQ(*cell, 501);
}

CASE(a_wait_covers_the_latest_record_and_no_later_one) {
    rtStream_t a = new_stream(), b = new_stream();
    rtEvent_t event = new_event(), start = new_event();
    float ms;
    REFUSED(rtStreamWaitEvent(b, event), PARAM_INVALID, "ACL_EVENT_SYNC");
    REFUSED(rtEventElapsedTime(&ms, start, event), EVENT_TIMESTAMP_INVALID, "not been recorded");
    RT(rtEventRecord(start, a));
    Latch first(a);
    RT(rtEventRecord(event, a));
    RT(rtStreamWaitEvent(b, event));
    Latch second(a);
    RT(rtEventRecord(event, a));
    check_busy(b);
    first.open();
    RT(sync(b));
    second.open();
    RT(rtEventSynchronize(event));
    RT(rtEventElapsedTime(&ms, start, event));
    CHECK(ms >= 29);
    REFUSED(rtEventElapsedTime(&ms, event, start), EVENT_TIMESTAMP_REVERSAL, "came first");
    RT(rtEventReset(event, a));
    REFUSED(rtStreamWaitEvent(b, event), PARAM_INVALID, "reset");
}

CASE(early_waits_with_a_reset_between_need_a_record_each) {
    rtStream_t a = new_stream(), b = new_stream();
    rtEvent_t event = new_event(RT_EVENT_WITH_FLAG);
    for (int i = 0; i < 2; i++) RT(rtStreamWaitEvent(b, event)), RT(rtEventReset(event, b));
    RT(rtEventRecord(event, a));
    check_busy(b);
    RT(rtEventRecord(event, a));
    RT(sync(b));
}

CASE(a_notify_lets_one_wait_pass) {
    rtStream_t a = new_stream(), b = new_stream();
    rtNotify_t notify;
    RT(rtNotifyCreate(0, &notify));
    RT(rtNotifyRecord(notify, a));
    RT(rtNotifyWait(notify, b));
    RT(sync(b));
    RT(rtNotifyWait(notify, b));
    check_busy(b);
    RT(rtNotifyRecord(notify, a));
    RT(sync(b));
    RT(rtNotifyWait(notify, b));
    RT(rtNotifyDestroy(notify));
    REFUSED(sync(b), INVALID_HANDLE, "destroyed before");
    REFUSED(rtNotifyRecord(notify, a), INVALID_HANDLE, "no live notify");
}

CASE(a_wait_that_nothing_ends_times_out) {
    setenv("DISTWORKER_CPU_WAIT_TIMEOUT_MS", "20", 1);
    Latch never(nullptr);
    REFUSED(rtStreamSynchronize(nullptr), WAIT_TIMEOUT, "DISTWORKER_CPU_WAIT_TIMEOUT_MS");
}

namespace {

void count_to_one() {
    volatile Word *cell = words();
    launch(nullptr, "increment", {cell});
    RT(sync(nullptr));
    CHECK_EQ(*cell, 1);
}

}  // namespace

CASE(a_forked_process_has_devices_of_its_own) {
    RT(rtSetDevice(1));
    static rtStream_t inherited = new_stream();
    count_to_one();
    in_fork([] { REFUSED(sync(inherited), INVALID_HANDLE, "no live stream"), count_to_one(); });
    count_to_one();
}

CASE(the_chips_end_with_the_process) {
    in_fork([] { Hurdle(nullptr).await(), CHECK(count_descendants() > 8); });
    EVENTUALLY(count_descendants() == 0);
}

namespace {

/// A task of another library, as a collective is.
struct Guest {
    Count runs, releases, drops;
    int32_t (*body)(Guest &, const DistCpuRun *) = [](Guest &, const DistCpuRun *) { return 0; };
    Count *shared = nullptr;

    int32_t add_to(rtStream_t stream) {
        const auto run = [](void *user, const DistCpuRun *run) {
            Guest &guest = *static_cast<Guest *>(user);
            return guest.runs.add(), guest.body(guest, run);
        };
        const DistCpuTask task{sizeof task, "guest", run, [](void *user) { static_cast<Guest *>(user)->releases.add(); }, this,
                               [](void *user) { static_cast<Guest *>(user)->drops.add(); }};
        return dist_cpu_stream_enqueue(stream, &task);
    }
};

}  // namespace

CASE(tasks_of_other_libraries_may_wait_for_each_other) {
    Count meeting;
    Guest guests[12];
    for (Guest &guest : guests) {
        guest.shared = &meeting;
        guest.body = [](Guest &self, const DistCpuRun *) { return self.shared->meet(12), 0; };
        RT(guest.add_to(new_stream()));
    }
    RT(rtDeviceSynchronize());
    for (Guest &guest : guests) guest.releases.await(1), CHECK_EQ(guest.runs, 1);
}

CASE(a_task_from_a_newer_header_works_unless_it_uses_a_new_field) {
    struct {
        DistCpuTask known;
        uint64_t added;
    } task{{sizeof task, "newer", [](void *, const DistCpuRun *) { return 0; }, nullptr, nullptr, nullptr}, 0};
    RT(rtSetDevice(0)), RT(dist_cpu_stream_enqueue(nullptr, &task.known)), RT(sync(nullptr));
    task.added = 1;
    REFUSED(dist_cpu_stream_enqueue(nullptr, &task.known), PARAM_INVALID, "newer header");
    task.known.size = offsetof(DistCpuTask, dropped);
    RT(dist_cpu_stream_enqueue(nullptr, &task.known)), RT(sync(nullptr));
    task.known.size = 0;
    REFUSED(dist_cpu_stream_enqueue(nullptr, &task.known), PARAM_INVALID, "size is 0");
}

CASE(a_task_of_another_library_fails_and_stops) {
    Guest failing, endless, dropped;
    rtStream_t stream = new_stream();
    failing.body = [](Guest &, const DistCpuRun *run) {
        REFUSED(sync(nullptr), FEATURE_NOT_SUPPORT, "wait for itself");
        return dist_cpu_run_explain(run, "rank 1 is gone"), ACL_ERROR_RT_IPC_ERROR;
    };
    endless.body = [](Guest &, const DistCpuRun *run) {
        EVENTUALLY(dist_cpu_run_should_stop(run));
        return 1;
    };
    RT(failing.add_to(stream));
    REFUSED(sync(stream), IPC_ERROR, "rank 1 is gone");
    RT(endless.add_to(stream)), RT(dropped.add_to(stream));
    endless.runs.await(1);
    RT(rtStreamDestroyForce(stream));
    for (Guest *guest : {&failing, &endless, &dropped}) guest->releases.await(1);
    CHECK(dropped.runs == 0 && dropped.drops == 1 && failing.drops == 0 && endless.drops == 0);
    REFUSED(dropped.add_to(stream), INVALID_HANDLE, "no live stream");
    CHECK_EQ(dropped.releases, 2);
}

CASE(tasks_of_another_library_in_a_row_each_fail_alone_unless_the_stream_stops) {
    for (bool stops : {false, true}) {
        Count opened;
        Guest first, failing, last;
        first.shared = &opened;
        first.body = [](Guest &self, const DistCpuRun *) { return self.shared->await(1), 0; };
        failing.body = [](Guest &, const DistCpuRun *) { return ACL_ERROR_RT_IPC_ERROR; };
        rtStream_t stream = new_stream();
        RT(rtStreamSetMode(stream, stops));
        RT(first.add_to(stream)), RT(failing.add_to(stream)), RT(last.add_to(stream));
        opened.add();
        REFUSED(sync(stream), IPC_ERROR, "task 1 of stream");
        for (Guest *guest : {&first, &failing, &last}) guest->releases.await(1);
        CHECK(last.runs == !stops && last.drops == stops);
    }
}

CASE(a_long_row_of_tasks_of_another_library_leaves_the_stream_its_depth) {
    Count all_added;
    Guest quick, slow;
    slow.shared = &all_added;
    slow.body = [](Guest &self, const DistCpuRun *) { return self.shared->await(1), 0; };
    rtStream_t stream = new_stream();
    Latch latch(stream);
    for (int i = 0; i < 5000; i++) RT(quick.add_to(stream));
    RT(slow.add_to(stream));
    latch.open();
    // As a collective does whose other rank this thread has yet to queue, it waits for these calls.
    for (int i = 0; i < 4095; i++) RT(quick.add_to(stream));
    all_added.add();
    RT(sync(stream));
    quick.releases.await(9095), CHECK_EQ(quick.runs, 9095);
}

CASE(a_model_replays_and_stops_tasks_of_other_libraries) {
    static volatile Word *cell = words();
    Guest checker, endless;
    checker.body = [](Guest &self, const DistCpuRun *) { return int32_t(*cell != self.runs); };
    endless.body = [](Guest &, const DistCpuRun *run) {
        EVENTUALLY(dist_cpu_run_should_stop(run));
        return 0;
    };
    Model model, failing;
    rtStream_t stream = model.head();
    RT(dist_cpu_check_memory(raw(cell), 8, false));
    REFUSED(dist_cpu_check_memory(raw(cell), 9, true), PARAM_INVALID, "past the end");
    launch(stream, "increment", {cell});
    RT(checker.add_to(stream));
    model.load();
    for (int run = 0; run < 3; run++) RT(model.run());
    CHECK(checker.runs == 3 && checker.releases == 0);
    RT(rtModelDestroy(model.handle));
    checker.releases.await(1);

    RT(endless.add_to(failing.head()));
    launch(failing.head(), "refuse");
    failing.load();
    REFUSED(failing.run(), MODEL_EXECUTE, "gave 5");
}
