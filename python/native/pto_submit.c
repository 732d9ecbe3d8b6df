/* From a `WorkerPayload` to a task. */

#include "pto.h"

#define PAYLOAD_FIELDS(X) \
    X(callable) X(args) X(block_dim) X(aicpu_thread_num) X(enable_profiling) X(callable_id)

static struct {
    PAYLOAD_FIELDS(AS_OBJECT)
} fields;

int intern_payload_fields(void) {
#define INTERN_FIELD(name) \
    if (!(fields.name = PyUnicode_InternFromString(#name))) return -1;
    PAYLOAD_FIELDS(INTERN_FIELD)
    return 0;
}

int to_address(PyObject *value, const char *name, const void **out) {
    uint64_t number;
    if (to_count(value, name, INT64_MAX, &number) < 0) return -1;
    *out = (void *)(uintptr_t)number;
    return 0;
}

static PyObject *field_of(PyObject *payload, PyObject *name) {
    PyObject *value = PyObject_GetAttr(payload, name);
    if (value || !PyErr_ExceptionMatches(PyExc_AttributeError)) return value;
    PyErr_Clear();
    return PyErr_Format(PyExc_TypeError, "%R is not a WorkerPayload", payload);
}

static int read_address(PyObject *payload, PyObject *name, const void **out) {
    OWNED value = field_of(payload, name);
    return value ? to_address(value, PyUnicode_AsUTF8AndSize(name, NULL), out) : -1;
}

static int read_int(PyObject *payload, PyObject *name, int32_t *out) {
    OWNED value = field_of(payload, name);
    if (!value) return -1;
    int overflow = 0;
    bool is_integer = PyIndex_Check(value);
    long number = is_integer ? PyLong_AsLongAndOverflow(value, &overflow) : 0;
    if (number == -1 && PyErr_Occurred()) return -1;
    *out = (int32_t)number;
    if (is_integer && !overflow && *out == number) return 0;
    PyErr_Format(is_integer ? PyExc_ValueError : PyExc_TypeError,
                 "`%U` is %R; it must be an integer of 32 bits", name, value);
    return -1;
}

int read_callable_id(PyObject *payload, int32_t *out) {
    return read_int(payload, fields.callable_id, out);
}

int read_payload(PyObject *payload, DistWorkerPayload *out) {
    *out = (DistWorkerPayload){.task_slot = -1};
    OWNED profiling = field_of(payload, fields.enable_profiling);
    int is_profiled = profiling ? PyObject_IsTrue(profiling) : -1;
    out->enable_profiling = is_profiled;
    bool has_failed = is_profiled < 0 ||
                      read_address(payload, fields.callable, &out->callable) < 0 ||
                      read_address(payload, fields.args, &out->args) < 0 ||
                      read_int(payload, fields.block_dim, &out->block_dim) < 0 ||
                      read_int(payload, fields.aicpu_thread_num, &out->aicpu_thread_num) < 0;
    return has_failed ? -1 : read_callable_id(payload, &out->callable_id);
}

PyObject *submit_payloads(Core *core, DistTask *task, const DistWorkerPayload *payloads,
                          size_t count) {
    OWNED capture = Py_XNewRef(current_capture(core));
    Ticket *ticket = ticket_new(core, capture ? 0 : 1);
    OWNED future = (PyObject *)ticket;
    if (!future || (capture && PyList_Append(capture, future) < 0)) return NULL;
    if (!capture) ticket_enlist(ticket, task);
    DistStatus status;
    /* It may stage tensors of any size. */
    WITHOUT_GIL(status =
                    dist_worker_submit_payloads(core->worker, task, payloads, count, &ticket->id));
    if (status == DIST_OK) return Py_NewRef(future);
    if (!capture) ticket_abandon(ticket);
    return raise_status(status);
}

/* `submit_to_chip(core, payload, the list of objects to keep until it has ended, options)` */
PyObject *submit_to_chip(PyObject *Py_UNUSED(module), PyObject *args) {
    Core *core;
    PyObject *given, *kept, *options, *name, *value;
    DistWorkerPayload payload;
    if (!PyArg_ParseTuple(args, "O!OO!O!", types.core, &core, &given, &PyList_Type, &kept,
                          &PyDict_Type, &options) ||
        read_payload(given, &payload) < 0) {
        return NULL;
    }
    DistTask task = {.size = sizeof task, .worker_type = DIST_WORKER_CHIP};
    WRITER(after);
    for (Py_ssize_t at = 0; PyDict_Next(options, &at, &name, &value);) {
        if (set_option(core, &task, &after, name, value) < 0) return NULL;
    }
    Ticket *ticket = (Ticket *)submit_payloads(core, &task, &payload, 1);
    /* A captured one has no slot, and looks settled. */
    if (ticket && (!ticket->is_settled || current_capture(core))) ticket->kept = Py_NewRef(kept);
    return (PyObject *)ticket;
}
