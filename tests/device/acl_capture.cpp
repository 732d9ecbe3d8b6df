// ACL: models that are captured from streams, and those that are built.
#include "acl.hpp"

namespace {

template <class Body> aclmdlRI capture(aclrtStream stream, Body body) {
    aclmdlRI model;
    RT(aclmdlRICaptureBegin(stream, ACL_MODEL_RI_CAPTURE_MODE_GLOBAL));
    body();
    RT(aclmdlRICaptureEnd(stream, &model));
    return model;
}

aclmdlRICaptureStatus status_of(aclrtStream stream) {
    aclmdlRICaptureStatus status;
    return RT(aclmdlRICaptureGetInfo(stream, &status, nullptr)), status;
}

aclError run(aclmdlRI model, aclrtStream stream) { return RT(aclmdlRIExecuteAsync(model, stream)), sync(stream); }

}  // namespace

CASE(a_capture_spreads_by_events_and_is_replayed_in_order) {
    aclrtStream a = new_stream(), b = new_stream();
    aclrtEvent event = reusable_event();
    volatile Word *cells = words(3), *gate = words(2);
    kernel("increment"), kernel("gate");
    aclmdlRI model = capture(a, [&] {
        launch(a, "gate", {gate}), launch(a, "increment", {cells});
        RT(aclrtRecordEvent(event, a)), RT(aclrtStreamWaitEvent(b, event));
        CHECK_EQ(status_of(b), ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE);
        RT(copy_word(cells + 1, cells, b));
        RT(aclrtLaunchHostFunc(b, [](void *word) { *static_cast<Word *>(word) *= 10; }, raw(cells + 1)));
        RT(aclrtRecordEvent(event, b)), RT(aclrtStreamWaitEvent(a, event));
        RT(copy_word(cells + 2, cells + 1, a));
    });
    CHECK(status_of(b) == ACL_MODEL_RI_CAPTURE_STATUS_NONE && is_idle(a) && cells[0] == 0);
    RT(aclrtDestroyEvent(event)), RT(aclrtDestroyStream(b));
    for (Word round = 1; round <= 3; round++) {
        gate[1] = 0;
        RT(aclmdlRIExecuteAsync(model, a));
        check_busy(a);
        gate[1] = 1;
        RT(sync(a));
        CHECK_EQ(cells[2], 10 * round);
    }
    RT(aclmdlRIDestroy(model));
    REFUSED(run(capture(a, [&] { launch(a, "refuse"); }), a), MODEL_EXECUTE, "gave 5");
}

CASE(a_capture_refuses_what_it_cannot_replay) {
    aclrtStream a = new_stream(), b = new_stream();
    aclrtEvent event = reusable_event(), earlier = reusable_event();
    volatile Word *cell = words();
    Word host = 0;
    aclmdlRI model;
    RT(aclrtRecordEvent(earlier, b));
    REFUSED(aclmdlRICaptureBegin(nullptr, ACL_MODEL_RI_CAPTURE_MODE_GLOBAL), STREAM_CAPTURE_IMPLICIT, "default");
    REFUSED(aclmdlRICaptureEnd(a, &model), STREAM_NOT_CAPTURED, "not being captured");
    capture(a, [&] {
        REFUSED(aclmdlRICaptureBegin(a, ACL_MODEL_RI_CAPTURE_MODE_GLOBAL), STREAM_CAPTURED, "already");
        REFUSED(copy_word(cell, &host, a), PARAM_INVALID, "pinned");
        REFUSED(aclrtStreamWaitEvent(a, earlier), CAPTURE_DEPENDENCY, "not recorded in this capture");
        REFUSED(aclrtMemset(raw(cell), 8, 0, 8), CAPTURE_MODE_NOT_SUPPORT, "forbids");
        aclmdlRICaptureMode mode = ACL_MODEL_RI_CAPTURE_MODE_RELAXED;
        RT(aclmdlRICaptureThreadExchangeMode(&mode)), CHECK_EQ(mode, ACL_MODEL_RI_CAPTURE_MODE_GLOBAL);
        RT(aclrtMemset(raw(cell), 8, 0, 8));
        std::thread([&] { REFUSED(aclmdlRICaptureEnd(a, &model), STREAM_CAPTURE_WRONG_THREAD, "another thread"); }).join();
    });

    RT(aclmdlRICaptureBegin(a, ACL_MODEL_RI_CAPTURE_MODE_RELAXED));
    REFUSED(sync(a), STREAM_CAPTURED, "synchronised");
    CHECK_EQ(status_of(a), ACL_MODEL_RI_CAPTURE_STATUS_INVALIDATED);
    REFUSED(aclmdlRICaptureEnd(a, &model), STREAM_CAPTURE_INVALIDATED, "refused");

    RT(aclmdlRICaptureBegin(a, ACL_MODEL_RI_CAPTURE_MODE_RELAXED));
    RT(aclrtRecordEvent(event, a)), RT(aclrtStreamWaitEvent(b, event)), launch(b, "increment", {cell});
    REFUSED(aclrtSynchronizeEvent(event), EVENT_CAPTURED, "in a capture");
    REFUSED(aclmdlRICaptureEnd(b, &model), STREAM_CAPTURE_UNMATCHED, "another stream");
    REFUSED(aclmdlRICaptureEnd(a, &model), STREAM_UNJOINED, "nothing waits");
    launch(b, "increment", {cell}), RT(sync(b));
    CHECK(!model && *cell == 1);
    RT(aclmdlRICaptureBegin(a, ACL_MODEL_RI_CAPTURE_MODE_RELAXED)), RT(aclrtResetDeviceForce(0));
}

