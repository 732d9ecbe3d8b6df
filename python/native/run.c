/* The `DistTaskFn`s that run Python. */

#include "native.h"

#include <pthread.h>

/* The most functions that a child remembers. */
#define MOST_KNOWN 4096

_Thread_local const DistCall *current_call;
_Thread_local bool is_python_on_thread;

/* In a child: the replies of its host, and by key the functions that it has unpickled. */
static Replies childs_replies;
static PyObject *childs_functions;
/* In a spawned template: the arguments of `become_template`. */
static PyObject *legacy;

/* A known function is a key of 8 bytes, and then its pickle. */
static PyObject *read_known_function(Reader *reader, PyObject *known_functions) {
    Py_ssize_t bytes;
    const char *blob = skip_blob(reader, &bytes);
    if (!blob) return NULL;
    Reader inner = {blob, blob + bytes};
    unsigned long long number;
    OWNED key = READ(&inner, number) < 0 ? NULL : PyLong_FromUnsignedLongLong(number);
    PyObject *known = key ? PyDict_GetItemWithError(known_functions, key) : NULL;
    if (known || PyErr_Occurred()) return Py_XNewRef(known);
    OWNED function =
        PyObject_CallFunction(python.load, "y#", inner.at, (Py_ssize_t)(inner.end - inner.at));
    if (PyDict_Size(known_functions) >= MOST_KNOWN) PyDict_Clear(known_functions);
    return function && PyDict_SetItem(known_functions, key, function) == 0 ? Py_NewRef(function)
                                                                           : NULL;
}

/* `pickled` is an iterator over the values that were pickled. */
static PyObject *read_value(Reader *reader, const DistCall *call, PyObject *pickled) {
    switch (*reader->at++) {
    case TAG_VIEW: return read_view(reader, call);
    case TAG_TOKEN: return read_token(reader);
    case TAG_KNOWN_FUNCTION:
        return read_known_function(
            reader, is_on_thread(call) ? ((Core *)call->user)->known_functions : childs_functions);
    case TAG_PICKLED: return PyIter_Next(pickled);
    case TAG_PER_RANK: {
        OWNED items = read_value(reader, call, pickled);
        return items ? PySequence_GetItem(items, call->rank) : NULL;
    }
    default: return reader->at--, read_plain(reader);
    }
}

static PyObject *read_values(Reader *reader, const DistCall *call, PyObject *pickled) {
    Py_ssize_t count;
    OWNED values = READ(reader, count) < 0 ? NULL : PyTuple_New(count);
    for (Py_ssize_t i = 0; values && i < count; i++) {
        PyObject *value = read_value(reader, call, pickled);
        if (!value || PyTuple_SetItem(values, i, value) < 0) return NULL;
    }
    return Py_XNewRef(values);
}

static PyObject *read_pickled(Reader reader, const DistCall *call) {
    OWNED views = read_values(&reader, call, NULL);
    if (!views) return NULL;
    Py_ssize_t bytes;
    const char *blob = skip_blob(&reader, &bytes);
    uint32_t arg;
    if (blob && bytes == 0 && READ(&reader, arg) == 0) {
        blob = call->args[arg].ptr, bytes = (Py_ssize_t)call->args[arg].bytes;
    }
    OWNED pickle = blob ? PyMemoryView_FromMemory((char *)blob, bytes, PyBUF_READ) : NULL;
    OWNED values = pickle ? CALL(python.load, pickle, views) : NULL;
    return values ? PyObject_GetIter(values) : NULL;
}

