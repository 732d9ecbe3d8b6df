/* The engine's waits, without the GIL, and in slices so that Ctrl-C is seen. */

#include "native.h"

#include <math.h>
#include <time.h>

#define LONGEST_SLICE_MS 20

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

int wait_for(Ticket *ticket, Patience *patience) {
    Core *core = ticket->core;
    OWNED owner = Py_NewRef((PyObject *)core);
    if (!is_ours(core)) return check_open(core);
    /* A task takes no signals, and only an unlimited wait lets it run the tasks nested in it. */
    bool is_unlimited = is_inside(core) && patience->deadline == INFINITY;
    for (settle_all(core); !ticket->is_settled && !ticket->is_withdrawn; settle_all(core)) {
        uint64_t slice = next_slice(patience);
        if (slice == 0) return 0;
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
        WITHOUT_GIL(dist_worker_wait(core->worker, id, slice));
        settle_all(core);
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
        if (status != DIST_NOT_READY) return PyLong_FromUnsignedLongLong(last);
        if (between_slices() < 0) return NULL;
        if ((slice = next_slice(&patience)) == 0) Py_RETURN_NONE;
    }
}
