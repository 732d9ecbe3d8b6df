/* What the files of the module `distworker._native` share.
 *
 * The module is a client of the C API, so Python shares one engine with everything else in the
 * process. It keeps to Python's stable ABI, and holds only what runs once per task: the rest is in
 * Python. Unless a comment says otherwise, a function is called with the GIL, returns a new
 * reference, and gives NULL or -1 with an exception set.
 *
 *   submit.c   makes a Ticket, and writes the call into the task's parameters (codec.c, views.c)
 *   run.c      reads them in a child, calls the function, and leaves a reply (replies.c)
 *   ticket.c   hears of the task's end without the GIL; whoever next has it settles the Ticket
 *
 * From level 4 on, threads run tasks as children do, and replies from other ranks come by
 * courier.c. hosts.c has the rest. */

#ifndef DISTWORKER_NATIVE_H
#define DISTWORKER_NATIVE_H

#define _GNU_SOURCE
#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <distworker/distworker.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <structmember.h>

static inline void drop_reference(PyObject **object) { Py_XDECREF(*object); }

/* A reference that is dropped at the end of its block. */
#define OWNED __attribute__((cleanup(drop_reference))) PyObject *
#define METHOD(function) ((PyCFunction)(void (*)(void))(function))
#define CALL(...) PyObject_CallFunctionObjArgs(__VA_ARGS__, NULL)
#define CALL_METHOD(...) PyObject_CallMethodObjArgs(__VA_ARGS__, NULL)
#define WITHOUT_GIL(statement)                      \
    do {                                            \
        PyThreadState *saved = PyEval_SaveThread(); \
        statement;                                  \
        PyEval_RestoreThread(saved);                \
    } while (0)

typedef struct Core Core;
typedef struct Ticket Ticket;

/* module.c */

/* clang-format off */
/* The objects of the package that this module uses, which `_bridge.py` provides. */
#define PYTHON_SIDE(X)                                                                     \
    X(Future) X(ndarray) X(from_status) X(layout_of) X(adapt) X(element_of) X(unwrap)      \
    X(load) X(dump_result) X(dump_error) X(summarize) X(start_child) X(stop_child) X(log) \
    X(frombuffer) X(scalar_types) X(start_host)
/* Strings that are interned once. */
#define NAMES(X)                                                                           \
    X(dtype) X(flush) X(start) X(_route) X(_dump) X(on) X(worker_index) X(group_size)      \
    X(after) X(priority) X(timeout_ms) X(max_retries) X(chip) X(sub) X(thread) X(dist) \
    X(host_index) X(options)
#define TYPES(X) X(core) X(door) X(ticket) X(plan) X(memory) X(mark) X(in) X(out) X(inout) \
    X(per_rank) X(token)
/* clang-format on */

#define AS_OBJECT(name) PyObject *name;
#define AS_TYPE(name) PyTypeObject *name;
#define AS_SPEC(name) extern PyType_Spec name##_spec;
extern struct PythonSide {
    PYTHON_SIDE(AS_OBJECT)
} python;
extern struct Names {
    NAMES(AS_OBJECT)
} names;
extern struct Types {
    TYPES(AS_TYPE)
} types;
TYPES(AS_SPEC)

/* The number of forks between the process that loaded the module and this one. */
extern unsigned fork_generation;

/* Raises the exception for `status` with this thread's last error. Gives NULL. */
PyObject *raise_status(DistStatus status);
/* Gives None, or raises. */
PyObject *none_or_raise(DistStatus status);
PyObject *decode_text(const char *text);
/* Takes the current exception, with its traceback. */
PyObject *take_exception(void);
/* Flushes `sys.stdout` and `sys.stderr`, and ignores their errors. */
void flush_streams(void);
/* The end of a `tp_dealloc`. */
void free_object(void *object);

/* collective.c */

/* The first byte of a contiguous array. */
PyObject *address_of(PyObject *module, PyObject *array);
PyObject *run_collective(PyObject *module, PyObject *args);
PyObject *run_transfer(PyObject *module, PyObject *args);

/* config.c */

/* Reads an integer from 0 to `most`. An error calls it `name`. */
int to_count(PyObject *value, const char *name, uint64_t most, uint64_t *out);
/* Sets those of `config` from a dict of fields. Gives what holds the memory that they point to. */
PyObject *read_config(PyObject *fields, DistWorkerConfig *config);
/* Makes a worker from such a dict. */
int create_worker(PyObject *fields, DistWorker **out);

/* replies.c */

/* The largest reply, 64 GiB. Each slot has a stretch of the file that is so long. */
#define LARGEST_REPLY ((uint64_t)1 << 36)