/* Reads what `write_call` wrote, and makes the call. */
static PyObject *call_in_child(const DistCall *call, const Header *header) {
    const char *params = call->params;
    Reader reader = {params + sizeof *header + header->num_slots * sizeof(uint32_t),
                     params + call->params_bytes};
    if (reader.at == reader.end) {
        const DistArg *last = &call->args[call->num_args - 1];
        reader = (Reader){last->ptr, (char *)last->ptr + last->bytes};
    }
    OWNED pickled = NULL;
    if (header->pickles_at &&
        !(pickled = read_pickled((Reader){reader.at + header->pickles_at, reader.end}, call))) {
        return NULL;
    }
    OWNED function = read_value(&reader, call, pickled);
    OWNED args = function ? read_values(&reader, call, pickled) : NULL;
    Py_ssize_t count;
    if (!args || READ(&reader, count) < 0) return NULL;
    OWNED keywords = NULL;
    if (count && !(keywords = PyDict_New())) return NULL;
    for (Py_ssize_t i = 0; i < count; i++) {
        OWNED name = read_value(&reader, call, pickled);
        OWNED value = name ? read_value(&reader, call, pickled) : NULL;
        if (!value || PyDict_SetItem(keywords, name, value) < 0) return NULL;
    }
    return PyObject_Call(function, args, keywords);
}

static int reply_with(Replies *replies, uint32_t slot, Form form, PyObject *pickle) {
    return reply_write(replies, slot, form, PyBytes_AsString(pickle), (size_t)PyBytes_Size(pickle));
}

static int send_result(Replies *replies, uint32_t slot, PyObject *result) {
    WRITER(writer);
    if (write_plain(&writer, result) && !writer.has_failed) {
        return reply_write(replies, slot, FORM_VALUE, writer.data, writer.length);
    }
    OWNED pickle = CALL(python.dump_result, result);
    return pickle ? reply_with(replies, slot, FORM_PICKLE, pickle) : -1;
}

int32_t fail_with(const DistCall *call, PyObject *error) {
    OWNED line = CALL(python.summarize, error);
    const char *text = line ? PyUnicode_AsUTF8AndSize(line, NULL) : NULL;
    PyErr_Clear();
    return dist_call_fail(call, text);
}

static bool may_start(Slot *slot) {
    uint32_t progress = WAITING;
    return atomic_compare_exchange_strong(&slot->progress, &progress, STARTED) ||
           progress == STARTED;
}

/* Tells apart the members and tasks that report to one ticket, so that a retry takes back only the
 * exception of its own earlier attempt. Never 0. */
static uint64_t author_of(const DistCall *call) {
    return (uint64_t)((const Header *)call->params)->number * DIST_MAX_WORKERS + call->rank + 1;
}

static int32_t run_and_reply(const DistCall *call, Replies *replies) {
    const Header *header = call->params;
    bool is_captured = header->num_slots == 0;
    uint32_t slot =
        is_captured ? (uint32_t)header->slot : ((const uint32_t *)(header + 1))[call->rank];
    if (!may_start(&replies->slots[header->slot])) return dist_call_fail(call, "it was cancelled");
    /* An earlier attempt may have replied. */
    Slot *reply = &replies->slots[slot];
    if (!is_captured) {
        atomic_store_explicit(&reply->form, FORM_NOTHING, memory_order_relaxed);
    } else if (atomic_load(&reply->author) == author_of(call)) {
        atomic_store(&reply->author, 0);
        atomic_store(&reply->form, FORM_NOTHING);
    }

    unsigned generation = fork_generation;
    OWNED result = call_in_child(call, header);
    /* The function has forked and returned twice. The engine ends the copy. */
    if (generation != fork_generation) return result == NULL;
    OWNED error =
        result && (is_captured || send_result(replies, slot, result) == 0) ? NULL
                                                                           : take_exception();
    flush_streams();
    if (!error) return 0;
    /* The tasks of a launch share a slot, and the first to fail has it. */
    if (atomic_compare_exchange_strong(&reply->form, &(uint32_t){FORM_NOTHING}, FORM_ERROR)) {
        atomic_store(&reply->author, author_of(call));
        OWNED pickle = CALL(python.dump_error, error);
        if (!pickle || reply_with(replies, slot, FORM_PICKLED_ERROR, pickle) < 0) PyErr_Clear();
    }
    return fail_with(call, error);
}

