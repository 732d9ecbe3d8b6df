/* `Door`: the base of `Worker`, which has `submit` so that no Python frame surrounds it. */

#include "native.h"

typedef struct {
    PyObject_HEAD
    Core *core;
} Door;

/* A call as the caller made it. The values of the keywords follow the positional ones. */
typedef struct {
    PyObject *function;
    PyObject *const *values;
    Py_ssize_t num_positional;
    /* Those that are no options, or NULL. */
    PyObject *keywords;
    /* Whether arrays are pickled like any other value. */
    bool by_value;
    bool has_per_rank;
} Request;

int id_of(Core *core, PyObject *future, DistTaskId *id) {
    if (!PyObject_TypeCheck(future, types.ticket) || ((Ticket *)future)->origin != core->origin) {
        PyErr_Format(PyExc_TypeError, "%R is not a future of this worker", future);
        return -1;
    }
    *id = ((Ticket *)future)->id;
    return 0;
}

static int set_after(Core *core, DistTask *task, Writer *after, PyObject *value) {
    OWNED futures =
        PyObject_TypeCheck(value, types.ticket) ? PyTuple_Pack(1, value) : PySequence_Tuple(value);
    if (!futures) return -1;
    for (Py_ssize_t i = 0; i < PyTuple_Size(futures); i++) {
        DistTaskId id;
        if (id_of(core, PyTuple_GetItem(futures, i), &id) < 0) return -1;
        WRITE(after, DistTaskId, id);
    }
    task->after = (DistTaskId *)after->data;
    task->num_after = after->length / sizeof(DistTaskId);
    return writer_check(after);
}

static bool equals(PyObject *text, PyObject *name) {
    return text == name || (PyUnicode_Check(text) && PyUnicode_Compare(text, name) == 0);
}

static int set_type(DistTask *task, PyObject *value) {
    task->worker_type = equals(value, names.sub)      ? DIST_WORKER_SUB
                        : equals(value, names.thread) ? DIST_WORKER_THREAD
                        : equals(value, names.chip)   ? DIST_WORKER_CHIP
                        : equals(value, names.dist)   ? DIST_WORKER_DIST
                                                      : -1;
    if (task->worker_type >= 0) return 0;
    PyErr_Format(PyExc_ValueError, "`on` is %R; it must be 'sub', 'chip', 'thread' or 'dist'",
                 value);
    return -1;
}

static int set_priority(DistTask *task, PyObject *value) {
    int overflow;
    long priority = PyLong_AsLongAndOverflow(value, &overflow);
    if (priority == -1 && PyErr_Occurred()) return -1;
    task->priority = (int32_t)priority;
    if (!overflow && task->priority == priority) return 0;
    PyErr_Format(PyExc_ValueError, "`priority` is %R, which does not fit in 32 bits", value);
    return -1;
}

/* A new keyword of `submit` would be taken from the functions that have it, so later options go in
 * this one. */
static int refuse_options(void) {
    PyErr_SetString(PyExc_TypeError, "`options` is reserved for later versions; to give a function "
                                     "a keyword of that name, use functools.partial");
    return -1;
}

int set_option(Core *core, DistTask *task, Writer *after, PyObject *name, PyObject *value) {
    uint64_t number = 0;
    int outcome;
    bool is_default = value == Py_None;
    if (equals(name, names.on)) {
        outcome = is_default ? 0 : set_type(task, value);
    } else if (equals(name, names.after)) {
        outcome = is_default ? 0 : set_after(core, task, after, value);
    } else if (equals(name, names.worker_index)) {
        outcome = is_default ? 0 : to_count(value, "worker_index", UINT32_MAX, &number);
        task->worker_index = (uint32_t)number;
        task->flags |= is_default ? 0 : DIST_TASK_PINNED;
    } else if (equals(name, names.host_index)) {
        outcome = is_default ? 0 : to_count(value, "host_index", DIST_MAX_HOSTS, &number);
        task->host = (uint32_t)number;
        task->flags |= is_default ? 0 : DIST_TASK_ON_HOST;
    } else if (equals(name, names.group_size)) {
        outcome = is_default ? 0 : to_count(value, "group_size", DIST_MAX_WORKERS, &number);
        task->group_size = (uint32_t)number;
    } else if (equals(name, names.priority)) {
        outcome = is_default ? 0 : set_priority(task, value);
    } else if (equals(name, names.timeout_ms)) {
        outcome = is_default ? 0 : to_count(value, "timeout_ms", INT64_MAX, &task->timeout_ms);
    } else if (equals(name, names.max_retries)) {
        outcome = is_default ? 0 : to_count(value, "max_retries", UINT32_MAX, &number);
        task->max_retries = (uint32_t)number;
    } else if (equals(name, names.options)) {
        outcome = is_default ? 0 : refuse_options();
    } else {
        return 0;
    }
    return outcome < 0 ? -1 : 1;
}

