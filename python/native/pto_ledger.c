/* `Ledger`: PyPTO's `submit`. An output is an arena buffer that the task writes, and an input is a
 * token that it reads.
 *
 * Programs keep only an output's address, and PyPTO frees the buffer 128 tasks later. So the ledger
 * holds each `Output` for that long, and until its task has ended. An input that names a freed one
 * needs no order, and is dropped. */

#include "pto.h"

#define KEPT_TASKS 128
#define MOST_SCOPES 64
/* A larger allocation is made without the GIL, as it is the more likely to wait for room. */
#define SMALL_OUTPUT (1 << 16)

typedef struct Output Output;

struct Output {
    PyObject_HEAD
    PyObject *ptr;
    unsigned long long size;
    /* These two are NULL if the size is 0. */
    PyObject *memory, *live;
    /* Of its task's ticket. */
    uint64_t serial;
    Output *next;
};

typedef struct {
    PyObject_HEAD
    PyObject *worker;
    Core *core;
    /* By id, each function as a sub worker calls it and as a lower worker does: a tuple of pairs.
     * None if executors run the payloads. */
    PyObject *functions;
    /* The addresses of the outputs that exist, and the bounds of all that ever did. */
    PyObject *live;
    uintptr_t lowest, highest;
    /* The queue owns a reference to each. */
    Output *oldest, *newest;
    unsigned scopes;
} Ledger;

static PyTypeObject *output_type, *result_type;

static void output_dealloc(Output *self) {
    if (self->live) PySet_Discard(self->live, self->ptr);
    Py_XDECREF(self->live);
    Py_XDECREF(self->memory);
    Py_XDECREF(self->ptr);
    free_object(self);
}

static PyObject *output_repr(Output *self) {
    return PyUnicode_FromFormat("DistSubmitOutput(ptr=%R, size=%llu)", self->ptr, self->size);
}

static void drop_oldest(Ledger *self) {
    Output *output = self->oldest;
    if (!(self->oldest = output->next)) self->newest = NULL;
    Py_DECREF((PyObject *)output);
}

/* A failed task's output stays until the drain, so that what needs it is cancelled. */
static bool may_drop_oldest(const Ledger *self, uint64_t kept_tasks) {
    const Core *core = self->core;
    return self->oldest && !self->scopes && self->oldest->serial + kept_tasks <= core->submitted &&
           (!core->oldest || self->oldest->serial < core->oldest->serial) &&
           PyList_Size(core->failures) == 0;
}

/* In a full arena it waits for tasks, and then gives up the outputs of the latest ones too. */
static void *allocate(Ledger *self, size_t bytes) {
    for (Core *core = self->core; check_open(core) == 0;) {
        void *start;
        DistStatus status;
        if (bytes <= SMALL_OUTPUT) {
            status = dist_worker_alloc(core->worker, bytes, &start);
        } else {
            WITHOUT_GIL(status = dist_worker_alloc(core->worker, bytes, &start));
        }
        if (status == DIST_OK) return start;
        if (status != DIST_OUT_OF_MEMORY || !self->oldest) return raise_status(status);
        if (may_drop_oldest(self, KEPT_TASKS) || (!core->oldest && may_drop_oldest(self, 0))) {
            drop_oldest(self);
        } else if (!core->oldest) {
            return raise_status(status);
        } else if (wait_for_room(core, slots_in_use(&core->replies) - 1) < 0) {
            break;
        }
    }
    return NULL;
}

static PyObject *new_output(Ledger *self, PyObject *size, Writer *args) {
    uint64_t bytes;
    if (to_count(size, "outputs", INT64_MAX, &bytes) < 0) return NULL;
    OWNED object = PyType_GenericAlloc(output_type, 0);
    if (!object) return NULL;
    Output *output = (Output *)object;
    void *start = NULL;
    if ((output->size = bytes)) {
        if (!(start = allocate(self, bytes))) return NULL;
        if (!(output->memory = memory_new(self->core, start, bytes, false)))
            return dist_worker_free(self->core->worker, start), NULL;
    }
    if (!(output->ptr = PyLong_FromVoidPtr(start))) return NULL;
    if (start) {
        if (PySet_Add(self->live, output->ptr) < 0) return NULL;
        output->live = Py_NewRef(self->live);
        if ((uintptr_t)start < self->lowest) self->lowest = (uintptr_t)start;
        if ((uintptr_t)start + bytes > self->highest) self->highest = (uintptr_t)start + bytes;
        DistArg arg = {.ptr = start, .bytes = bytes, .access = DIST_OUT};
        write_bytes(args, &arg, sizeof arg);
    }
    return Py_NewRef(object);
}

static PyObject *as_tuple(PyObject *items) {
    return items == Py_None ? PyTuple_New(0) : PySequence_Tuple(items);
}

