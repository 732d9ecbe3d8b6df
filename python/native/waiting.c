/* The engine's waits, without the GIL, and in slices so that Ctrl-C is seen. */

#include "native.h"

#include <math.h>
#include <time.h>

#define LONGEST_SLICE_MS 20
/* Unasked, data is brought home after this many seconds, or this many times what that took. */
#define HOME_EVERY 1.0
#define HOME_RATIO 10

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

int patience_from(PyObject *timeout, Patience *patience) {
    *patience = (Patience){INFINITY, LONGEST_SLICE_MS};
    if (timeout == Py_None) return 0;
    double seconds = PyFloat_AsDouble(timeout);
    if (seconds == -1 && PyErr_Occurred()) return -1;
    patience->deadline = seconds > 0 ? now() + seconds : 0;
    return 0;
}

/* The length of the next slice; 0 if the time has run out. */
static uint64_t next_slice(Patience *patience) {
    uint64_t slice = patience->slice_ms;
    patience->slice_ms = slice * 2 < LONGEST_SLICE_MS ? slice * 2 : LONGEST_SLICE_MS;
    if (patience->deadline == INFINITY) return slice;
    double left_ms = (patience->deadline - now()) * 1000;
    return left_ms <= 0 ? 0 : left_ms < (double)slice ? (uint64_t)left_ms + 1 : slice;
}

/* Runs signal handlers, and passes the log on. */
static int between_slices(void) { return Py_MakePendingCalls() < 0 ? -1 : PyErr_CheckSignals(); }

static double larger(double a, double b) { return a > b ? a : b; }

/* One slice of the wait for another thread to finish closing the worker. */
static int wait_for_close(Core *core) {
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_nsec += LONGEST_SLICE_MS * 1000000;
    until.tv_sec += until.tv_nsec / 1000000000, until.tv_nsec %= 1000000000;
    WITHOUT_GIL(if (sem_timedwait(&core->closed, &until) == 0) sem_post(&core->closed));
    return between_slices();
}

int bring_home(Core *core) {
    settle_all(core);
    if (!leaves_data(core) || !core->to_settle || core->is_closed || !is_reachable(core)) return 0;
    OWNED owner = Py_NewRef((PyObject *)core);
    uint64_t count = core->num_queued;
    DistTaskId id = core->last_to_settle->ended_id;
    double began = now();
    for (DistStatus status = DIST_NOT_READY; status == DIST_NOT_READY;) {
        WITHOUT_GIL(status = dist_worker_wait(core->worker, id, LONGEST_SLICE_MS));
        if (status == DIST_NOT_READY && between_slices() < 0) return -1;
    }
    core->home_at = now() + larger(HOME_EVERY, HOME_RATIO * (now() - began));
    /* The wait's status is the task's own, and this tells whether a rank has been lost. */
    uint32_t hosts;
    DistStatus status = dist_worker_num_hosts(core->worker, &hosts);
    /* Another thread is closing the worker, which may still use the arguments. */
    if (status != DIST_OK && status != DIST_WORKER_DIED) return wait_for_close(core);
    mark_home(core, count, status, dist_last_error());
    return 0;
}

int bring_home_if_due(Core *core) {
    if (!core->to_settle) core->home_at = larger(core->home_at, now() + HOME_EVERY);
    return now() < core->home_at ? 0 : bring_home(core);
}

int wait_for(Ticket *ticket, Patience *patience) {
    Core *core = ticket->core;
    OWNED owner = Py_NewRef((PyObject *)core);
    if (!is_ours(core)) return check_open(core);
    /* A task takes no signals, and only an unlimited wait lets it run the tasks nested in it. */
    bool is_unlimited = is_inside(core) && patience->deadline == INFINITY;
    for (settle_all(core); !ticket->is_settled && !ticket->is_withdrawn; settle_all(core)) {
        bool is_away = ticket->has_ended && leaves_data(core);
        uint64_t slice = next_slice(patience);
        if (slice == 0 && !is_away) return 0;
        if (!is_reachable(core)) return check_open(core);
        if (is_away && core->is_closed) return check_open(core);
        if (is_away) {
            if (bring_home(core) < 0) return -1;
            continue;
        }
        DistStatus status;
        WITHOUT_GIL(status = dist_worker_wait(core->worker, ticket->id, is_unlimited ? 0 : slice));
        /* A task waits for one that cannot end before it. */
        if (status == DIST_INVALID_ARGUMENT && is_inside(core)) return raise_status(status), -1;
        /* Only a thread task that would not stop outlives its worker. */
        if (core->is_closed && !ticket->is_settled) {
            settle_all(core);
            if (!ticket->is_settled) return check_open(core);
        }
        if (between_slices() < 0) return -1;
    }
    return 1;
}

int wait_for_room(Core *core, uint32_t most) {
    /* The task that is waited for may not be the next to end, so the first slices are short. */
    Patience patience = {INFINITY, 1};
    while (slots_in_use(&core->replies) > most && core->oldest) {
        /* A quarter of the window is worth a wake-up. */
        Ticket *ticket = core->oldest;
        for (uint32_t i = 0; i < most / 4 && ticket->newer; i++) ticket = ticket->newer;
        DistTaskId id = ticket->id;
        uint64_t slice = next_slice(&patience);
        DistStatus status;
        WITHOUT_GIL(status = dist_worker_wait(core->worker, id, slice));
        settle_all(core);
        if (leaves_data(core) &&
            (status == DIST_NOT_READY ? bring_home_if_due(core) : bring_home(core)) < 0)
            return -1;
        if (between_slices() < 0 || check_open(core) < 0) return -1;
    }
    return 0;
}

/* Gives the serial of the last ticket that it covered, or None after `timeout`. Every task has a
 * ticket, and only those report failures: the engine's own report would be a second one. */
PyObject *core_drain(Core *core, PyObject *timeout) {
    Patience patience;
    if (check_open(core) < 0 || patience_from(timeout, &patience) < 0) return NULL;
    uint64_t last = core->submitted, mark = 0;
    for (uint64_t slice = next_slice(&patience);;) {
        DistStatus status;
        WITHOUT_GIL(status = dist_worker_drain_until(core->worker, &mark, slice ? slice : 1));
        /* It was refused, and not because another thread is closing the worker. */
        if (!mark && status != DIST_CANCELLED) return raise_status(status);
        settle_all(core);
        if (status != DIST_NOT_READY)
            return bring_home(core) < 0 ? NULL : PyLong_FromUnsignedLongLong(last);
        if (between_slices() < 0) return NULL;
        if ((slice = next_slice(&patience)) == 0) Py_RETURN_NONE;
    }
}