CASE(external_events_order_each_run_with_other_streams) {
    aclrtStream a = new_stream(), before = new_stream(), after = new_stream();
    aclrtEvent ready = reusable_event(), done = reusable_event();
    volatile Word *cells = words(3);
    REFUSED(aclrtRecordEventWithFlag(done, a, ACL_EVENT_RECORD_EXTERNAL), STREAM_NOT_CAPTURED, "not being captured");
    aclmdlRI model = capture(a, [&] {
        RT(aclrtStreamWaitEventWithFlag(a, ready, 0, ACL_EVENT_WAIT_EXTERNAL));
        RT(copy_word(cells + 1, cells, a));
        RT(aclrtRecordEventWithFlag(done, a, ACL_EVENT_RECORD_EXTERNAL));
    });
    for (int round = 1; round <= 3; round++) {
        Latch latch(before);
        launch(before, "store", {cells, round}), RT(aclrtRecordEvent(ready, before));
        RT(aclmdlRIExecuteAsync(model, a));
        RT(aclrtStreamWaitEvent(after, done)), RT(copy_word(cells + 2, cells + 1, after));
        check_busy(after);
        latch.open();
        RT(sync(after));
        CHECK_EQ(cells[2], round);
    }
    RT(sync(a));
    Latch never(a);
    RT(aclmdlRIExecuteAsync(model, a)), RT(aclrtStreamWaitEvent(after, done)), RT(aclrtStreamAbort(a));
    REFUSED(sync(after), DEVICE_TASK_ABORT, "dropped");
}

CASE(captured_tasks_are_updated_while_the_run_waits) {
    aclrtStream a = new_stream(), updater = new_stream();
    aclrtEvent go = new_event(ACL_EVENT_EXTERNAL);
    volatile Word *cell = words();
    aclrtTaskGrp group;
    kernel("store");
    aclmdlRI model = capture(a, [&] {
        RT(aclrtStreamWaitEvent(a, go)), RT(aclrtResetEvent(go, a));
        RT(aclmdlRICaptureTaskGrpBegin(a)), launch(a, "store", {cell, 1}), RT(aclmdlRICaptureTaskGrpEnd(a, &group));
    });
    for (int value : {5, 6}) {
        RT(aclmdlRIExecuteAsync(model, a));
        RT(aclmdlRICaptureTaskUpdateBegin(updater, group)), launch(updater, "store", {cell, value}), RT(aclmdlRICaptureTaskUpdateEnd(updater));
        check_busy(a), CHECK(*cell != Word(value));
        RT(aclrtRecordEvent(go, updater)), RT(sync(a));
        CHECK_EQ(*cell, value);
    }
    RT(aclmdlRICaptureTaskUpdateBegin(updater, group));
    REFUSED(aclmdlRICaptureTaskUpdateEnd(updater), PARAM_INVALID, "1 tasks, not 0");
    RT(aclmdlRIDestroy(model));
    REFUSED(aclmdlRICaptureTaskUpdateBegin(updater, group), INVALID_HANDLE, "no live");
}