static PyObject *new_outputs(Ledger *self, PyObject *given, Writer *args) {
    OWNED sizes = as_tuple(given);
    OWNED outputs = sizes ? PyList_New(0) : NULL;
    for (Py_ssize_t i = 0; outputs && i < PyTuple_Size(sizes); i++) {
        OWNED output = new_output(self, PyTuple_GetItem(sizes, i), args);
        if (!output || PyList_Append(outputs, output) < 0) return NULL;
    }
    return Py_XNewRef(outputs);
}

static int add_inputs(Ledger *self, PyObject *given, Writer *args) {
    OWNED inputs = as_tuple(given);
    for (Py_ssize_t i = 0; inputs && i < PyTuple_Size(inputs); i++) {
        const void *start;
        if (to_address(PyTuple_GetItem(inputs, i), "inputs", &start) < 0) return -1;
        int orders = start != NULL;
        if ((uintptr_t)start >= self->lowest && (uintptr_t)start < self->highest) {
            OWNED key = PyLong_FromVoidPtr((void *)start);
            if (!key || (orders = PySet_Contains(self->live, key)) < 0) return -1;
        }
        DistArg arg = {
            .ptr = (void *)start, .bytes = 1, .access = DIST_IN, .flags = DIST_ARG_NO_COPY};
        if (orders) write_bytes(args, &arg, sizeof arg);
    }
    return inputs ? 0 : -1;
}

static PyObject *submit_registered(Ledger *self, DistTask *task, PyObject *payload) {
    int32_t id;
    if (read_callable_id(payload, &id) < 0) return NULL;
    Py_ssize_t count = PyTuple_Size(self->functions);
    if (id < 0 || id >= count) {
        return PyErr_Format(PyExc_ValueError,
                            "`callable_id` is %d, but %zd functions are registered", id, count);
    }
    bool is_dist = task->worker_type == DIST_WORKER_DIST;
    PyObject *function = PyTuple_GetItem(PyTuple_GetItem(self->functions, id), is_dist);
    OWNED args = function && is_dist ? PyObject_GetAttrString(payload, "args") : NULL;
    if (!function || (is_dist && !args)) return NULL;
    return submit_function(self->worker, function, args, task);
}

/* With no `members`, the payload has its own `args`. */
static PyObject *submit_members(Ledger *self, DistTask *task, PyObject *given, PyObject *members) {
    DistWorkerPayload payload;
    WRITER(payloads);
    if (read_payload(given, &payload) < 0) return NULL;
    payload.worker_type = task->worker_type;
    if (PyTuple_Size(members) == 0) return submit_payloads(self->core, task, &payload, 1);
    for (Py_ssize_t i = 0; i < PyTuple_Size(members); i++) {
        if (to_address(PyTuple_GetItem(members, i), "args_list", &payload.args) < 0) return NULL;
        write_bytes(&payloads, &payload, sizeof payload);
    }
    if (writer_check(&payloads) < 0) return NULL;
    return submit_payloads(self->core, task, (DistWorkerPayload *)payloads.data, task->group_size);
}

static PyObject *make_result(Ledger *self, uint64_t serial, PyObject *outputs) {
    for (Py_ssize_t i = 0; i < PyList_Size(outputs); i++) {
        Output *output = (Output *)Py_NewRef(PyList_GetItem(outputs, i));
        output->serial = serial;
        *(self->newest ? &self->newest->next : &self->oldest) = output;
        self->newest = output;
    }
    OWNED slot = PyLong_FromUnsignedLongLong(serial - 1);
    PyObject *result = slot ? PyStructSequence_New(result_type) : NULL;
    if (!result) return NULL;
    PyStructSequence_SetItem(result, 0, Py_NewRef(slot));
    PyStructSequence_SetItem(result, 1, Py_NewRef(outputs));
    return result;
}

