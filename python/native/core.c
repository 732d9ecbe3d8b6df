/* `Core`: the owner of a `DistWorker`. Arrays and unsettled tickets refer to it, and not to the
 * `Worker`, so the arena outlives the children. */

#include "native.h"

int check_open(const Core *core) {
    if (!core->is_closed && is_reachable(core)) return 0;
    const char *why =
        !core->outer && core->level > 3 && is_inside(core) && is_on_thread(current_call)
            ? "a task on a host cannot use the topmost worker; use distworker.current_worker()"
        : !is_ours(core)
            ? "the worker belongs to another process; a child or a forked copy cannot use it"
        : core->is_closed ? "the worker is closed"
                          : "a host's worker can be used only by the tasks that it is running";
    PyErr_SetString(PyExc_RuntimeError, why);
    return -1;
}

Core *core_blank(void) {
    static uint64_t made;
    OWNED object = PyType_GenericAlloc(types.core, 0);
    if (!object) return NULL;
    Core *self = (Core *)object;
    self->generation = fork_generation, self->origin = ++made;
    sem_init(&self->news, 0, 0);
    sem_init(&self->closed, 0, 0);
    bool is_made = (self->routes = PyDict_New()) && (self->captures = PyDict_New()) &&
                   (self->failures = PyList_New(0)) && (self->due = PyList_New(0)) &&
                   (self->to_free = PyList_New(0));
    return is_made ? (Core *)Py_NewRef(object) : NULL;
}

/* `Core(fields, window, default type, level, the most hosts on this machine)` */
static PyObject *core_new(PyTypeObject *Py_UNUSED(type), PyObject *args,
                          PyObject *Py_UNUSED(keywords)) {
    PyObject *fields, *level, *num_hosts;
    unsigned window;
    int default_type;
    if (!PyArg_ParseTuple(args, "O!IiOO", &PyDict_Type, &fields, &window, &default_type, &level,
                          &num_hosts))
        return NULL;
    OWNED object = (PyObject *)core_blank();
    Core *self = (Core *)object;
    /* That checks the level and the number of hosts too. */
    if (!self || create_worker(fields, &self->worker) < 0) return NULL;
    self->window = window, self->default_type = default_type;
    self->level = (int32_t)PyLong_AsLong(level), self->is_chip = self->level == 2;
    dist_worker_has_ranks(self->worker, &self->has_ranks);
    uint32_t room = window + SPARE_SLOTS;
    uint32_t inner = plan_inner_slots(self, (uint32_t)PyLong_AsLong(num_hosts));
    return replies_create(&self->replies, room + inner, room) < 0 ? NULL : Py_NewRef(object);
}

static void core_dealloc(Core *self) {
    /* In a child, the replies are in use. */
    if (is_ours(self)) {
        if (!self->outer) WITHOUT_GIL(dist_worker_destroy(self->worker));
        replies_close(&self->replies);
    }
    Py_XDECREF((PyObject *)self->outer);
    Py_XDECREF(self->known_functions);
    Py_XDECREF(self->to_free);
    Py_XDECREF(self->setup);
    Py_XDECREF(self->routes);
    Py_XDECREF(self->captures);
    Py_XDECREF(self->failures);
    Py_XDECREF(self->due);
    free_object(self);
}

static PyObject *id_or_raise(DistStatus status, const int32_t *id) {
    return status == DIST_OK ? PyLong_FromLong(*id) : raise_status(status);
}

/* Gives Python's tasks one more name. */
static PyObject *core_name(Core *self, PyObject *args) {
    const char *name;
    int32_t id;
    if (!PyArg_ParseTuple(args, "y", &name) || check_open(self) < 0) return NULL;
    Core *user = self->outer ? self->outer : self;
    return id_or_raise(dist_worker_register(self->worker, name, distworker_python_task, user, &id),
                       &id);
}

static PyObject *core_load(Core *self, PyObject *args) {
    const char *library, *symbol;
    int32_t id;
    if (!PyArg_ParseTuple(args, "ys", &library, &symbol) || check_open(self) < 0) return NULL;
    return id_or_raise(dist_worker_register_symbol(self->worker, library, symbol, &id), &id);
}

static PyObject *core_init(Core *self, PyObject *setup) {
    if (check_open(self) < 0) return NULL;
    int32_t start, stop;
    DistStatus status =
        dist_worker_register(self->worker, "initializer", distworker_python_start, self, &start);
    if (status == DIST_OK)
        status =
            dist_worker_register(self->worker, "finalizer", distworker_python_stop, self, &stop);
    if (status == DIST_OK) status = dist_worker_set_child_hooks(self->worker, start, stop);
    /* The first callable is the name that all others of Python's tasks stand for. */
    DistCourier courier = {
        .size = sizeof courier, .pack = pack_replies, .unpack = unpack_reply, .user = self};
    if (status == DIST_OK && self->has_ranks && !self->has_courier) {
        status = dist_worker_set_courier(self->worker, &courier);
        self->has_courier = status == DIST_OK;
    }
    if (status != DIST_OK) return raise_status(status);
    /* Only the children need it, and they have their copies. */
    self->setup = Py_NewRef(setup);
    WITHOUT_GIL(status = dist_worker_init(self->worker));
    self->is_started = status == DIST_OK;
    OWNED result = none_or_raise(status);
    Py_CLEAR(self->setup);
    return Py_XNewRef(result);
}

