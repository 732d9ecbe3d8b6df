// Models: recording, replay, and what they refuse. serial.cpp covers their control flow.
#include "cpu.hpp"

CASE(a_bound_stream_records) {
    volatile Word *cell = words();
    Model model, other;
    uint32_t task = 9, id = 9;
    RT(rtModelGetTaskId(model.handle, &task, &id));
    rtStream_t stream = model.head();
    REFUSED(rtModelBindStream(other.handle, stream, 0), STREAM_MODEL, "already");
    for (uint32_t flag : {1u, 0x7fffffffu, 0xffffffffu}) launch(model.bind(flag), "crash");
    for (int i = 0; i < 5000; i++) launch(stream, "increment", {cell});
    int32_t own;
    RT(rtModelGetTaskId(model.handle, &task, &id)), RT(rtGetStreamId(stream, &own));
    CHECK(task == 4999 && id == uint32_t(own));
    RT(sync(stream));
    REFUSED(rtModelExecute(model.handle, model.runner, 0), MODEL_EXECUTE, "rtModelLoadComplete");
    model.load();
    REFUSED(try_launch(stream, kernel("nothing")), STREAM_MODEL, "after rtModelLoadComplete");
    REFUSED(rtModelExecute(model.handle, stream, 0), STREAM_MODEL, "plain stream");
    CHECK_EQ(*cell, 0);

    Latch latch(model.runner);
    model.start(), model.start();
    REFUSED(rtModelDestroy(model.handle), MODEL_EXECUTE, "still executing");
    REFUSED(rtStreamDestroy(stream), STREAM_MODEL, "still bound");
    latch.open();
    RT(model.run());
    CHECK_EQ(*cell, 15000);
    RT(rtModelUnbindStream(model.handle, stream));
    REFUSED(rtModelExecute(model.handle, model.runner, 0), MODEL_EXECUTE, "unbound");
    REFUSED(try_launch(stream, kernel("nothing")), STREAM_MODEL, "persistent");
    REFUSED(rtStreamActive(model.runner, other.runner), STREAM_MODEL, "bound to a model");
    RT(rtStreamDestroy(stream)), RT(rtModelDestroy(model.handle));
}

CASE(arguments_are_read_in_place_unless_the_stream_copies_them) {
    volatile Word *cells = words(2), *args = words(4);
    Model model;
    for (int i : {0, 1}) {
        args[2 * i] = Slot(cells + i).value, args[2 * i + 1] = 1;
        RT(rtKernelLaunch(kernel("store"), 1, raw(args + 2 * i), 16, nullptr, model.bind(0, i ? RT_STREAM_FORCE_COPY : 0)));
        args[2 * i + 1] = 2;
    }
    model.load();
    RT(model.run());
    CHECK(cells[0] == 2 && cells[1] == 1);
    RT(rtFree(raw(args)));
    REFUSED(model.run(), MODEL_EXECUTE, "has been freed");
}

CASE(a_failure_stops_the_whole_run_and_the_next_starts_clean) {
    volatile Word *cell = words(), *choice = words(2);
    Model model;
    rtStream_t first = model.head(), second = model.head(), bad = model.waiting();
    rtEvent_t event = new_event();
    RT(rtStreamWaitEvent(second, event)), RT(rtEventReset(event, second));
    launch(second, "increment", {cell});
    RT(rtStreamSwitchEx(raw(choice), RT_EQUAL, raw(choice + 1), bad, first, RT_SWITCH_INT64));
    RT(rtEventRecord(event, first));
    launch(bad, "crash");
    launch(bad, "increment", {cell});
    model.load();
    REFUSED(model.run(), MODEL_EXECUTE, "SIGSEGV");
    *choice = 1;
    RT(model.run());
    CHECK_EQ(*cell, 1);
    kernel("crash");
    *choice = 0;
    RT(rtDevBinaryUnRegister(kernel("crash")));
    REFUSED(model.run(), MODEL_EXECUTE, "unregistered");
}

CASE(a_loop_without_an_exit_is_refused_at_the_load) {
    Model by_label, by_activation, unset;
    rtStream_t stream = by_label.head();
    rtLabel_t label = new_label(stream);
    RT(rtLabelSet(label, stream));
    launch(stream, "nothing");
    RT(rtLabelGotoEx(label, stream));
    REFUSED(rtModelLoadComplete(by_label.handle), MODEL_EXECUTE, "can never finish");

    rtStream_t a = by_activation.head(), b = by_activation.waiting();
    REFUSED(rtStreamActive(stream, a), STREAM_MODEL, "same model");
    REFUSED(rtLabelSet(label, a), PARAM_INVALID, "another stream");
    RT(rtStreamActive(b, a)), RT(rtStreamActive(a, b));
    REFUSED(rtModelLoadComplete(by_activation.handle), MODEL_EXECUTE, "can never finish");

    stream = unset.head();
    RT(rtLabelGotoEx(new_label(stream), stream));
    REFUSED(rtModelLoadComplete(unset.handle), PARAM_INVALID, "has not set");
}

