/* From keywords to a `DistWorkerConfig`. */

#include "native.h"

typedef enum { NUMBER, HANDLE, TEXT, TEXTS, DEVICES, PTO_FILES } FieldKind;

#define FIELD(name, kind) \
    {#name, kind, offsetof(DistWorkerConfig, name), sizeof(((DistWorkerConfig *)0)->name)}

static const struct Field {
    const char *name;
    FieldKind kind;
    size_t offset, bytes;
} FIELDS[] = {
    FIELD(level, NUMBER),
    FIELD(num_threads, NUMBER),
    FIELD(num_sub_workers, NUMBER),
    FIELD(device_ids, DEVICES),
    FIELD(platform, TEXT),
    FIELD(arena_bytes, NUMBER),
    FIELD(staging_bytes, NUMBER),
    FIELD(flags, NUMBER),
    FIELD(window, NUMBER),
    FIELD(init_timeout_ms, NUMBER),
    FIELD(grace_ms, NUMBER),
    FIELD(stall_ms, NUMBER),
    FIELD(max_tasks_per_child, NUMBER),
    FIELD(thread_stack_bytes, NUMBER),
    FIELD(child_program, TEXT),
    FIELD(child_arguments, TEXTS),
    FIELD(runtime, TEXT),
    FIELD(pto_root, TEXT),
    FIELD(pto_files, PTO_FILES),
    FIELD(num_hosts, NUMBER),
    FIELD(pod_size, NUMBER),
    FIELD(supernode_size, NUMBER),
    FIELD(mpi_comm, HANDLE),
    FIELD(host_timeout_ms, NUMBER),
    FIELD(copy_bytes, NUMBER),
};

int to_count(PyObject *value, const char *name, uint64_t most, uint64_t *out) {
    if (!PyIndex_Check(value)) {
        PyErr_Format(PyExc_TypeError, "`%s` is %R; it must be an integer", name, value);
        return -1;
    }
    int overflow;
    long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (number == -1 && PyErr_Occurred()) return -1;
    if (number < 0 || (uint64_t)number > most) {
        PyErr_Format(PyExc_ValueError, "`%s` is %R, which is negative or too large", name, value);
        return -1;
    }
    *out = (uint64_t)number;
    return 0;
}

/* In these, `kept` is a list that holds what the configuration points to. */

static int to_text(PyObject *value, PyObject *kept, const char **out) {
    OWNED text = NULL;
    if (!PyUnicode_FSConverter(value, &text)) return -1;
    *out = PyBytes_AsString(text);
    return PyList_Append(kept, text);
}

static int set_list(DistWorkerConfig *config, const struct Field *field, PyObject *value,
                    PyObject *kept) {
    OWNED items = PySequence_Tuple(value);
    if (!items) return -1;
    Py_ssize_t count = PyTuple_Size(items);
    OWNED room = PyByteArray_FromStringAndSize(NULL, (count + 1) * (Py_ssize_t)sizeof(void *));
    if (!room || PyList_Append(kept, room) < 0) return -1;
    void *list = memset(PyByteArray_AsString(room), 0, (size_t)PyByteArray_Size(room));
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *item = PyTuple_GetItem(items, i);
        uint64_t id;
        if (field->kind == TEXTS) {
            if (to_text(item, kept, (const char **)list + i) < 0) return -1;
        } else {
            if (to_count(item, field->name, INT32_MAX, &id) < 0) return -1;
            ((int32_t *)list)[config->num_devices++] = (int32_t)id;
        }
    }
    memcpy((char *)config + field->offset, &list, sizeof list);
    return 0;
}

static int set_pto_files(DistWorkerConfig *config, PyObject *value, PyObject *kept) {
    OWNED paths = PySequence_Tuple(value);
    OWNED room = paths ? PyByteArray_FromStringAndSize(NULL, sizeof(DistPtoFiles)) : NULL;
    if (!room || PyList_Append(kept, room) < 0) return -1;
    Py_ssize_t count = PyTuple_Size(paths);
    if (count != 3 && count != 4) {
        PyErr_SetString(PyExc_ValueError, "`pto_files` is (host, aicpu, aicore[, sim_context])");
        return -1;
    }
    DistPtoFiles *files = (DistPtoFiles *)PyByteArray_AsString(room);
    *files = (DistPtoFiles){.size = sizeof *files};
    const char **places[] = {&files->host, &files->aicpu, &files->aicore, &files->sim_context};
    for (Py_ssize_t i = 0; i < count; i++) {
        if (to_text(PyTuple_GetItem(paths, i), kept, places[i]) < 0) return -1;
    }
    config->pto_files = files;
    return 0;
}

static int set_field(DistWorkerConfig *config, const struct Field *field, PyObject *value,
                     PyObject *kept) {
    void *place = (char *)config + field->offset;
    if (field->kind == TEXT) return to_text(value, kept, place);
    if (field->kind == PTO_FILES) return set_pto_files(config, value, kept);
    if (field->kind == TEXTS || field->kind == DEVICES)
        return set_list(config, field, value, kept);
    uint64_t number;
    bool is_short = field->bytes == sizeof(uint32_t);
    uint64_t most = field->kind == HANDLE ? UINT32_MAX : is_short ? INT32_MAX : INT64_MAX;
    if (to_count(value, field->name, most, &number) < 0) return -1;
    uint32_t short_number = (uint32_t)number;
    memcpy(place, is_short ? (void *)&short_number : (void *)&number, field->bytes);
    return 0;
}

/* Every fork goes through Python's own hooks, under the GIL. Only a thread of Python's forks. */

static _Thread_local PyGILState_STATE before_the_fork;

static void before_fork(void *Py_UNUSED(user)) {
    before_the_fork = PyGILState_Ensure();
    flush_streams();
    PyOS_BeforeFork();
}

static void after_fork_parent(void *Py_UNUSED(user)) {
    PyOS_AfterFork_Parent();
    PyGILState_Release(before_the_fork);
}

static void after_fork_child(void *Py_UNUSED(user)) {
    PyOS_AfterFork_Child();
    PyGILState_Release(before_the_fork);
}

PyObject *read_config(PyObject *fields, DistWorkerConfig *config) {
    OWNED kept = PyList_New(0);
    if (!kept) return NULL;
    const struct Field *end = FIELDS + sizeof FIELDS / sizeof *FIELDS;
    PyObject *name, *value;
    for (Py_ssize_t at = 0; PyDict_Next(fields, &at, &name, &value);) {
        const struct Field *field = FIELDS;
        while (field < end && PyUnicode_CompareWithASCIIString(name, field->name) != 0) field++;
        if (field == end) {
            PyErr_Format(PyExc_TypeError, "a worker has no setting %R", name);
            return NULL;
        }
        if (value != Py_None && set_field(config, field, value, kept) < 0) return NULL;
    }
    return Py_NewRef(kept);
}

int create_worker(PyObject *fields, DistWorker **out) {
    DistWorkerConfig config = {.size = sizeof config,
                               .before_fork = before_fork,
                               .after_fork_parent = after_fork_parent,
                               .after_fork_child = after_fork_child};
    OWNED kept = read_config(fields, &config);
    if (!kept) return -1;
    DistStatus status = dist_worker_create(&config, out);
    return status == DIST_OK ? 0 : (raise_status(status), -1);
}