static PyObject *core_close(Core *self, PyObject *Py_UNUSED(none)) {
    if (!is_ours(self) || self->is_closed) Py_RETURN_NONE;
    DistStatus status = DIST_OK;
    /* After Ctrl-C it goes on closing. */
    OWNED interruption = bring_home(self) < 0 ? take_exception() : NULL;
    if (!self->outer) WITHOUT_GIL(status = dist_worker_close(self->worker));
    if (status != DIST_OK) return raise_status(status);
    self->is_closed = true;
    settle_all(self);
    if (leaves_data(self)) {
        mark_home(self, self->num_queued, DIST_CANCELLED,
                  "the worker was closed before the task's data had come home");
    }
    sem_post(&self->news);
    sem_post(&self->closed);
    /* The workers of its hosts may have tasks that would not stop. */
    if (slots_in_use(&self->replies) == 0 && self->level < 4) replies_close(&self->replies);
    if (self->known_functions) PyDict_Clear(self->known_functions);
    PyDict_Clear(self->routes);
    if (!interruption) Py_RETURN_NONE;
    PyErr_SetObject((PyObject *)Py_TYPE(interruption), interruption);
    return NULL;
}

static PyObject *core_alloc(Core *self, PyObject *size) {
    uint64_t bytes;
    if (to_count(size, "the size in bytes", INT64_MAX, &bytes) < 0) return NULL;
    DistCounters counters = {.size = sizeof counters};
    for (;;) {
        settle_all(self);
        if (check_open(self) < 0) return NULL;
        free_dropped_arrays(self);
        void *start;
        DistStatus status;
        WITHOUT_GIL(status = dist_worker_alloc(self->worker, bytes ? bytes : 1, &start));
        if (status == DIST_OK) {
            PyObject *memory = memory_new(self, start, bytes, false);
            if (!memory) dist_worker_free(self->worker, start);
            return memory;
        }
        /* Unfinished tasks may hold the last references to other arrays. */
        if (status != DIST_OUT_OF_MEMORY || !self->oldest || is_inside(self))
            return raise_status(status);
        dist_worker_counters(self->worker, &counters);
        if (bytes > counters.arena_bytes) return raise_status(status);
        if (wait_for_room(self, slots_in_use(&self->replies) - 1) < 0) return NULL;
    }
}

static PyObject *core_cancel(Core *self, PyObject *future) {
    DistTaskId id = 0;
    if (future != Py_None && id_of(self, future, &id) < 0) return NULL;
    if (is_ours(self) && (self->is_closed || !self->is_started)) Py_RETURN_NONE;
    if (check_open(self) < 0) return NULL;
    DistStatus status;
    WITHOUT_GIL(status = id ? dist_worker_cancel(self->worker, id)
                            : dist_worker_cancel_all(self->worker));
    return none_or_raise(status);
}

static PyObject *core_unsettled(Core *self, PyObject *Py_UNUSED(none)) {
    OWNED tickets = PyList_New(0);
    settle_all(self);
    for (Ticket *ticket = self->oldest; tickets && ticket; ticket = ticket->newer) {
        if (PyList_Append(tickets, (PyObject *)ticket) < 0) return NULL;
    }
    return Py_XNewRef(tickets);
}

/* Waits for watched tickets to be settled, and gives them. Gives none once the worker is closed. */
static PyObject *core_next_due(Core *self, PyObject *Py_UNUSED(none)) {
    for (settle_all(self); PyList_Size(self->due) == 0 && !self->is_closed; settle_all(self)) {
        if (leaves_data(self) && self->to_settle && atomic_load(&self->watched)) {
            if (bring_home(self) < 0) return NULL;
        } else {
            WITHOUT_GIL(sem_wait(&self->news));
        }
    }
    PyObject *empty = PyList_New(0), *due = self->due;
    if (!empty) return NULL;
    self->due = empty;
    return due;
}

static PyObject *core_counters(Core *self, PyObject *Py_UNUSED(none)) {
    DistCounters c = {.size = sizeof c};
    settle_all(self);
    if (check_open(self) < 0) return NULL;
    DistStatus status = dist_worker_counters(self->worker, &c);
    if (status != DIST_OK) return raise_status(status);
#define ITEM(name) (unsigned long long)c.name
    return Py_BuildValue("KKKKKKKKKK", ITEM(submitted), ITEM(running), ITEM(succeeded),
                         ITEM(failed), ITEM(cancelled), ITEM(retried), ITEM(respawned),
                         ITEM(arena_in_use), ITEM(arena_bytes), ITEM(staging_in_use));
}