/* A native function is given the arrays as they come, and one `bytes` as its parameters. */
static int write_native(const Request *request, Uses *uses, Writer *params) {
    bool is_valid = !request->keywords;
    for (Py_ssize_t i = 0; is_valid && i < request->num_positional; i++) {
        PyObject *value = request->values[i];
        if (i + 1 == request->num_positional && PyBytes_Check(value)) {
            write_bytes(params, PyBytes_AsString(value), (size_t)PyBytes_Size(value));
        } else {
            int is_view = add_view(uses, NULL, value);
            if (is_view < 0) return -1;
            is_valid = is_view;
        }
    }
    if (is_valid) return 0;
    PyErr_SetString(PyExc_TypeError,
                    "a native function takes arrays and tokens, and then at most one bytes");
    return -1;
}

static int add_views(Uses *uses, Writer *call, PyObject *marks) {
    for (Py_ssize_t i = 0; i < PyList_Size(marks); i++) {
        if (add_view(uses, call, PyList_GetItem(marks, i)) < 0) return -1;
    }
    return 0;
}

/* What a task in the host is given for `value`: the same without its marks. */
static PyObject *local_value(Core *core, Uses *uses, PyObject *value) {
    if (PyLong_CheckExact(value) || PyFloat_CheckExact(value)) return Py_NewRef(value);
    if (is_per_rank(value)) {
        OWNED items = local_value(core, uses, ((Mark *)value)->target);
        return items ? CALL((PyObject *)types.per_rank, items) : NULL;
    }
    if (PyList_CheckExact(value) || PyTuple_Check(value) || PyDict_CheckExact(value)) {
        OWNED marks = PyList_New(0);
        OWNED bare = marks ? CALL(python.unwrap, value, marks, core) : NULL;
        return bare && add_views(uses, NULL, marks) == 0 ? Py_NewRef(bare) : NULL;
    }
    if (add_view(uses, NULL, value) < 0) return NULL;
    return Py_NewRef(is_mark(value) ? ((Mark *)value)->target : value);
}

static PyObject *local_call(Core *core, const Request *request, Uses *uses) {
    OWNED args = PyTuple_New(request->num_positional);
    OWNED keywords = request->keywords ? PyDict_New() : Py_NewRef(Py_None);
    if (!args || !keywords) return NULL;
    for (Py_ssize_t i = 0; i < request->num_positional; i++) {
        PyObject *value = local_value(core, uses, request->values[i]);
        if (!value || PyTuple_SetItem(args, i, value) < 0) return NULL;
    }
    PyObject *name, *given;
    for (Py_ssize_t at = 0;
         request->keywords && PyDict_Next(request->keywords, &at, &name, &given);) {
        OWNED value = local_value(core, uses, given);
        if (!value || PyDict_SetItem(keywords, name, value) < 0) return NULL;
    }
    return PyTuple_Pack(3, request->function, args, keywords);
}

/* The values that need a pickler are gathered in `*others`, and share one. */
static int write_pickled(Writer *call, PyObject *value, PyObject **others) {
    WRITE(call, char, TAG_PICKLED);
    return *others || (*others = PyList_New(0)) ? PyList_Append(*others, value) : -1;
}

static int write_value(const Request *request, Uses *uses, Writer *call, PyObject *value,
                       PyObject **others) {
    if (is_per_rank(value) && !request->by_value) {
        WRITE(call, char, TAG_PER_RANK);
        value = ((Mark *)value)->target;
    }
    if (write_plain(call, value)) return 0;
    int is_view = request->by_value ? 0 : add_view(uses, call, value);
    return is_view ? is_view : write_pickled(call, value, others);
}