/* `submit(worker_type, payload, inputs, outputs, args_list)`. The last three may be None. */
static PyObject *ledger_submit(Ledger *self, PyObject *const *values, Py_ssize_t count) {
    if (count != 5) return PyErr_BadArgument(), NULL;
    uint64_t type;
    if (to_count(values[0], "worker_type", DIST_WORKER_DIST, &type) < 0) return NULL;
    OWNED members = check_open(self->core) < 0 ? NULL : as_tuple(values[4]);
    if (!members) return NULL;
    if (PyTuple_Size(members) > DIST_MAX_WORKERS) {
        return PyErr_Format(PyExc_ValueError, "`args_list` has %zd entries; the limit is %d",
                            PyTuple_Size(members), DIST_MAX_WORKERS);
    }
    WRITER(args);
    while (may_drop_oldest(self, KEPT_TASKS)) drop_oldest(self);
    /* Before the inputs are looked up, since making room may free one of those. */
    OWNED outputs = new_outputs(self, values[3], &args);
    if (!outputs || add_inputs(self, values[2], &args) < 0 || writer_check(&args) < 0) return NULL;

    /* With no hosts, PyPTO has one pool for chips and for workers of a lower level. */
    if (type == DIST_WORKER_DIST && self->core->level < 4) type = DIST_WORKER_CHIP;
    DistTask task = {.size = sizeof task,
                     .worker_type = (int32_t)type,
                     .args = (DistArg *)args.data,
                     .num_args = args.length / sizeof(DistArg),
                     .group_size = (uint32_t)PyTuple_Size(members)};
    OWNED future = type != DIST_WORKER_CHIP && self->functions != Py_None
                       ? submit_registered(self, &task, values[1])
                       : submit_members(self, &task, values[1], members);
    return future ? make_result(self, ((Ticket *)future)->serial, outputs) : NULL;
}

static PyObject *ledger_scope_begin(Ledger *self, PyObject *Py_UNUSED(none)) {
    if (self->scopes == MOST_SCOPES) {
        return PyErr_Format(PyExc_RuntimeError, "scopes are nested too deep; the limit is %d",
                            MOST_SCOPES);
    }
    self->scopes++;
    Py_RETURN_NONE;
}

static PyObject *ledger_scope_end(Ledger *self, PyObject *Py_UNUSED(none)) {
    if (self->scopes == 0) return PyErr_Format(PyExc_RuntimeError, "there is no open scope");
    self->scopes--;
    Py_RETURN_NONE;
}

/* `Ledger(a started Worker, its core, functions)` */
static PyObject *ledger_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *worker, *core, *functions;
    if (!PyArg_ParseTuple(args, "O!O!O", types.door, &worker, types.core, &core, &functions))
        return NULL;
    if (functions != Py_None && !PyTuple_Check(functions)) return PyErr_BadArgument(), NULL;
    OWNED object = PyType_GenericAlloc(type, 0);
    if (!object) return NULL;
    Ledger *self = (Ledger *)object;
    self->worker = Py_NewRef(worker);
    self->core = (Core *)Py_NewRef(core);
    self->functions = Py_NewRef(functions);
    self->lowest = UINTPTR_MAX;
    return (self->live = PySet_New(NULL)) ? Py_NewRef(object) : NULL;
}

static void ledger_dealloc(Ledger *self) {
    while (self->oldest) drop_oldest(self);
    Py_XDECREF(self->live);
    Py_XDECREF(self->functions);
    Py_XDECREF(self->worker);
    Py_XDECREF((PyObject *)self->core);
    free_object(self);
}

static PyMethodDef ledger_methods[] = {
    {"submit", METHOD(ledger_submit), METH_FASTCALL, NULL},
    {"scope_begin", METHOD(ledger_scope_begin), METH_NOARGS, NULL},
    {"scope_end", METHOD(ledger_scope_end), METH_NOARGS, NULL},
    {0},
};

static PyType_Spec ledger_spec = {
    .name = "distworker._native.Ledger",
    .basicsize = sizeof(Ledger),
    .slots = (PyType_Slot[]){{Py_tp_new, ledger_new},
                             {Py_tp_dealloc, ledger_dealloc},
                             {Py_tp_methods, ledger_methods},
                             {0}},
};

static PyMemberDef output_members[] = {
    {"ptr", T_OBJECT, offsetof(Output, ptr), READONLY, "The address; 0 if the size is."},
    {"size", T_ULONGLONG, offsetof(Output, size), READONLY, "The size in bytes."},
    {0},
};

static PyType_Spec output_spec = {
    .name = "distworker._native.DistSubmitOutput",
    .basicsize = sizeof(Output),
    .flags = Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, output_dealloc},
                             {Py_tp_repr, output_repr},
                             {Py_tp_members, output_members},
                             {0}},
};

static PyStructSequence_Field result_fields[] = {
    {"task_slot", "The number of the task, from 0."},
    {"outputs", "A DistSubmitOutput for each size."},
    {0},
};

static PyStructSequence_Desc result_description = {"distworker._native.DistSubmitResult",
                                                   "What `submit` gives.", result_fields, 2};

int add_ledger_types(PyObject *module) {
    OWNED ledger_type = PyType_FromSpec(&ledger_spec);
    bool is_added = ledger_type && PyModule_AddType(module, (PyTypeObject *)ledger_type) == 0 &&
                    (output_type = (PyTypeObject *)PyType_FromSpec(&output_spec)) &&
                    PyModule_AddType(module, output_type) == 0 &&
                    (result_type = PyStructSequence_NewType(&result_description)) &&
                    PyModule_AddType(module, result_type) == 0;
    return is_added ? 0 : -1;
}
