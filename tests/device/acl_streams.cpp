// ACL: streams, events, callbacks and the device's own tasks.
#include <pthread.h>

#include <atomic>
#include <cmath>
#include <vector>

#include "acl.hpp"

CASE(a_stream_keeps_its_configuration_and_is_watched) {
    static std::vector<std::pair<aclrtStream, aclrtStreamState>> seen;
    RT(aclrtRegStreamStateCallback("test", [](aclrtStream it, aclrtStreamState state, void *) { seen.push_back({it, state}); }, nullptr));
    aclrtStreamConfigHandle *config = aclrtCreateStreamConfigHandle();
    uint32_t flags = ACL_STREAM_FAST_LAUNCH | ACL_STREAM_FAST_SYNC, priority = 99;
    RT(aclrtSetStreamConfigOpt(config, ACL_RT_STREAM_FLAG, &flags, 4)), RT(aclrtSetStreamConfigOpt(config, ACL_RT_STREAM_PRIORITY, &priority, 4));
    ACL_REFUSED(aclrtSetStreamConfigOpt(config, ACL_RT_STREAM_PRIORITY, &priority, 2), INVALID_PARAM, "4 bytes");
    aclrtStream stream, persistent;
    RT(aclrtCreateStreamV2(&stream, config)), RT(aclrtDestroyStreamConfigHandle(config));
    RT(aclrtStreamGetFlags(stream, &flags)), RT(aclrtStreamGetPriority(stream, &priority));
    CHECK(flags == 3 && priority == 7);
    aclrtStreamAttrValue value{};
    value.userCustomTag = 17;
    RT(aclrtSetStreamAttribute(stream, ACL_STREAM_ATTR_USER_CUSTOM_TAG, &value));
    value = {};
    RT(aclrtGetStreamAttribute(stream, ACL_STREAM_ATTR_USER_CUSTOM_TAG, &value)), CHECK_EQ(value.userCustomTag, 17);
    launch(stream, "nothing");
    RT(aclrtDestroyStream(stream));
    RT(aclrtRegStreamStateCallback("test", nullptr, nullptr));
    RT(aclrtCreateStreamWithConfig(&persistent, 0, ACL_STREAM_PERSISTENT));
    REFUSED(try_launch(persistent, kernel("nothing")), STREAM_MODEL, "persistent");
    CHECK(seen == decltype(seen){{stream, ACL_RT_STREAM_STATE_CREATE_POST}, {stream, ACL_RT_STREAM_STATE_DESTROY_PRE}});
}

CASE(a_failure_mode_is_that_of_the_whole_context) {
    aclrtStream earlier = new_stream();
    RT(aclrtSetStreamFailureMode(new_stream(), ACL_STOP_ON_FAILURE));
    volatile Word *cell = words();
    for (aclrtStream stream : {earlier, new_stream()}) {
        Latch latch(stream);
        launch(stream, "refuse"), launch(stream, "increment", {cell});
        latch.open();
        REFUSED(sync(stream), AICORE_TRAP_EXCEPTION, "refuse");
    }
    CHECK_EQ(*cell, 0);
}

CASE(streams_and_events_are_queried) {
    aclrtStream a = new_stream(), b = new_stream();
    aclrtEvent plain = new_event(), event = reusable_event();
    aclrtEventWaitStatus waits;
    uint64_t microseconds;
    CHECK(!is_reached(plain) && is_reached(event));
    RT(aclrtStreamWaitEvent(b, event)), RT(sync(b));
    const double before = now_ms();
    Latch latch(a);
    RT(aclrtRecordEvent(event, a)), RT(aclrtRecordEvent(plain, a)), RT(aclrtStreamWaitEvent(b, plain));
    CHECK(!is_reached(event) && !is_idle(a) && !is_idle(b));
    RT(aclrtQueryEventWaitStatus(plain, &waits)), CHECK_EQ(waits, ACL_EVENT_WAIT_STATUS_NOT_READY);
    REFUSED(aclrtSynchronizeEventWithTimeout(event, 10), EVENT_SYNC_TIMEOUT, "10 ms");
    latch.open();
    EVENTUALLY(is_idle(a) && is_idle(b));
    CHECK(is_reached(event) && is_reached(plain));
    RT(aclrtQueryEventWaitStatus(plain, &waits)), CHECK_EQ(waits, ACL_EVENT_WAIT_STATUS_COMPLETE);
    RT(aclrtEventGetTimestamp(event, &microseconds)), CHECK(microseconds / 1e3 > before && microseconds / 1e3 <= now_ms());

    aclrtNotify notify;
    RT(aclrtCreateNotify(&notify, 0)), RT(aclrtWaitAndResetNotify(notify, b, 0));
    CHECK(!is_idle(b));
    RT(aclrtRecordNotify(notify, a)), RT(sync(b)), RT(aclrtDestroyNotify(notify));
}