/* Makes a `bytes` the task's next argument, which is staged. */
static int add_bytes(Uses *uses, PyObject *bytes) {
    DistArg arg = {
        .ptr = PyBytes_AsString(bytes), .bytes = (size_t)PyBytes_Size(bytes), .access = DIST_IN};
    write_bytes(uses->args, &arg, sizeof arg);
    uses->has_large |= arg.bytes >= LARGE;
    return keep(uses, bytes);
}

/* Writes a call for `run.c` to read: the function, the positional values, the keywords, and then
 * the arrays that the pickle names and the pickle itself. In the place of a large pickle come an
 * empty one and the number of the argument that holds it. */
static int write_call(Door *door, const Request *request, PyObject *known, Uses *uses, Writer *call,
                      Header *header) {
    OWNED others = NULL;
    if (known == Py_None) {
        if (write_pickled(call, request->function, &others) < 0) return -1;
    } else {
        WRITE(call, char, TAG_KNOWN_FUNCTION);
        write_blob(call, known);
    }
    WRITE(call, Py_ssize_t, request->num_positional);
    for (Py_ssize_t i = 0; i < request->num_positional; i++) {
        if (write_value(request, uses, call, request->values[i], &others) < 0) return -1;
    }
    WRITE(call, Py_ssize_t, request->keywords ? PyDict_Size(request->keywords) : 0);
    PyObject *name, *value;
    for (Py_ssize_t at = 0;
         request->keywords && PyDict_Next(request->keywords, &at, &name, &value);) {
        if (write_value(request, uses, call, name, &others) < 0) return -1;
        if (write_value(request, uses, call, value, &others) < 0) return -1;
    }
    if (!others) return 0;

    OWNED marks = request->by_value ? Py_NewRef(Py_None) : PyList_New(0);
    OWNED pickle = marks ? CALL_METHOD((PyObject *)door, names._dump, others, marks) : NULL;
    if (!pickle) return -1;
    header->pickles_at = call->length;
    WRITE(call, Py_ssize_t, request->by_value ? 0 : PyList_Size(marks));
    if (!request->by_value && add_views(uses, call, marks) < 0) return -1;
    if (PyBytes_Size(pickle) <= DIST_MAX_PARAMS_BYTES) return write_blob(call, pickle), 0;
    WRITE(call, Py_ssize_t, 0);
    WRITE(call, uint32_t, (uint32_t)(uses->args->length / sizeof(DistArg)));
    return add_bytes(uses, pickle);
}

/* Puts the call in the parameters, or if it is too large makes it an argument, which is staged. */
static int attach_call(Writer *params, const Writer *call, Uses *uses) {
    if (writer_check(call) < 0) return -1;
    if (params->length + call->length <= DIST_MAX_PARAMS_BYTES) {
        write_bytes(params, call->data, call->length);
        return 0;
    }
    OWNED copy = PyBytes_FromStringAndSize(call->data, (Py_ssize_t)call->length);
    return copy ? add_bytes(uses, copy) : -1;
}

static int write_python(Door *door, const Request *request, PyObject *known, bool is_local,
                        Ticket *ticket, Uses *uses, Writer *params) {
    PyObject *capture = ticket->num_slots ? NULL : current_capture(door->core);
    Header header = {.reporter = ticket,
                     .slot = ticket->num_slots ? ticket->slots[0] : 0,
                     .num_slots = ticket->num_slots,
                     .number = capture ? (uint32_t)PyList_Size(capture) : 0,
                     .level = door->core->level};
    WRITER(call);
    ticket->is_python = true;
    if (is_local) {
        header.local = ticket;
        ticket->has_per_rank = request->has_per_rank;
        if (!(ticket->call = local_call(door->core, request, uses))) return -1;
        if (ticket->is_group && ticket->num_slots) {
            OWNED one = Py_BuildValue("[O]", Py_None);
            if (!one || !(ticket->outcome = PySequence_Repeat(one, ticket->num_slots))) return -1;
        }
    } else if (write_call(door, request, known, uses, &call, &header) < 0) {
        return -1;
    }
    write_bytes(params, &header, sizeof header);
    for (uint32_t i = 0; i < ticket->num_slots; i++) WRITE(params, uint32_t, ticket->slots[i]);
    return attach_call(params, &call, uses);
}

