/* Levels 4 to 6. A task that submits does so to the worker that runs it, through an *inner* core:
 * one for each level in each host's process. It has tickets and slots of its own, and the handle of
 * the topmost worker, which inside a task stands for the one that runs it. */

#include "native.h"

/* The most slots of all inner cores, so that their stretches fit in one file. */
#define MOST_INNER_SLOTS (1u << 26)

uint32_t plan_inner_slots(Core *core, uint32_t num_local_hosts) {
    if (core->level < 4) return 0;
    /* A rank has a file to itself. */
    uint32_t count = (uint32_t)(core->level - 3) * (core->has_ranks ? 1 : num_local_hosts);
    uint32_t share = MOST_INNER_SLOTS / count;
    core->inner_room = share < SPARE_SLOTS ? share : SPARE_SLOTS;
    return count * core->inner_room;
}

/* That of the worker which runs this thread's task. */
static int32_t current_level(void) {
    if (current_call->worker_type != DIST_WORKER_DIST) return 3;
    return ((const Header *)current_call->params)->level - 1;
}

bool is_reachable(const Core *core) {
    if (!is_ours(core)) return false;
    if (core->outer) return is_inside(core) && current_level() == core->level;
    return core->level < 4 || !is_inside(core);
}

DistStatus free_array(Core *core, void *start) {
    if (core->is_closed) return DIST_CANCELLED;
    if (is_reachable(core)) return dist_worker_free(core->worker, start);
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    OWNED address = PyLong_FromVoidPtr(start);
    if (address) PyList_Append(core->to_free, address);
    PyErr_Restore(type, error, traceback);
    return DIST_OK;
}

void free_dropped_arrays(Core *core) {
    Py_ssize_t count = PyList_Size(core->to_free);
    for (Py_ssize_t i = 0; i < count; i++) {
        dist_worker_free(core->worker, PyLong_AsVoidPtr(PyList_GetItem(core->to_free, i)));
    }
    if (count) PyList_SetSlice(core->to_free, 0, count, NULL);
}

/* (the topmost core, the level of the worker that runs it) of this thread's task; None in a child,
 * and outside a task. */
PyObject *running_core(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    if (!is_python_on_thread) Py_RETURN_NONE;
    return Py_BuildValue("Oi", (PyObject *)current_call->user, current_level());
}

/* A new core for the worker that runs this thread's task. */
PyObject *core_inner(Core *core, PyObject *Py_UNUSED(none)) {
    if (core->level < 4 || !is_inside(core)) return PyErr_BadArgument(), NULL;
    OWNED object = (PyObject *)core_blank();
    if (!object) return NULL;
    Core *self = (Core *)object;
    self->outer = (Core *)Py_NewRef((PyObject *)core);
    self->worker = core->worker, self->level = current_level(), self->is_started = true;
    self->window = core->window, self->default_type = core->default_type;
    self->has_ranks = core->has_ranks && self->level > 3;
    uint32_t host = core->has_ranks ? 0 : current_call->host, room = core->inner_room;
    uint32_t index = host * (uint32_t)(core->level - 3) + (uint32_t)(self->level - 3);
    uint32_t first = core->replies.room + index * room;
    if (replies_share(&self->replies, &core->replies, first, room) < 0) return NULL;
    return Py_NewRef(object);
}

PyObject *core_num_hosts(Core *core, PyObject *Py_UNUSED(none)) {
    uint32_t count;
    if (check_open(core) < 0) return NULL;
    DistStatus status = dist_worker_num_hosts(core->worker, &count);
    return status == DIST_OK ? PyLong_FromUnsignedLong(count) : raise_status(status);
}

PyObject *core_host_info(Core *core, PyObject *host) {
    uint64_t index;
    if (to_count(host, "host", DIST_MAX_HOSTS, &index) < 0 || check_open(core) < 0) return NULL;
    DistHostInfo info = {.size = sizeof info};
    DistStatus status;
    WITHOUT_GIL(status = dist_worker_host_info(core->worker, (uint32_t)index, &info));
    if (status != DIST_OK) return raise_status(status);
#define COUNT(name) (unsigned long long)info.name
    return Py_BuildValue("NiKKKKKK", decode_text(info.name), info.pid, COUNT(tasks), COUNT(running),
                         COUNT(respawned), COUNT(bytes_sent), COUNT(bytes_received),
                         COUNT(copy_bytes));
}

/* `set_residence(address, bytes, residence)` */
PyObject *core_set_residence(Core *core, PyObject *args) {
    unsigned long long start, bytes;
    int residence;
    if (!PyArg_ParseTuple(args, "KKi", &start, &bytes, &residence) || check_open(core) < 0)
        return NULL;
    DistStatus status;
    WITHOUT_GIL(status = dist_worker_set_residence(core->worker, (void *)(uintptr_t)start, bytes,
                                                   residence));
    return none_or_raise(status);
}
