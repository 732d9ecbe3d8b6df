/* `Ticket`: the native half of a future.
 *
 * The engine reports a task's end on any thread, and that thread must not wait for the GIL. So it
 * only puts the ticket on a stack. The next call that has the GIL *settles* it: it reads the reply,
 * and lets go of the slots and the arguments. Only a *watched* ticket, one that has a callback or
 * is in `concurrent.futures.wait`, wakes a thread for that.
 *
 * Over ranks, a task ends while its data may be elsewhere. Its ticket then stays in the queue, with
 * its arguments, until a wait has brought all data home: see `bring_home`. */

#include "native.h"

static void on_complete(void *user, DistTaskId id, DistStatus status, const char *message) {
    Ticket *ticket = user;
    Core *core = ticket->core;
    ticket->ended_id = id;
    ticket->status = status;
    ticket->message = message ? strdup(message) : NULL;
    Ticket *top = atomic_load(&core->ended);
    do {
        ticket->next_ended = top;
    } while (!atomic_compare_exchange_weak(&core->ended, &top, ticket));
    /* `watch` counts and then looks at the stack, so one of the two sees the other. */
    if (!top && atomic_load(&core->watched)) sem_post(&core->news);
}

static void release_slots(Ticket *self) {
    if (self->num_slots) slots_give_back(&self->core->replies, self->num_slots, self->slots);
    if (self->slots != &self->only_slot) free(self->slots);
    self->num_slots = 0;
    self->slots = NULL;
}

Ticket *ticket_new(Core *core, uint32_t num_slots) {
    settle_all(core);
    if (leaves_data(core) && bring_home_if_due(core) < 0) return NULL;
    /* As in the engine, a task never waits for the window: the window may be waiting for it. */
    if (num_slots && slots_in_use(&core->replies) >= core->window && !is_inside(core)) {
        if (wait_for_room(core, core->window - 1) < 0) return NULL;
    }
    OWNED object = PyType_GenericAlloc((PyTypeObject *)python.Future, 0);
    if (!object || check_open(core) < 0) return NULL;
    Ticket *self = (Ticket *)object;
    self->origin = core->origin;
    self->form = FORM_NOTHING;
    self->is_settled = num_slots == 0;
    if (num_slots) {
        self->core = (Core *)Py_NewRef((PyObject *)core);
        self->slots = num_slots == 1 ? &self->only_slot : malloc(num_slots * sizeof(uint32_t));
        if (!self->slots) return (Ticket *)PyErr_NoMemory();
        if (slots_take(&core->replies, num_slots, self->slots) < 0) return NULL;
        self->num_slots = num_slots;
    }
    return (Ticket *)Py_NewRef(object);
}

void ticket_enlist(Ticket *self, DistTask *task) {
    Core *core = self->core;
    Py_INCREF((PyObject *)self);
    self->serial = ++core->submitted;
    self->older = core->newest;
    *(core->newest ? &core->newest->newer : &core->oldest) = self;
    core->newest = self;
    task->on_complete = on_complete;
    task->on_complete_user = self;
}

static void unlink_ticket(Ticket *self) {
    *(self->older ? &self->older->newer : &self->core->oldest) = self->newer;
    *(self->newer ? &self->newer->older : &self->core->newest) = self->older;
}

void ticket_abandon(Ticket *self) {
    unlink_ticket(self);
    Py_DECREF((PyObject *)self);
}

static PyObject *read_members(Ticket *self) {
    OWNED members = PyList_New(0);
    for (uint32_t rank = 0; members && rank < self->num_slots; rank++) {
        Form form;
        OWNED reply = reply_read(&self->core->replies, self->slots[rank], &form);
        OWNED member = reply ? Py_BuildValue("iO", form, reply) : NULL;
        if (!member || PyList_Append(members, member) < 0) return NULL;
    }
    return Py_XNewRef(members);
}