/* What `Worker._route` says of a function: (callable id, how a child comes to know it, ...). The
 * second is None if the function is pickled with each call, and False if it is native. */
static PyObject *route_of(Door *door, PyObject *function, bool is_local) {
    OWNED key = PyLong_FromVoidPtr(function);
    PyObject *route = key ? PyDict_GetItemWithError(door->core->routes, key) : NULL;
    if (route || PyErr_Occurred()) return Py_XNewRef(route);
    return CALL_METHOD((PyObject *)door, names._route, function, is_local ? Py_True : Py_False);
}

static PyObject *submit(Door *door, const Request *request, DistTask *task) {
    Core *core = door->core;
    if (!core->is_started) {
        OWNED started = CALL_METHOD((PyObject *)door, names.start);
        if (!started) return NULL;
    }
    if (check_open(core) < 0) return NULL;
    bool is_local = (task->worker_type == DIST_WORKER_THREAD && core->level < 4) ||
                    (task->worker_type == DIST_WORKER_CHIP && core->is_chip);
    OWNED route = route_of(door, request->function, is_local);
    if (!route) return NULL;
    task->callable_id = (int32_t)PyLong_AsLong(PyTuple_GetItem(route, 0));
    PyObject *known = PyTuple_GetItem(route, 1);

    OWNED capture = Py_XNewRef(current_capture(core));
    Ticket *ticket = ticket_new(core, capture ? 0 : task->group_size ? task->group_size : 1);
    OWNED future = (PyObject *)ticket;
    if (!future) return NULL;
    ticket->is_group = task->group_size != 0;

    WRITER(args);
    WRITER(params);
    Uses uses = {.args = &args};
    if (task->num_args) write_bytes(&args, task->args, task->num_args * sizeof(DistArg));
    int outcome = known == Py_False
                      ? write_native(request, &uses, &params)
                      : write_python(door, request, known, is_local, ticket, &uses, &params);
    ticket->kept = uses.kept;
    if (outcome < 0 || writer_check(&args) < 0 || writer_check(&params) < 0 || check_open(core) < 0)
        return NULL;
    task->args = (DistArg *)args.data;
    task->num_args = args.length / sizeof(DistArg);
    task->params = params.data;
    task->params_bytes = params.length;

    if (capture && PyList_Append(capture, future) < 0) return NULL;
    if (!capture) ticket_enlist(ticket, task);
    if (!capture && leaves_data(core)) task->flags |= DIST_TASK_LEAVE_DATA;
    /* The engine's window is wider than ours, so the call does not wait. */
    DistStatus status;
    if (uses.has_large && !is_local) {
        WITHOUT_GIL(status = dist_worker_submit(core->worker, task, &ticket->id));
    } else {
        status = dist_worker_submit(core->worker, task, &ticket->id);
    }
    if (status == DIST_OK) return Py_NewRef(future);
    if (!capture) ticket_abandon(ticket);
    return raise_status(status);
}

PyObject *submit_function(PyObject *door, PyObject *function, PyObject *value, DistTask *task) {
    Request request = {.function = function, .values = &value, .num_positional = value != NULL};
    return submit((Door *)door, &request, task);
}

static int check_door(const Door *door) {
    return door->core ? 0
                      : (PyErr_SetString(PyExc_RuntimeError, "Worker.__init__ has not run"), -1);
}

/* A `PerRank` needs an item for each member. */
static int check_items(PyObject *value, const DistTask *task) {
    PyObject *items = ((Mark *)value)->target;
    if (is_mark(items)) items = ((Mark *)items)->target;
    if (!PySequence_Check(items)) {
        OWNED name = PyType_GetName(Py_TYPE(items));
        if (name)
            PyErr_Format(PyExc_TypeError, "PerRank takes a sequence or an array, not %U", name);
        return -1;
    }
    Py_ssize_t count = PySequence_Size(items), members = task->group_size ? task->group_size : 1;
    if (count >= 0 && count != members)
        PyErr_Format(PyExc_ValueError, "PerRank has %zd items, but `group_size` is %zd", count,
                     members);
    return count == members ? 0 : -1;
}