/* What a task has left. `_future.py` has the same numbers. */
typedef enum {
    FORM_VALUE,         /* its result; in a slot, as `write_plain` wrote it */
    FORM_PICKLE,        /* its pickled result */
    FORM_ERROR,         /* its exception */
    FORM_PICKLED_ERROR, /* what `dump_error` made of its exception */
    FORM_GROUP,         /* a (form, object) for each member */
    FORM_STATUS,        /* the engine's (status, message) */
    FORM_NOTHING,       /* it has not replied, or was only captured */
} Form;

/* A task leaves WAITING by compare-and-swap, so that it is either run or withdrawn. */
typedef enum { WAITING, STARTED, WITHDRAWN } Progress;

typedef struct {
    _Atomic uint32_t progress;
    _Atomic uint32_t form;
    uint64_t bytes;
    /* The `author_of` the exception, in the slot of a launch; otherwise 0. */
    _Atomic uint64_t author;
    char data[104];
} Slot;

typedef struct {
    int file;
    Slot *slots;
    uint32_t capacity;
    /* The submitter's own: it has `room` slots from `first`. It has never used any but the first
     * `fresh` of them, and `unused` lists the other free ones. */
    uint32_t first, room, fresh, num_unused, *unused;
} Replies;

static inline uint32_t slots_in_use(const Replies *replies) {
    return replies->fresh - replies->num_unused;
}
/* The slots beyond `room` are for `replies_share`. */
int replies_create(Replies *replies, uint32_t capacity, uint32_t room);
/* Maps the replies of another submitter, and takes `room` slots from `first`. */
int replies_share(Replies *replies, const Replies *from, uint32_t first, uint32_t room);
/* Maps the replies of another process. */
int replies_open(Replies *replies, const char *path, uint32_t capacity);
void replies_close(Replies *replies);
int slots_take(Replies *replies, uint32_t count, uint32_t *slots);
void slots_give_back(Replies *replies, uint32_t count, const uint32_t *slots);
int reply_write(Replies *replies, uint32_t slot, Form form, const char *data, size_t bytes);
/* Gives the object of the reply, and its form. */
PyObject *reply_read(Replies *replies, uint32_t slot, Form *form);

/* These three need no GIL, and set no exception. */
static inline bool is_reply(Form form) {
    return form == FORM_VALUE || form == FORM_PICKLE || form == FORM_PICKLED_ERROR;
}
/* Copies a reply of `bytes` to or from `data`. False, with `errno`, if that fails. */
bool reply_copy(Replies *replies, uint32_t slot, char *data, size_t bytes, bool is_write);
/* Gives back the memory of a large reply. */
void reply_discard(Replies *replies, uint32_t slot);

/* courier.c: `DistPackFn` and `DistBytesFn`, which have no GIL. */

void pack_replies(void *core, const void *params, size_t bytes, DistBytesFn put, void *sink);
void unpack_reply(void *core, const void *parcel, size_t bytes);

/* codec.c */

/* Bytes that grow. A failure to grow is remembered, and reported by `writer_check`. */
typedef struct {
    char *data;
    size_t length, capacity;
    bool has_failed;
    _Alignas(16) char first[1024];
} Writer;

typedef struct {
    const char *at, *end;
} Reader;

void writer_free(Writer *writer);
#define WRITER(name)                                                            \
    __attribute__((cleanup(writer_free))) Writer name;                          \
    name.data = name.first, name.length = 0, name.capacity = sizeof name.first, \
    name.has_failed = false
#define WRITE(writer, type, value) write_bytes(writer, &(type){value}, sizeof(type))
#define READ(reader, variable) read_into(reader, &(variable), sizeof(variable))

void write_bytes(Writer *writer, const void *data, size_t bytes);
/* Writes a length, and the contents of a `bytes` object. */
void write_blob(Writer *writer, PyObject *blob);
int writer_check(const Writer *writer);
/* Writes None, a bool, a number (NumPy's too), a short string or a tuple of those. For any other
 * value it writes nothing and gives false. It sets no exception. */
bool write_plain(Writer *writer, PyObject *value);
int read_into(Reader *reader, void *out, size_t bytes);
/* Gives the place and the length of what `write_blob` wrote. */
const char *skip_blob(Reader *reader, Py_ssize_t *bytes);
PyObject *read_blob(Reader *reader);
PyObject *read_plain(Reader *reader);

/* What a value of a call begins with, if it is not plain. */
enum {
    TAG_VIEW = 'v',
    TAG_TOKEN = 'o',
    TAG_PICKLED = 'p',
    TAG_KNOWN_FUNCTION = 'k',
    /* Another value follows, of which each member takes its item. */
    TAG_PER_RANK = 'r',
};

/* The start of the parameters of a Python task. A slot number for each member follows, and then the
 * call, unless it is too large and is the task's last argument. */