CASE(a_run_that_can_never_finish_fails) {
    Model crossed, idle, chatty;
    rtEvent_t events[] = {new_event(), new_event()};
    for (int i : {0, 1}) {
        rtStream_t stream = crossed.head();
        RT(rtStreamWaitEvent(stream, events[i])), RT(rtEventRecord(events[1 - i], stream));
    }
    crossed.load();
    REFUSED(crossed.run(), MODEL_EXECUTE, "nothing will record");

    void *zero = raw(words());
    for (Model *model : {&idle, &chatty}) {
        rtStream_t stream = model->head();
        rtEvent_t event = new_event();
        if (model == &chatty) RT(rtProfilerTrace(1, false, 0, stream));
        RT(rtEventRecord(event, stream)), RT(rtStreamWaitEvent(stream, event));
        RT(rtStreamSwitchEx(zero, RT_EQUAL, zero, stream, stream, RT_SWITCH_INT32));
        model->load();
        REFUSED(model->run(), MODEL_EXECUTE, "does no work");
    }
}

CASE(a_stream_that_polls_does_not_use_up_the_branches_of_another) {
    volatile Word *cell = words(), *goal = words();
    *goal = 3;
    Model model;
    rtStream_t poller = model.head(), worker = model.head();
    RT(rtStreamSwitchEx(raw(cell), RT_LESS, raw(goal), poller, poller, RT_SWITCH_INT64));
    launch(poller, "increment", {cell});
    // The poller runs out of branches during each marker, which writes nothing, and gets new ones
    // from each kernel. The records keep these apart.
    for (Word step = 0; step < *goal; step++) {
        RT(rtProfilerTrace(1, false, 0, worker)), RT(rtEventRecord(new_event(), worker));
        launch(worker, "increment", {cell}), RT(rtEventRecord(new_event(), worker));
    }
    model.load();
    RT(model.run());
    CHECK_EQ(*cell, 4);
}

CASE(a_wait_for_something_outside_the_model_has_a_limit) {
    setenv("DISTWORKER_CPU_WAIT_TIMEOUT_MS", "20", 1);
    Model for_notify, for_event, recorder;
    rtNotify_t notify;
    RT(rtNotifyCreate(0, &notify)), RT(rtNotifyWait(notify, for_notify.head()));
    for_notify.load();
    REFUSED(for_notify.run(), MODEL_EXECUTE, "nothing recorded the notify within 20 ms");

    // Nothing can record this event when the wait begins. Then a model that could is loaded, and never run.
    rtEvent_t event = new_event();
    RT(rtStreamWaitEvent(for_event.head(), event));
    Hurdle hurdle(for_event.head());
    for_event.load(), for_event.start();
    hurdle.await();
    RT(rtEventRecord(event, recorder.head()));
    recorder.load();
    hurdle.open();
    REFUSED(sync(for_event.runner), MODEL_EXECUTE, "nothing recorded the event within 20 ms");
}

CASE(an_endless_run_ends_with_its_stream) {
    volatile Word *cell = words(), *zero = words();
    Model model;
    rtStream_t stream = model.head();
    launch(stream, "increment", {cell});
    RT(rtMemsetAsync(raw(zero), 8, 0, 8, stream));
    RT(rtStreamSwitchEx(raw(zero), RT_EQUAL, raw(zero), stream, stream, RT_SWITCH_INT32));
    model.load();
    model.start();
    EVENTUALLY(*cell > 100);
    check_busy(model.runner);
    RT(rtStreamDestroyForce(model.runner));
    const Word last = *cell;
    RT(rtModelDestroy(model.handle));
    settle();
    CHECK_EQ(*cell, last);
}

CASE(a_model_and_a_plain_stream_signal_each_other) {
    volatile Word *cell = words();
    rtNotify_t go, done;
    RT(rtNotifyCreate(0, &go)), RT(rtNotifyCreate(0, &done));
    Model model;
    rtStream_t stream = model.head();
    RT(rtNotifyWait(go, stream));
    launch(stream, "increment", {cell});
    RT(rtNotifyRecord(done, stream));
    model.load();
    for (Word run = 1; run <= 2; run++) {
        model.start();
        check_busy(model.runner);
        RT(rtNotifyRecord(go, nullptr)), RT(rtNotifyWait(done, nullptr)), RT(sync(nullptr));
        CHECK_EQ(*cell, run);
    }
}

CASE(a_table_of_labels_is_checked) {
    Model model;
    rtStream_t stream = model.head();
    rtLabel_t labels[] = {new_label(stream), new_label(stream)};
    void *table = raw(words(2));
    REFUSED(rtLabelListCpy(labels, 2, table, 11), PARAM_INVALID, "too few");
    REFUSED(rtLabelListCpy(labels, 2, table, 40), PARAM_INVALID, "past the end");
    RT(rtLabelDestroy(labels[1]));
    REFUSED(rtLabelListCpy(labels, 2, table, 12), INVALID_HANDLE, "label");
    RT(rtLabelSwitchByIndex(raw(words()), 2, table, stream));
    model.load();
    REFUSED(model.run(), MODEL_EXECUTE, "rtLabelListCpy");
}