CASE(an_abort_drops_tasks_and_leaves_the_stream_usable) {
    volatile Word *cell = words();
    aclrtStream stream = new_stream(), follower = new_stream();
    aclrtEvent event = new_event();
    const auto fill = [&] { Hurdle(stream).await(), launch(stream, "increment", {cell}); };
    fill();
    RT(aclrtRecordEvent(event, stream)), RT(aclrtStreamWaitEvent(follower, event));
    RT(aclrtStreamAbort(stream));
    REFUSED(sync(follower), DEVICE_TASK_ABORT, "aborted");
    RT(sync(stream));
    fill(), RT(aclrtStreamStop(stream));
    REFUSED(sync(stream), STREAM_ABORT, "stopped");
    fill(), RT(aclrtDeviceTaskAbort(0, 0));
    launch(stream, "increment", {cell}), RT(sync(stream));
    CHECK_EQ(*cell, 1);
}

namespace {

/// Doubles the word that it is given, and notes its thread.
pthread_t doubler;
void twice(void *word) { *static_cast<Word *>(word) *= 2, doubler = pthread_self(); }

}  // namespace

CASE(callbacks_run_in_their_place_in_the_stream) {
    aclrtStream stream = new_stream();
    volatile Word *cell = words();
    launch(stream, "store", {cell, 3});
    RT(aclrtLaunchHostFunc(stream, twice, raw(cell)));
    launch(stream, "increment", {cell}), RT(sync(stream));
    CHECK(*cell == 7 && doubler != pthread_self());

    REFUSED(aclrtLaunchCallback(twice, raw(cell), ACL_CALLBACK_BLOCK, stream), STREAM_NO_CB_REG, "subscribed");
    REFUSED(aclrtProcessReport(1), THREAD_SUBSCRIBE, "no stream");
    RT(aclrtSubscribeReport(pthread_self(), stream));
    REFUSED(aclrtSubscribeReport(1, stream), STREAM_SUBSCRIBE, "already");
    REFUSED(aclrtProcessReport(1), REPORT_TIMEOUT, "no callback");
    RT(aclrtLaunchCallback(twice, raw(cell), ACL_CALLBACK_BLOCK, stream));
    launch(stream, "increment", {cell});
    check_busy(stream);
    RT(aclrtProcessReport(-1)), RT(sync(stream));
    CHECK(*cell == 15 && doubler == pthread_self());
    RT(aclrtLaunchCallback(twice, raw(cell), ACL_CALLBACK_NO_BLOCK, stream)), RT(sync(stream));
    CHECK_EQ(*cell, 15);
    RT(aclrtProcessReport(-1)), CHECK_EQ(*cell, 30);
    RT(aclrtLaunchCallback(twice, raw(cell), ACL_CALLBACK_BLOCK, stream));
    RT(aclrtUnSubscribeReport(pthread_self(), stream));
    REFUSED(sync(stream), STREAM_NO_CB_REG, "unsubscribed");
}