typedef struct {
    /* Who hears of the outcome. A launch of a graph puts its own in these two. */
    Ticket *reporter;
    uint64_t slot;
    /* The holder of the call if the task runs in the host, and otherwise NULL. */
    Ticket *local;
    /* 0 for a captured task, which reports only its failure. */
    uint32_t num_slots;
    /* Its place in its capture. */
    uint32_t number;
    /* Where in the call its pickled values are; 0 if it has none. */
    size_t pickles_at;
    /* That of the worker which it was submitted to. */
    int32_t level;
} Header;

/* marks.c, views.c */

typedef struct {
    PyObject_HEAD
    PyObject *target;
    DistAccess access;
} Mark;

/* An argument of this size may take the engine a while to copy. */
#define LARGE (1 << 20)

/* The `DistArg`s of a task, and a list of the objects that keep them valid, or NULL. */
typedef struct {
    Writer *args;
    PyObject *kept;
    bool has_large;
} Uses;

static inline bool is_mark(PyObject *value) {
    PyTypeObject *type = Py_TYPE(value);
    return type == types.in || type == types.out || type == types.inout;
}
static inline bool is_per_rank(PyObject *value) { return Py_TYPE(value) == types.per_rank; }
int keep(Uses *uses, PyObject *object);
/* If `value` is a mark or an array, adds it to `uses`, tells `call` (unless NULL) how to rebuild
 * it, and gives 1. Otherwise gives 0. */
int add_view(Uses *uses, Writer *call, PyObject *value);
/* These rebuild what follows a TAG_VIEW and a TAG_TOKEN. */
PyObject *read_view(Reader *reader, const DistCall *call);
PyObject *read_token(Reader *reader);

/* memory.c */

/* A buffer over memory that belongs to `owner`'s arena, or to nobody if that is NULL. */
PyObject *memory_new(Core *owner, void *start, size_t bytes, bool is_readonly);

/* core.c */

/* The slots beyond the window: for the members of a last group, and for nested tasks. */
#define SPARE_SLOTS (1 << 18)

struct Core {
    PyObject_HEAD
    DistWorker *worker;
    unsigned generation;
    /* Tells the tickets of different workers apart. */
    uint64_t origin;
    bool is_started, is_closed;
    /* Whether chip tasks run in this process. */
    bool is_chip;
    int32_t level;
    /* For the worker of a host, as its tasks see it: the topmost, whose handle stands for it. */
    Core *outer;
    bool has_ranks;
    /* It is set only once, however often the start is tried. */
    bool has_courier;
    /* The slots of each such worker. */
    uint32_t inner_room;
    /* In a process that has run a thread task of a worker with hosts: its unpickled functions. */
    PyObject *known_functions;
    /* The addresses of arrays that were dropped where `is_reachable` was false. */
    PyObject *to_free;
    DistWorkerType default_type;
    uint32_t window;
    Replies replies;
    /* What `start_child` is given. */
    PyObject *setup;
    /* By the `id` of a function, what `Worker._route` has said of it for good. */
    PyObject *routes;
    /* By thread, the tickets that it has captured so far. */
    PyObject *captures;
    /* The tickets that are not settled, in submit order. The list owns a reference to each. */
    Ticket *oldest, *newest;
    uint64_t submitted;
    /* Those of them that have ended: a stack for any thread, and then a queue under the GIL. */
    _Atomic(Ticket *) ended;
    Ticket *to_settle, *last_to_settle;
    /* How many have entered and left that queue, and how many have had their data brought home. */
    uint64_t num_queued, num_settled, num_home;
    /* When `bring_home_if_due` next does. */
    double home_at;
    /* The tickets that have failed since the last drain. */
    PyObject *failures;
    /* The number of unsettled tickets that are watched, and a list of the settled ones. */
    _Atomic size_t watched;
    PyObject *due;
    sem_t news;
    /* Posted at the end of `close`. Whoever takes it posts it again. */
    sem_t closed;
};

static inline bool is_ours(const Core *core) { return core->generation == fork_generation; }
/* Whether its tasks end while their data may be on other ranks. */
static inline bool leaves_data(const Core *core) { return core->has_ranks && !core->outer; }
/* Raises if the worker is closed, or cannot be reached from here. */
int check_open(const Core *core);

/* hosts.c */

/* Whether the handle stands for `core` on this thread. Inside a task it stands for the worker that
 * runs the task. */
