// Promise 5 for events: the work that one stands for keeps its bytes until its holder has answered.
#include "common.hpp"

namespace {

/// What a task has started on a device.
struct Device {
    std::atomic<DistTaskId> event{0};
    Count told;

    static void stop(void *self, DistTaskId) { static_cast<Device *>(self)->told.add(); }
};

enum Way { CANCEL, CANCEL_ALL, CANCEL_JOB, TIMEOUT, BEFORE_THE_EVENT, FAILED_SIBLING, WAYS };

}  // namespace

CASE(a_stopped_task_keeps_its_bytes_until_its_nested_event_is_completed) {
    Worker w;
    Handle h = w;
    for (int way = 0; way < WAYS; way++)
        for (bool registers : {false, true}) {
            Job job(w);
            Device storage, *device = &storage;
            Gate gate, *started = &gate;
            int *x = w.alloc();
            Task start(THREAD, {inout(x)}, [=](Call call) {
                started->arrived.add();
                if (way == BEFORE_THE_EVENT) run_until_stopped(call);
                if (way == FAILED_SIBLING) h.submit(failing(THREAD, {out(x)}));
                DistTaskId event = h.event(Task(CHIP, 0, {inout(x)}));
                if (registers) CHECK_OK(dist_worker_on_stop(h, event, Device::stop, device));
                device->event = event;
            });
            DistTaskId task = w.submit(start.job(job).timeout(way == TIMEOUT ? 200 : 0));
            gate.await();
            if (way != BEFORE_THE_EVENT) EVENTUALLY(device->event);
            if (way < TIMEOUT) CHECK(!dist_worker_should_stop(w, device->event));
            if (way == CANCEL || way == BEFORE_THE_EVENT) CHECK_OK(dist_worker_cancel(w, task));
            if (way == CANCEL_ALL) CHECK_OK(dist_worker_cancel_all(w));
            if (way == CANCEL_JOB) CHECK_OK(dist_job_cancel(job));
            EVENTUALLY(device->event && dist_worker_should_stop(w, device->event));
            device->told.await(registers);
            if (!registers) CHECK_STATUS(w.wait(device->event), DIST_CANCELLED);
            else if (way < TIMEOUT) CHECK_STATUS(w.poll(device->event), DIST_NOT_READY);

            CHECK_OK(dist_worker_free(w, x));
            CHECK_STATUS(dist_worker_wait(w, task, 10), DIST_NOT_READY);
            CHECK_STATUS(dist_job_wait(job, 1), DIST_NOT_READY);
            CHECK_EQ(w.counters().arena_in_use, 64);
            w.complete(device->event);
            CHECK_STATUS(job.wait(), way == TIMEOUT ? DIST_TIMEOUT : way == FAILED_SIBLING ? DIST_TASK_FAILED : DIST_CANCELLED);
            CHECK_OK(w.drain());
            CHECK_EQ(w.counters().arena_in_use, 0);
            CHECK_EQ(device->told, registers);
        }
}

CASE(an_event_with_a_stop_callback_always_waits_for_the_answer) {
    Worker w;
    for (bool times_out : {false, true}) {
        Device device;
        DistTaskId event = w.event(Task().timeout(times_out ? 300 : 0));
        CHECK_OK(dist_worker_on_stop(w, event, Device::stop, &device));
        CHECK_ERROR(dist_worker_on_stop(w, event, Device::stop, &device), DIST_INVALID_ARGUMENT, "already");
        for (int i = 0; i < 2 && !times_out; i++) CHECK_OK(dist_worker_cancel(w, event));
        device.told.await(1);
        CHECK_STATUS(dist_worker_wait(w, event, 10), DIST_NOT_READY);
        w.complete(event);
        CHECK_STATUS(w.wait(event), times_out ? DIST_TIMEOUT : DIST_CANCELLED);
        CHECK_EQ(device.told, 1);
        CHECK_ERROR(dist_worker_on_stop(w, event, Device::stop, &device), DIST_INVALID_ARGUMENT, "no open event");
    }
}

CASE(the_callback_may_answer_and_is_not_called_for_a_success) {
    Worker w;
    auto answer = [](void *w, DistTaskId event) { Handle{static_cast<DistWorker *>(w)}.complete(event); };
    DistTaskId stopped = w.event(), completed = w.event();
    CHECK_STATUS(dist_worker_on_stop(w, stopped, nullptr, nullptr), DIST_INVALID_ARGUMENT);
    CHECK_OK(dist_worker_on_stop(w, stopped, answer, w.raw));
    CHECK_OK(dist_worker_on_stop(w, completed, [](void *, DistTaskId) { FAIL("it was not stopped"); }, nullptr));
    w.complete(completed);
    CHECK_OK(dist_worker_cancel_all(w));
    CHECK_STATUS(w.wait(stopped), DIST_CANCELLED);
    CHECK_OK(w.wait(completed));
}

CASE(destroy_tells_the_holder_and_waits_for_no_answer) {
    Worker w;
    Handle h = w;
    Device storage, *device = &storage;
    w.submit(Task(THREAD, {}, [=](Call) {
        DistTaskId event = h.event();
        CHECK_OK(dist_worker_on_stop(h, event, Device::stop, device));
        device->event = event;
    }));
    EVENTUALLY(device->event);
    w.destroy();
    CHECK_EQ(device->told, 1);
}