static int32_t run_in_child(const DistCall *call) { return run_and_reply(call, &childs_replies); }

/* A thread task of a worker with hosts. It has come as a message, on whichever host this is. */
static int32_t run_on_host(const DistCall *call) {
    Core *core = call->user;
    if (!core->known_functions) {
        OWNED started = NULL;
        if ((core->known_functions = PyDict_New()))
            started = PyObject_CallFunction(python.start_host, "Ii", call->host, !is_ours(core));
        OWNED error = started ? NULL : take_exception();
        if (error) return fail_with(call, error);
    }
    return run_and_reply(call, &core->replies);
}

static PyObject *own_item(PyObject *value, uint32_t rank) {
    return is_per_rank(value) ? PySequence_GetItem(((Mark *)value)->target, rank)
                              : Py_NewRef(value);
}

/* Calls (function, args, keywords), with this member's item of each `PerRank`. */
static PyObject *call_as_member(PyObject *parts, uint32_t rank) {
    PyObject *all_args = PyTuple_GetItem(parts, 1), *all_keywords = PyTuple_GetItem(parts, 2);
    OWNED args = PyTuple_New(PyTuple_Size(all_args));
    OWNED keywords = args ? PyDict_New() : NULL;
    if (!keywords) return NULL;
    for (Py_ssize_t i = 0; i < PyTuple_Size(args); i++) {
        PyObject *item = own_item(PyTuple_GetItem(all_args, i), rank);
        if (!item || PyTuple_SetItem(args, i, item) < 0) return NULL;
    }
    PyObject *name, *value;
    for (Py_ssize_t at = 0;
         all_keywords != Py_None && PyDict_Next(all_keywords, &at, &name, &value);) {
        OWNED item = own_item(value, rank);
        if (!item || PyDict_SetItem(keywords, name, item) < 0) return NULL;
    }
    return PyObject_Call(PyTuple_GetItem(parts, 0), args, keywords);
}

static int32_t run_in_host(const DistCall *call) {
    const Header *header = call->params;
    Ticket *reporter = header->reporter;
    if (!may_start(&reporter->core->replies.slots[header->slot]))
        return dist_call_fail(call, "it was cancelled");
    if (reporter->error_author == author_of(call)) Py_CLEAR(reporter->error);
    PyObject *parts = header->local->call, *keywords = PyTuple_GetItem(parts, 2);
    PyObject *result = header->local->has_per_rank
                           ? call_as_member(parts, call->rank)
                           : PyObject_Call(PyTuple_GetItem(parts, 0), PyTuple_GetItem(parts, 1),
                                           keywords == Py_None ? NULL : keywords);
    if (!result) {
        OWNED error = take_exception();
        /* What it raises after it was asked to stop is not the cause. */
        if (!dist_call_should_stop(call)) {
            OWNED former = reporter->error;
            reporter->error = Py_NewRef(error), reporter->error_author = author_of(call);
        }
        return fail_with(call, error);
    }
    if (header->num_slots == 0) {
        Py_DECREF(result);
    } else if (reporter->is_group) {
        PyList_SetItem(reporter->outcome, call->rank, result);
    } else {
        OWNED former = reporter->outcome;
        reporter->outcome = result;
    }
    return 0;
}

/* Takes what a hook has returned. */
static int32_t end_hook(const DistCall *call, PyObject *returned) {
    OWNED result = returned;
    OWNED error = result ? NULL : take_exception();
    flush_streams();
    return error ? fail_with(call, error) : 0;
}

static int32_t stop_child(const DistCall *call) {
    return end_hook(call, PyObject_CallNoArgs(python.stop_child));
}

