/* `Plan`: the owner of a `DistGraph`, and of the objects that its tasks use. */

#include "native.h"

typedef struct {
    PyObject_HEAD
    Core *core;
    DistGraph *graph;
    PyObject *tickets;
} Plan;

static PyObject *this_thread(void) { return PyLong_FromUnsignedLong(PyThread_get_thread_ident()); }

PyObject *current_capture(Core *core) {
    if (PyDict_Size(core->captures) == 0) return NULL;
    OWNED thread = this_thread();
    return thread ? PyDict_GetItem(core->captures, thread) : (PyErr_Clear(), NULL);
}

PyObject *core_capture_begin(Core *core, PyObject *Py_UNUSED(none)) {
    OWNED thread = check_open(core) < 0 ? NULL : this_thread();
    OWNED tickets = thread ? PyList_New(0) : NULL;
    if (!tickets) return NULL;
    DistStatus status = dist_worker_capture_begin(core->worker);
    if (status != DIST_OK) return raise_status(status);
    return PyDict_SetItem(core->captures, thread, tickets) < 0 ? NULL : Py_NewRef(Py_None);
}

PyObject *core_capture_end(Core *core, PyObject *Py_UNUSED(none)) {
    OWNED thread = this_thread();
    OWNED object = thread ? PyType_GenericAlloc(types.plan, 0) : NULL;
    if (!object) return NULL;
    Plan *plan = (Plan *)object;
    plan->core = (Core *)Py_NewRef((PyObject *)core);
    plan->tickets = Py_XNewRef(current_capture(core));
    if (PyDict_DelItem(core->captures, thread) < 0) return NULL;
    DistStatus status = dist_worker_capture_end(core->worker, &plan->graph);
    return status == DIST_OK ? Py_NewRef(object) : raise_status(status);
}

/* `launch(after, timeout_ms)` */
static PyObject *plan_launch(Plan *self, PyObject *args) {
    Core *core = self->core;
    PyObject *follows, *timeout;
    DistTask options = {.size = sizeof options};
    WRITER(after);
    if (!PyArg_ParseTuple(args, "OO", &follows, &timeout) || check_open(core) < 0 ||
        set_option(core, &options, &after, names.after, follows) < 0 ||
        set_option(core, &options, &after, names.timeout_ms, timeout) < 0) {
        return NULL;
    }
    Ticket *ticket = ticket_new(core, 1);
    OWNED future = (PyObject *)ticket;
    if (!future) return NULL;
    ticket->kept = Py_NewRef((PyObject *)self);

    Header header = {.reporter = ticket, .slot = ticket->slots[0]};
    WRITER(updates);
    for (Py_ssize_t i = 0; i < PyList_Size(self->tickets); i++) {
        Ticket *task = (Ticket *)PyList_GetItem(self->tickets, i);
        DistParamUpdate update = {
            .task = task->id, .data = &header, .bytes = offsetof(Header, local)};
        /* One that was refused has no id. */
        if (task->is_python && task->id) write_bytes(&updates, &update, sizeof update);
    }
    if (writer_check(&updates) < 0) return NULL;
    ticket_enlist(ticket, &options);
    DistStatus status = dist_graph_launch(self->graph, &options, (DistParamUpdate *)updates.data,
                                          updates.length / sizeof(DistParamUpdate), &ticket->id);
    if (status == DIST_OK) return Py_NewRef(future);
    ticket_abandon(ticket);
    return raise_status(status);
}

static int plan_traverse(Plan *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)self));
    Py_VISIT(self->tickets);
    return 0;
}

/* Before the tickets go, since the arena does not take back a buffer that a graph uses. */
static void plan_finalize(Plan *self) {
    if (is_ours(self->core)) dist_graph_destroy(self->graph);
    self->graph = NULL;
}

static void plan_dealloc(Plan *self) {
    PyObject_GC_UnTrack(self);
    plan_finalize(self);
    /* The caller may still have their futures. */
    for (Py_ssize_t i = 0; self->tickets && i < PyList_Size(self->tickets); i++) {
        Ticket *ticket = (Ticket *)PyList_GetItem(self->tickets, i);
        Py_CLEAR(ticket->call);
        Py_CLEAR(ticket->kept);
    }
    Py_XDECREF(self->tickets);
    Py_DECREF((PyObject *)self->core);
    free_object(self);
}

static PyMethodDef plan_methods[] = {{"launch", METHOD(plan_launch), METH_VARARGS, NULL}, {0}};

PyType_Spec plan_spec = {
    .name = "distworker._native.Plan",
    .basicsize = sizeof(Plan),
    .flags = Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, plan_dealloc},
                             {Py_tp_finalize, plan_finalize},
                             {Py_tp_traverse, plan_traverse},
                             {Py_tp_methods, plan_methods},
                             {0}},
};