CASE(the_exception_callback_names_the_task) {
    static uint32_t seen[4];
    RT(aclrtSetDevice(2));
    RT(aclrtSetExceptionInfoCallback([](aclrtExceptionInfo *info) {
        seen[0] = aclrtGetTaskIdFromExceptionInfo(info), seen[1] = aclrtGetStreamIdFromExceptionInfo(info);
        seen[2] = aclrtGetDeviceIdFromExceptionInfo(info), seen[3] = aclrtGetErrorCodeFromExceptionInfo(info);
    }));
    int32_t id;
    launch(nullptr, "nothing"), launch(nullptr, "refuse"), CHECK(sync(nullptr) != 0);
    RT(aclrtStreamGetId(nullptr, &id));
    CHECK(seen[0] == 1 && seen[1] == uint32_t(id) && seen[2] == 2 && seen[3] == ACL_ERROR_RT_AICORE_TRAP_EXCEPTION);
}

CASE(a_stream_waits_for_a_value) {
    aclrtStream a = new_stream(), b = new_stream();
    volatile Word *cell = words();
    const struct {
        uint32_t condition;
        Word value, too_little, enough;
    } waits[] = {{ACL_STREAM_WAIT_VALUE_GEQ, 5, ~Word(0), 6}, {ACL_STREAM_WAIT_VALUE_EQ, 5, 6, 5},
                 {ACL_STREAM_WAIT_VALUE_AND, 4, 3, 12}, {ACL_STREAM_WAIT_VALUE_NOR, 1, ~Word(1), ~Word(3)}};
    for (const auto &wait : waits) {
        *cell = wait.too_little;
        RT(aclrtValueWait(raw(cell), wait.value, wait.condition, a));
        check_busy(a);
        RT(aclrtValueWrite(raw(cell), wait.enough, 0, b)), RT(sync(a));
    }
    RT(aclrtValueWait(raw(cell), 7, ACL_STREAM_WAIT_VALUE_EQ, a));
    launch(b, "store", {cell, 7}), RT(sync(a));
    REFUSED(aclrtValueWrite(static_cast<char *>(raw(cell)) + 1, 0, 0, b), ADDR_UNALIGNED, "aligned");
    RT(aclrtValueWait(raw(cell), 8, ACL_STREAM_WAIT_VALUE_EQ, a)), RT(aclrtDestroyStreamForce(a));
}

CASE(processes_share_an_event) {
    aclrtStream stream = new_stream();
    aclrtEvent event = reusable_event(ACL_EVENT_IPC);
    aclrtIpcEventHandle handle;
    REFUSED(aclrtIpcGetEventHandle(reusable_event(), &handle), PARAM_INVALID, "ACL_EVENT_IPC");
    RT(aclrtIpcGetEventHandle(event, &handle));
    volatile Word *stage = pinned();
    Latch latch(stream);
    RT(aclrtRecordEvent(event, stream));
    std::thread opener([&] {
        EVENTUALLY(*stage == 1);
        latch.open();
    });
    in_fork([&] {
        aclrtEvent own;
        RT(aclrtIpcOpenEventHandle(handle, &own)), RT(aclrtStreamWaitEvent(nullptr, own));
        CHECK(!is_reached(own)), check_busy(nullptr);
        *stage = 1;
        RT(sync(nullptr));
        Latch never(nullptr);
        RT(aclrtRecordEvent(own, nullptr));
    });
    opener.join();
    REFUSED(aclrtSynchronizeEventWithTimeout(event, 10), EVENT_SYNC_TIMEOUT, "10 ms");
    RT(aclrtRecordEvent(event, stream)), RT(aclrtSynchronizeEvent(event));
}

CASE(the_device_reduces) {
    const auto reduce = [](auto to, auto from, aclrtReduceKind kind, aclDataType data_type) {
        auto *sides = static_cast<decltype(to) *>(raw(words(2)));
        sides[0] = sides[1] = to, sides[2] = sides[3] = from;
        RT(aclrtReduceAsync(sides, sides + 2, 2 * sizeof to, kind, data_type, nullptr, nullptr)), RT(sync(nullptr));
        return CHECK(sides[0] == sides[1] && sides[2] == from), sides[0];
    };
    CHECK(reduce(1.5f, 2.25f, ACL_RT_MEMCPY_SDMA_AUTOMATIC_SUM, ACL_FLOAT) == 3.75f);
    CHECK_EQ(reduce(int8_t(100), int8_t(100), ACL_RT_MEMCPY_SDMA_AUTOMATIC_SUM, ACL_INT8), -56);
    CHECK_EQ(reduce(-1, 1, ACL_RT_MEMCPY_SDMA_AUTOMATIC_MAX, ACL_INT32), 1);
    CHECK_EQ(reduce(~0u, 1u, ACL_RT_MEMCPY_SDMA_AUTOMATIC_MIN, ACL_UINT32), 1);
    CHECK_EQ(reduce(uint16_t(0x3c00), uint16_t(0x4000), ACL_RT_MEMCPY_SDMA_AUTOMATIC_SUM, ACL_FLOAT16), 0x4200);
    CHECK_EQ(reduce(uint16_t(0x3f80), uint16_t(0xc000), ACL_RT_MEMCPY_SDMA_AUTOMATIC_MIN, ACL_BF16), 0xc000);
}