static int32_t start_child(const DistCall *call) {
    Core *core = call->user;
    PyObject *setup = core ? core->setup : NULL;
    /* The chip of a level 2 worker is the host itself. */
    bool is_child = !core || !is_ours(core);
    int outcome = 0;
    if (!core) {
        const char *path;
        unsigned capacity;
        PyObject *words;
        outcome = PyArg_ParseTuple(legacy, "OsIO", &words, &path, &capacity, &setup)
                      ? replies_open(&childs_replies, path, capacity)
                      : -1;
    } else if (is_child) {
        childs_replies = core->replies;
    }
    /* Those of an outer worker have other keys. */
    if (is_child && outcome == 0 && !(childs_functions = PyDict_New())) outcome = -1;
    return end_hook(
        call, outcome < 0 ? NULL : CALL(python.start_child, setup, is_child ? Py_True : Py_False));
}

/* An exiting interpreter ends any thread that asks for the GIL, which the engine's cannot survive.
 */
static void sleep_for_good(void *Py_UNUSED(unused)) {
    for (;;) pause();
}

static void drop_thread_state(void *state) {
    /* The task has called `exit`, and may hold the GIL. */
    if (current_call) return;
    pthread_cleanup_push(sleep_for_good, NULL);
    if (Py_IsInitialized()) PyEval_RestoreThread(state), PyGILState_Release(PyGILState_UNLOCKED);
    pthread_cleanup_pop(false);
}

/* What runs the destructors of C++'s `thread_local`s. Those of pthread keys would come too late,
 * after Python's own key has been cleared. */
__attribute__((weak)) int __cxa_thread_atexit_impl(void (*)(void *), void *, void *owner);

/* Lets an engine thread keep its Python state from task to task: making one costs more than a task
 * does, and it holds the values of `threading.local`. */
static void keep_thread_state(void) {
    if (PyGILState_GetThisThreadState() || !__cxa_thread_atexit_impl) return;
    PyGILState_Ensure();
    __cxa_thread_atexit_impl(drop_thread_state, PyEval_SaveThread(), &childs_replies);
}

static int32_t with_gil(int32_t (*run)(const DistCall *), const DistCall *call) {
    keep_thread_state();
    PyGILState_STATE state = PyGILState_Ensure();
    const DistCall *outer = current_call;
    bool was_on_thread = is_python_on_thread;
    current_call = call, is_python_on_thread = run == run_in_host || run == run_on_host;
    int32_t outcome = run(call);
    current_call = outer, is_python_on_thread = was_on_thread;
    PyGILState_Release(state);
    return outcome;
}

int32_t in_host(int32_t (*run)(const DistCall *), const DistCall *call) {
    volatile int32_t outcome = 1;
    pthread_cleanup_push(sleep_for_good, NULL);
    if (Py_IsInitialized()) outcome = with_gil(run, call);
    pthread_cleanup_pop(false);
    return outcome;
}

int32_t distworker_python_task(const DistCall *call) {
    if (((const Header *)call->params)->local) return in_host(run_in_host, call);
    return is_on_thread(call) ? in_host(run_on_host, call) : with_gil(run_in_child, call);
}

int32_t distworker_python_start(const DistCall *call) {
    /* A spawned template has no fork hooks: it is left as just before a fork, and never runs
     * Python. */
    if (!call->user) PyOS_AfterFork_Child(), PyEval_SaveThread();
    return with_gil(start_child, call);
}

int32_t distworker_python_stop(const DistCall *call) {
    return call->user && is_ours(call->user) ? 0 : with_gil(stop_child, call);
}

/* `become_template(words, path of the replies, their capacity, setup)`. It never returns. */
PyObject *become_template(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *argv[5] = {0};
    PyObject *rest[3];
    if (!PyArg_ParseTuple(args, "(ssss)OOO", &argv[0], &argv[1], &argv[2], &argv[3], &rest[0],
                          &rest[1], &rest[2])) {
        return NULL;
    }
    legacy = Py_NewRef(args);
    flush_streams();
    PyOS_BeforeFork();
    dist_child_main(argv);
    Py_UNREACHABLE();
}