bool is_reachable(const Core *core);
/* Gives `start` back to the arena, now or when the worker can next be reached. */
DistStatus free_array(Core *core, void *start);
void free_dropped_arrays(Core *core);
/* The slots that the workers of its hosts need in all. It sets `inner_room`. */
uint32_t plan_inner_slots(Core *core, uint32_t num_local_hosts);
PyObject *running_core(PyObject *module, PyObject *none);
PyObject *core_inner(Core *core, PyObject *none);
PyObject *core_num_hosts(Core *core, PyObject *none);
PyObject *core_host_info(Core *core, PyObject *host);
PyObject *core_set_residence(Core *core, PyObject *args);
/* A core with no worker and no replies. */
Core *core_blank(void);

/* ticket.c */

struct Ticket {
    PyObject_HEAD
    /* Until it is settled. */
    Core *core;
    uint64_t origin;
    DistTaskId id;
    uint64_t serial;
    Ticket *older, *newer, *next_ended;
    /* Written by the engine's callback, before it puts the ticket on `ended`. */
    DistTaskId ended_id;
    DistStatus status;
    char *message;
    /* For a task in the host: (function, args, kwargs). */
    PyObject *call;
    PyObject *kept;
    uint32_t num_slots, *slots, only_slot;
    bool is_python, is_group, has_per_rank, has_ended, is_settled, is_watched, is_withdrawn;
    Form form;
    PyObject *outcome;
    /* What a task in the host has raised. */
    PyObject *error;
    uint64_t error_author;
};

/* A ticket with `num_slots` slots, once the window has room for it. One without any is captured. */
Ticket *ticket_new(Core *core, uint32_t num_slots);
/* Makes `task` report to the ticket, before it is submitted. */
void ticket_enlist(Ticket *ticket, DistTask *task);
/* Undoes that for a task that was refused. */
void ticket_abandon(Ticket *ticket);
/* Settles every ticket whose task has ended, and whose data is home. It may run any Python code,
 * and sets no exception. */
void settle_all(Core *core);
/* Notes that the first `count` tickets to end may be settled. Unless `status` is DIST_OK their data
 * is lost, and they fail with it. */
void mark_home(Core *core, uint64_t count, DistStatus status, const char *message);

/* waiting.c */

/* Waits are cut into slices, between which signal handlers run. */
typedef struct {
    double deadline;
    uint64_t slice_ms;
} Patience;

int patience_from(PyObject *timeout, Patience *patience);
/* If it `leaves_data`, brings home that of the tasks that have ended, and settles them. */
int bring_home(Core *core);
/* The same now and then, so that a program that never waits hoards no arguments and results. */
int bring_home_if_due(Core *core);
/* Gives 1 if the ticket is settled, and 0 if the time has run out. */
int wait_for(Ticket *ticket, Patience *patience);
/* Waits until no more than `most` slots are in use. */
int wait_for_room(Core *core, uint32_t most);
PyObject *core_drain(Core *core, PyObject *timeout);

/* submit.c */

/* The id of `future`, which has to be one of `core`'s. */
int id_of(Core *core, PyObject *future, DistTaskId *id);
/* The options of a task or a launch. `after` holds the ids. Gives 1 if `name` is one, and 0 if not.
 */
int set_option(Core *core, DistTask *task, Writer *after, PyObject *name, PyObject *value);
/* Has `door` call `function` with `value`, unless that is NULL, as `task`, whose `args` only order
 * it. */
PyObject *submit_function(PyObject *door, PyObject *function, PyObject *value, DistTask *task);

/* pto.c */

/* Adds what `distworker.pypto` needs. */
int add_pto(PyObject *module);

/* plan.c */

PyObject *core_capture_begin(Core *core, PyObject *none);
PyObject *core_capture_end(Core *core, PyObject *none);
/* The list of this thread's capture, borrowed; NULL, with no exception, if it has none. */
PyObject *current_capture(Core *core);

/* run.c */

/* The task that this thread is running, or NULL. */
extern _Thread_local const DistCall *current_call;
/* Whether it is a Python function, on a thread of a host. */
extern _Thread_local bool is_python_on_thread;
static inline bool is_inside(const Core *core) {
    return current_call && current_call->user == (core->outer ? core->outer : core);
}
static inline bool is_on_thread(const DistCall *call) {
    return call->worker_type == DIST_WORKER_THREAD || call->worker_type == DIST_WORKER_DIST;
}
/* Calls `run` with the GIL, on an engine thread of the host. */
int32_t in_host(int32_t (*run)(const DistCall *), const DistCall *call);
/* Gives the engine a line about `error`, for its own messages. */
int32_t fail_with(const DistCall *call, PyObject *error);
/* Exported, so that spawned children find them. They take the GIL. */
__attribute__((visibility("default"))) int32_t distworker_python_task(const DistCall *call);
__attribute__((visibility("default"))) int32_t distworker_python_start(const DistCall *call);
__attribute__((visibility("default"))) int32_t distworker_python_stop(const DistCall *call);
PyObject *become_template(PyObject *module, PyObject *args);

#endif