static PyObject *read_result(Ticket *self, Form *form) {
    *form = FORM_VALUE;
    if (!self->is_python) Py_RETURN_NONE;
    if (self->call) return Py_NewRef(self->outcome);
    if (!self->is_group) return reply_read(&self->core->replies, self->slots[0], form);
    *form = FORM_GROUP;
    return read_members(self);
}

static PyObject *read_failure(Ticket *self, Form *form) {
    bool has_raised = self->status == DIST_TASK_FAILED && !self->is_withdrawn;
    if (has_raised && self->error) return *form = FORM_ERROR, Py_NewRef(self->error);
    for (uint32_t rank = 0; has_raised && rank < self->num_slots; rank++) {
        OWNED reply = reply_read(&self->core->replies, self->slots[rank], form);
        if (!reply || *form == FORM_PICKLED_ERROR) return Py_XNewRef(reply);
    }
    *form = FORM_STATUS;
    return Py_BuildValue("iN", self->status, decode_text(self->message ? self->message : ""));
}

static void settle(Ticket *self) {
    Form form;
    PyObject *outcome =
        self->status == DIST_OK ? read_result(self, &form) : read_failure(self, &form);
    if (!outcome) outcome = take_exception(), form = FORM_ERROR;

    /* No Python code runs from here until these are dropped, so no thread sees a half-settled
     * ticket. */
    Core *core = self->core;
    OWNED reference = (PyObject *)self;
    OWNED owner = (PyObject *)core;
    OWNED call = self->call;
    /* A failure poisons its addresses until the drain, so no other array may get them. */
    OWNED kept = self->status == DIST_OK ? self->kept : NULL;
    OWNED error = self->error;
    OWNED former = self->outcome;
    unlink_ticket(self);
    release_slots(self);
    self->core = NULL;
    self->call = self->error = NULL;
    if (kept) self->kept = NULL;
    self->form = form, self->outcome = outcome, self->is_settled = true;
    /* A host's worker is never drained: the failure is that of the task around it. */
    if (self->status != DIST_OK && !core->outer && PyList_Append(core->failures, reference) < 0)
        PyErr_WriteUnraisable(NULL);
    if (self->is_watched) {
        if (PyList_Append(core->due, reference) < 0) PyErr_WriteUnraisable(NULL);
        atomic_fetch_sub(&core->watched, 1);
        if (PyList_Size(core->due) == 1) sem_post(&core->news);
    }
}

/* Moves the stack of ended tickets to the end of the queue. */
static void gather(Core *core) {
    Ticket *top = atomic_exchange(&core->ended, NULL), *last = top, *first = NULL;
    for (Ticket *below; top; top = below, core->num_queued++) {
        below = top->next_ended;
        top->next_ended = first, top->has_ended = true;
        first = top;
    }
    if (!first) return;
    *(core->to_settle ? &core->last_to_settle->next_ended : &core->to_settle) = first;
    core->last_to_settle = last;
}

void settle_all(Core *core) {
    if (!core->to_settle && !atomic_load(&core->ended)) return;
    /* The last ticket may hold the last reference. */
    OWNED owner = Py_NewRef((PyObject *)core);
    while (is_ours(core)) {
        if (!core->to_settle || leaves_data(core)) gather(core);
        Ticket *ticket = core->to_settle;
        if (!ticket || (leaves_data(core) && core->num_settled == core->num_home)) return;
        core->to_settle = ticket->next_ended, core->num_settled++;
        settle(ticket);
    }
}

void mark_home(Core *core, uint64_t count, DistStatus status, const char *message) {
    Ticket *ticket = core->to_settle;
    for (uint64_t at = core->num_settled; status != DIST_OK && at < count; at++) {
        if (at >= core->num_home && ticket->status == DIST_OK)
            ticket->status = status, ticket->message = strdup(message);
        ticket = ticket->next_ended;
    }
    if (count > core->num_home) core->num_home = count;
    settle_all(core);
}