CASE(the_device_draws_random_numbers) {
    constexpr Word COUNT = 20000;
    volatile Word *counter = words(2);
    void *result = raw(words(COUNT));
    const auto value = [](auto number) {
        aclrtRandomParaInfo info{};
        return memcpy(info.valueOrAddr, &number, info.size = sizeof number), info;
    };
    const auto draw = [&](aclrtRandomNumFuncType function, aclDataType data_type, auto a, auto b, Word count) {
        const aclrtRandomNumTaskInfo info{data_type, {function, {}}, nullptr, result, raw(counter), value(Word(7)), value(count), {}};
        aclrtRandomNumTaskInfo task = info;
        task.randomNumFuncParaInfo.paramInfo.uniformDisInfo = {value(a), value(b)};
        RT(aclrtRandomNumAsync(&task, nullptr, nullptr)), RT(sync(nullptr));
        return std::vector(static_cast<decltype(a) *>(result), static_cast<decltype(a) *>(result) + count);
    };
    const auto dice = draw(ACL_RT_RANDOM_NUM_FUNC_TYPE_UNIFORM_DIS, ACL_INT32, -2, 3, COUNT);
    int times[5] = {};
    for (int number : dice) CHECK(number >= -2 && number < 3), times[number + 2]++;
    for (int count : times) CHECK(std::abs(count - 4000) < 300);
    CHECK_EQ(*counter, COUNT);
    *counter = 100;
    CHECK(draw(ACL_RT_RANDOM_NUM_FUNC_TYPE_UNIFORM_DIS, ACL_INT32, -2, 3, 50) == std::vector(&dice[100], &dice[150]));

    double sum = 0, squares = 0;
    for (float number : draw(ACL_RT_RANDOM_NUM_FUNC_TYPE_NORMAL_DIS, ACL_FLOAT, 3.f, 2.f, COUNT)) sum += number, squares += (number - 3) * (number - 3);
    CHECK(std::abs(sum / COUNT - 3) < 0.1 && std::abs(squares / COUNT - 4) < 0.2);
    for (float number : draw(ACL_RT_RANDOM_NUM_FUNC_TYPE_TRUNCATED_NORMAL_DIS, ACL_FLOAT, 3.f, 2.f, COUNT)) CHECK(std::abs(number - 3) <= 4);
    draw(ACL_RT_RANDOM_NUM_FUNC_TYPE_DROPOUT_BITMASK, ACL_FLOAT, .25f, 0.f, COUNT);
    int kept = 0;
    for (Word i = 0; i < COUNT / 8; i++) kept += __builtin_popcount(static_cast<uint8_t *>(result)[i]);
    CHECK(std::abs(kept - 15000) < 400);
}

CASE(a_program_reads_and_clears_the_overflow_flags) {
    volatile Word *status = words(8), *flags;
    RT(rtCtxGetOverflowAddr(reinterpret_cast<void **>(const_cast<Word **>(&flags))));
    launch(nullptr, "store", {flags, 9});
    RT(aclrtGetOverflowStatus(raw(status), 64, nullptr)), RT(sync(nullptr)), CHECK_EQ(*status, 9);
    RT(aclrtResetOverflowStatus(nullptr));
    RT(aclrtGetOverflowStatus(raw(status), 64, nullptr)), RT(sync(nullptr)), CHECK_EQ(*status, 0);
}