static PyObject *core_child_pid(Core *self, PyObject *args) {
    int type, index;
    int32_t pid;
    if (!PyArg_ParseTuple(args, "ii", &type, &index) || check_open(self) < 0) return NULL;
    DistStatus status = dist_worker_child_pid(self->worker, type, (uint32_t)index, &pid);
    return status == DIST_NOT_READY ? Py_NewRef(Py_None) : id_or_raise(status, &pid);
}

static void take_text(void *out, const char *text, size_t Py_UNUSED(bytes)) {
    *(char **)out = strdup(text);
}

static PyObject *core_dump(Core *self, PyObject *Py_UNUSED(none)) {
    char *text = NULL;
    if (check_open(self) < 0) return NULL;
    DistStatus status = dist_worker_dump(self->worker, take_text, &text);
    PyObject *result = status != DIST_OK ? raise_status(status)
                       : text            ? decode_text(text)
                                         : PyErr_NoMemory();
    free(text);
    return result;
}

static PyObject *core_trace_start(Core *self, PyObject *limit) {
    uint64_t events;
    if (to_count(limit, "max_events", INT64_MAX, &events) < 0 || check_open(self) < 0) return NULL;
    return none_or_raise(dist_worker_trace_start(self->worker, events));
}

static PyObject *core_trace_stop(Core *self, PyObject *Py_UNUSED(none)) {
    return check_open(self) < 0 ? NULL : none_or_raise(dist_worker_trace_stop(self->worker));
}

static PyObject *core_trace_write(Core *self, PyObject *args) {
    int format;
    const char *path;
    if (!PyArg_ParseTuple(args, "iy", &format, &path) || check_open(self) < 0) return NULL;
    DistStatus status;
    WITHOUT_GIL(status = dist_worker_trace_write(self->worker, format, path));
    return none_or_raise(status);
}

static PyObject *core_handle(Core *self, PyObject *Py_UNUSED(none)) {
    return PyLong_FromVoidPtr(self->worker);
}

static PyObject *core_check_open(Core *self, PyObject *Py_UNUSED(none)) {
    return check_open(self) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *core_is_ours(Core *self, PyObject *Py_UNUSED(none)) {
    return PyBool_FromLong(is_ours(self));
}

static PyObject *core_is_inside(Core *self, PyObject *Py_UNUSED(none)) {
    return PyBool_FromLong(is_inside(self));
}

#define ENTRY(name, flags) {#name, METHOD(core_##name), flags, NULL}

static PyMethodDef core_methods[] = {
    ENTRY(name, METH_VARARGS),
    ENTRY(load, METH_VARARGS),
    ENTRY(init, METH_O),
    ENTRY(close, METH_NOARGS),
    ENTRY(alloc, METH_O),
    ENTRY(drain, METH_O),
    ENTRY(cancel, METH_O),
    ENTRY(unsettled, METH_NOARGS),
    ENTRY(next_due, METH_NOARGS),
    ENTRY(counters, METH_NOARGS),
    ENTRY(child_pid, METH_VARARGS),
    ENTRY(dump, METH_NOARGS),
    ENTRY(capture_begin, METH_NOARGS),
    ENTRY(capture_end, METH_NOARGS),
    ENTRY(trace_start, METH_O),
    ENTRY(trace_stop, METH_NOARGS),
    ENTRY(trace_write, METH_VARARGS),
    ENTRY(inner, METH_NOARGS),
    ENTRY(num_hosts, METH_NOARGS),
    ENTRY(host_info, METH_O),
    ENTRY(set_residence, METH_VARARGS),
    ENTRY(handle, METH_NOARGS),
    ENTRY(check_open, METH_NOARGS),
    ENTRY(is_ours, METH_NOARGS),
    ENTRY(is_inside, METH_NOARGS),
    {0},
};

static PyMemberDef core_members[] = {
    {"is_started", T_BOOL, offsetof(Core, is_started), READONLY, NULL},
    {"is_closed", T_BOOL, offsetof(Core, is_closed), READONLY, NULL},
    {"has_ranks", T_BOOL, offsetof(Core, has_ranks), READONLY, NULL},
    {"level", T_INT, offsetof(Core, level), READONLY, NULL},
    {"outer", T_OBJECT, offsetof(Core, outer), READONLY, NULL},
    {"first_slot", T_UINT, offsetof(Core, replies.first), READONLY, NULL},
    {"routes", T_OBJECT, offsetof(Core, routes), READONLY, NULL},
    {"failures", T_OBJECT, offsetof(Core, failures), READONLY, NULL},
    {"replies_file", T_INT, offsetof(Core, replies.file), READONLY, NULL},
    {"replies_capacity", T_UINT, offsetof(Core, replies.capacity), READONLY, NULL},
    {0},
};

PyType_Spec core_spec = {
    .name = "distworker._native.Core",
    .basicsize = sizeof(Core),
    .slots = (PyType_Slot[]){{Py_tp_new, core_new},
                             {Py_tp_dealloc, core_dealloc},
                             {Py_tp_methods, core_methods},
                             {Py_tp_members, core_members},
                             {0}},
};