static PyObject *ticket_outcome(Ticket *self, PyObject *timeout) {
    if (!self->is_settled && !self->is_withdrawn) {
        Patience patience;
        int has_ended = patience_from(timeout, &patience) < 0 ? -1 : wait_for(self, &patience);
        if (has_ended <= 0) return has_ended < 0 ? NULL : Py_NewRef(Py_None);
    }
    if (self->is_withdrawn)
        return Py_BuildValue("i(is)", FORM_STATUS, DIST_CANCELLED, "the task was cancelled");
    OWNED form = PyLong_FromLong(self->form);
    return form ? PyTuple_Pack(2, form, self->outcome ? self->outcome : Py_None) : NULL;
}

/* The slot that says whether an unsettled Python task has started, or NULL. Another rank has slots
 * of its own. */
static Slot *first_slot(Ticket *self) {
    if (self->core) settle_all(self->core);
    return self->core && self->is_python && is_ours(self->core) && !self->core->has_ranks
               ? &self->core->replies.slots[self->slots[0]]
               : NULL;
}

static PyObject *ticket_has_started(Ticket *self, PyObject *Py_UNUSED(none)) {
    Slot *slot = first_slot(self);
    return PyBool_FromLong(slot && atomic_load(&slot->progress) == STARTED);
}

static PyObject *ticket_withdraw(Ticket *self, PyObject *Py_UNUSED(none)) {
    Slot *slot = first_slot(self);
    if (slot && atomic_compare_exchange_strong(&slot->progress, &(uint32_t){WAITING}, WITHDRAWN)) {
        self->is_withdrawn = true;
        /* Should this be too late, the task fails at its start. */
        if (is_reachable(self->core)) dist_worker_cancel(self->core->worker, self->id);
    }
    return PyBool_FromLong(self->is_withdrawn);
}

static PyObject *ticket_watch(Ticket *self, PyObject *Py_UNUSED(none)) {
    if (!self->core || self->is_watched || !is_ours(self->core)) Py_RETURN_NONE;
    OWNED core = Py_NewRef((PyObject *)self->core);
    self->is_watched = true;
    atomic_fetch_add(&self->core->watched, 1);
    settle_all(self->core);
    return Py_NewRef(core);
}

static int ticket_traverse(Ticket *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)self));
    Py_VISIT(self->call);
    Py_VISIT(self->kept);
    Py_VISIT(self->outcome);
    Py_VISIT(self->error);
    return 0;
}

static int ticket_clear(Ticket *self) {
    Py_CLEAR(self->outcome);
    Py_CLEAR(self->error);
    return 0;
}

static void ticket_dealloc(Ticket *self) {
    PyObject_GC_UnTrack(self);
    release_slots(self);
    free(self->message);
    ticket_clear(self);
    Py_XDECREF(self->call);
    Py_XDECREF(self->kept);
    Py_XDECREF((PyObject *)self->core);
    free_object(self);
}

static PyMethodDef ticket_methods[] = {
    {"_outcome", METHOD(ticket_outcome), METH_O, NULL},
    {"_has_started", METHOD(ticket_has_started), METH_NOARGS, NULL},
    {"_withdraw", METHOD(ticket_withdraw), METH_NOARGS, NULL},
    {"_watch", METHOD(ticket_watch), METH_NOARGS, NULL},
    {0},
};

static PyMemberDef ticket_members[] = {
    {"task_id", T_ULONGLONG, offsetof(Ticket, id), READONLY, "The task's id in traces and dumps."},
    {"_serial", T_ULONGLONG, offsetof(Ticket, serial), READONLY, NULL},
    {0},
};

PyType_Spec ticket_spec = {
    .name = "distworker._native.Ticket",
    .basicsize = sizeof(Ticket),
    .flags = Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, ticket_dealloc},
                             {Py_tp_traverse, ticket_traverse},
                             {Py_tp_clear, ticket_clear},
                             {Py_tp_methods, ticket_methods},
                             {Py_tp_members, ticket_members},
                             {0}},
};