static PyObject *door_submit(Door *door, PyObject *const *values, Py_ssize_t count,
                             PyObject *keyword_names) {
    if (check_door(door) < 0) return NULL;
    if (count == 0)
        return PyErr_Format(PyExc_TypeError, "submit needs a function as its first argument");
    DistTask task = {.size = sizeof task, .worker_type = door->core->default_type};
    WRITER(after);
    OWNED keywords = NULL;
    Py_ssize_t num_keywords = keyword_names ? PyTuple_Size(keyword_names) : 0;
    for (Py_ssize_t i = 0; i < num_keywords; i++) {
        PyObject *name = PyTuple_GetItem(keyword_names, i);
        int is_option = set_option(door->core, &task, &after, name, values[count + i]);
        if (is_option < 0) return NULL;
        if (is_option) continue;
        if (!keywords && !(keywords = PyDict_New())) return NULL;
        if (PyDict_SetItem(keywords, name, values[count + i]) < 0) return NULL;
    }
    Request request = {values[0], values + 1, count - 1, .keywords = keywords};
    for (Py_ssize_t i = 1; i < count + num_keywords; i++) {
        if (!is_per_rank(values[i])) continue;
        if (check_items(values[i], &task) < 0) return NULL;
        request.has_per_rank = true;
    }
    return submit(door, &request, &task);
}

/* `_submit_by_value(keywords, function, *args)`, for `Executor`. */
static PyObject *door_submit_by_value(Door *door, PyObject *const *values, Py_ssize_t count) {
    if (check_door(door) < 0) return NULL;
    if (count < 2 || !PyDict_Check(values[0])) return PyErr_BadArgument(), NULL;
    DistTask task = {.size = sizeof task, .worker_type = DIST_WORKER_SUB};
    Request request = {values[1], values + 2, count - 2, values[0], .by_value = true};
    return submit(door, &request, &task);
}

static int door_init(Door *self, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *core;
    if (!PyArg_ParseTuple(args, "O!", types.core, &core)) return -1;
    if (self->core)
        return PyErr_SetString(PyExc_RuntimeError, "Worker.__init__ has run already"), -1;
    self->core = (Core *)Py_NewRef(core);
    return 0;
}

static void door_dealloc(Door *self) {
    Py_XDECREF((PyObject *)self->core);
    free_object(self);
}

static PyMethodDef door_methods[] = {
    {"submit", METHOD(door_submit), METH_FASTCALL | METH_KEYWORDS,
     "submit($self, fn, /, *args, on=None, worker_index=None, group_size=None, after=None, "
     "priority=None, "
     "timeout_ms=None, max_retries=None, host_index=None, options=None, **kwargs)\n--\n\n"
     "Runs `fn(*args, **kwargs)` after the earlier tasks that use the same bytes, and gives its "
     "future.\n\n"
     "Arrays are marked `In`, `Out` or `InOut`; one without a mark is read, and written\n"
     "unless it is read-only. `on` is 'sub', 'chip', 'thread' or 'dist'.\n"
     "`options` is reserved, and no later version takes any other keyword from `fn`.\n"
     "It waits only while `window` tasks are unfinished."},
    {"_submit_by_value", METHOD(door_submit_by_value), METH_FASTCALL, NULL},
    {0},
};

static PyMemberDef door_members[] = {
    {"_core", T_OBJECT_EX, offsetof(Door, core), READONLY, NULL},
    {0},
};

PyType_Spec door_spec = {
    .name = "distworker._native.Door",
    .basicsize = sizeof(Door),
    .flags = Py_TPFLAGS_BASETYPE,
    .slots = (PyType_Slot[]){{Py_tp_new, PyType_GenericNew},
                             {Py_tp_init, door_init},
                             {Py_tp_dealloc, door_dealloc},
                             {Py_tp_methods, door_methods},
                             {Py_tp_members, door_members},
                             {0}},
};