CASE(a_word_picks_the_branch_of_a_captured_model) {
    aclrtStream stream = new_stream(), inner = new_stream();
    volatile Word *cell = words(), *picked = words();
    aclmdlRI branches[3];
    // Captures a conditional task, with `body` for each branch, and an increment after it.
    const auto conditional = [&](aclmdlRICondTaskType kind, uint32_t count, uint32_t initial, auto body) {
        return capture(stream, [&] {
            aclmdlRI model;
            aclmdlRICondHandle condition;
            uint64_t *word;
            RT(aclmdlRICaptureGetInfo(stream, nullptr, &model));
            RT(aclmdlRICondHandleCreate(model, initial, ACL_MODEL_RI_COND_HANDLE_ASSIGN_DEFAULT, &condition));
            RT(aclmdlRICondHandleGetCondPtr(condition, &word));
            if (!initial) RT(copy_word(word, picked, stream));
            RT(aclmdlRIAddCondTask({condition, kind, count, branches}, stream, 0));
            for (uint32_t i = 0; i < count; i++) {
                RT(aclmdlRICaptureToModelRIBegin(inner, branches[i], ACL_MODEL_RI_CAPTURE_MODE_GLOBAL));
                body(int(i), word);
                RT(aclmdlRICaptureEnd(inner, &branches[i]));
            }
            launch(stream, "increment", {cell});
        });
    };
    const auto result = [&](aclmdlRI model, Word value) { return *cell = 0, *picked = value, RT(run(model, stream)), Word(*cell); };
    const auto store = [&](int branch, uint64_t *) { launch(inner, "store", {cell, 10 * (branch + 1)}); };
    aclmdlRI model = conditional(ACL_MODEL_RI_COND_TYPE_IF, 2, 0, store);
    CHECK(result(model, 7) == 11 && result(model, 0) == 21);
    model = conditional(ACL_MODEL_RI_COND_TYPE_SWITCH, 3, 0, store);
    CHECK(result(model, 0) == 11 && result(model, 2) == 31 && result(model, 3) == 1);
    model = conditional(ACL_MODEL_RI_COND_TYPE_WHILE, 1, 5, [&](int, uint64_t *word) {
        launch(inner, "increment", {cell});
        RT(aclrtLaunchHostFunc(inner, [](void *left) { --*static_cast<Word *>(left); }, word));
    });
    CHECK(result(model, 0) == 6 && result(model, 0) == 6);
    REFUSED(aclmdlRIDestroy(branches[0]), PARAM_INVALID, "part of");
    RT(aclmdlRIDestroy(model));
    REFUSED(aclmdlRIDestroy(branches[0]), INVALID_HANDLE, "no live");
    REFUSED(run(conditional(ACL_MODEL_RI_COND_TYPE_WHILE, 1, 1, [&](int, uint64_t *) { launch(inner, "refuse"); }), stream), MODEL_EXECUTE, "gave 5");
    RT(aclmdlRIExecuteAsync(conditional(ACL_MODEL_RI_COND_TYPE_WHILE, 1, 1, store), stream));
    check_busy(stream), RT(aclrtStreamAbort(stream));
}

CASE(a_model_is_built_with_labels_and_switches) {
    aclmdlRI model;
    aclrtStream head, branch;
    aclrtLabel labels[2];
    aclrtLabelList list;
    volatile Word *counter = words(), *index = words(), *result = words();
    RT(aclmdlRIBuildBegin(&model, 0));
    for (aclrtStream *stream : {&head, &branch}) RT(aclrtCreateStreamWithConfig(stream, 0, ACL_STREAM_PERSISTENT));
    RT(aclmdlRIBindStream(model, head, ACL_MODEL_STREAM_FLAG_HEAD)), RT(aclmdlRIBindStream(model, branch, ACL_MODEL_STREAM_FLAG_DEFAULT));
    for (aclrtLabel &label : labels) RT(aclrtCreateLabel(&label));
    RT(aclrtCreateLabelList(labels, 2, &list));
    RT(aclrtSetLabel(labels[0], head));
    launch(head, "step", {counter, 4, index});
    RT(aclrtSwitchLabelByIndex(raw(index), 2, list, head)), RT(aclrtSetLabel(labels[1], head));
    RT(aclrtSwitchStream(raw(counter), ACL_RT_GREATER, raw(result), ACL_RT_SWITCH_INT64, branch, nullptr, head));
    RT(copy_word(result, counter, branch));
    RT(aclmdlRIEndTask(model, branch)), RT(aclmdlRIBuildEnd(model, nullptr));
    RT(run(model, new_stream()));
    CHECK_EQ(*result, 4);
    RT(aclmdlRIUnbindStream(model, head)), RT(aclmdlRIDestroy(model)), RT(aclrtDestroyLabelList(list));
}
