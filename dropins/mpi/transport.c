/* The MPI plug-in: it moves bytes between ranks, and knows nothing of tasks. distworker opens it
 * when it needs MPI, so the library itself is tied to no implementation. To build it by hand:
 *
 *   mpicc -shared -fPIC -O2 transport.c -o libdistworker_mpi.so
 *
 * It uses only MPI 3.0, and never blocks but in MPI_Init_thread and MPI_Finalize. A function that
 * fails returns its cause in words, and otherwise NULL. src/mpi/mod.rs has the other side. */

#define _GNU_SOURCE

#include <mpi.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

/* A duplicate of the host's communicator. */
typedef struct {
    MPI_Comm comm;
    /* The duplication, and after it the vote on `all_own_mpi`. */
    MPI_Request opening;
    bool is_duplicated, is_unfinished;
    /* Whether this file has started MPI in this process, and after the vote in every one of the job. */
    int all_own_mpi;
} Session;

typedef struct {
    uint64_t token, bytes;
} Done;

typedef struct {
    uint64_t token;
    bool is_receive;
} Pending;

/* The requests of one thread. The arrays have `room` entries, of which `count` are open. */
typedef struct {
    MPI_Comm comm;
    int count, room;
    MPI_Request *requests;
    Pending *pending;
    int *indices;
    MPI_Status *statuses;
    Done *done;
} Port;

/* Around every call, so that MPI_THREAD_SERIALIZED is enough. MPI_Finalize calls back into this file. */
static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
/* Sessions that may have messages under way. */
static int unfinished;
static bool is_finalised;
/* Whether every process of the job calls `await_all_ranks` before it finalises MPI. */
static bool finalise_together;
static void (*before_finalising)(void);

/* MPI wants to be finalised by the thread that has started it, so a thread is kept for the two calls. */
static struct {
    pid_t process;
    pthread_t thread;
    sem_t has_started, may_finalise;
    int code;
} owner;

static const char *const NO_MEMORY = "out of memory";

static const char *describe(int code, const char *call) {
    static _Thread_local char text[MPI_MAX_ERROR_STRING + 64];
    char words[MPI_MAX_ERROR_STRING] = "";
    int length;
    MPI_Error_string(code, words, &length);
    snprintf(text, sizeof text, "%s: %s", call, words);
    return text;
}

static inline const char *explain(int code, const char *call) {
    return code == MPI_SUCCESS ? NULL : describe(code, call);
}

static void await(sem_t *signal) {
    while (sem_wait(signal)) continue; /* a signal handler has run */
}

/* Finalising waits for all ranks: after a failure it is left out, and the launcher ends the job. */
static void *own_mpi(void *unused) {
    int level;
    pthread_setname_np(pthread_self(), "dw-mpi");
    owner.code = MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &level);
    sem_post(&owner.has_started);
    await(&owner.may_finalise);
    /* The thread that has called exit may hold the lock. */
    struct timespec limit = {.tv_sec = time(NULL) + 5};
    if (pthread_mutex_timedlock(&lock, &limit)) return unused;
    if (!unfinished && !is_finalised) MPI_Finalize();
    pthread_mutex_unlock(&lock);
    return unused;
}

/* MPI starts only once in a process, so it ends with the process and not with a worker. */
static void finish(int status, void *unused) {
    (void)unused;
    if (status != 0 || getpid() != owner.process) return;
    sem_post(&owner.may_finalise);
    pthread_join(owner.thread, NULL);
}

/* Waits until every rank has begun to finalise MPI. If one exits without doing so, the launcher ends
 * the job and finds the others here. Open MPI 4.1's mpirun can hang for ever when it kills a rank that
 * waits in the barrier of MPI_Finalize itself. This sleeps, since rank 0 may go on for hours. */
static void await_all_ranks(void) {
    const struct timespec pause = {.tv_nsec = 1000000};
    MPI_Request barrier;
    int has_ended = 0;
    if (MPI_Ibarrier(MPI_COMM_WORLD, &barrier) != MPI_SUCCESS) return;
    while (MPI_Test(&barrier, &has_ended, MPI_STATUS_IGNORE) == MPI_SUCCESS && !has_ended) nanosleep(&pause, NULL);
}

/* MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF, while MPI can still be used. */
static int on_finalise(MPI_Comm comm, int key, void *value, void *unused) {
    (void)comm, (void)key, (void)value, (void)unused;
    before_finalising();
    pthread_mutex_lock(&lock);
    if (finalise_together) await_all_ranks();
    is_finalised = true;
    pthread_mutex_unlock(&lock);
    return MPI_SUCCESS;
}

static const char *start_locked(void (*hook)(void), int32_t *world_size, int32_t *largest_tag) {
    int is_on, is_over, level, key, *bound, has_bound;
    MPI_Finalized(&is_over);
    if (is_over) return "MPI has been finalised";
    MPI_Initialized(&is_on);
    if (!is_on) {
        sem_init(&owner.has_started, 0, 0);
        sem_init(&owner.may_finalise, 0, 0);
        if (pthread_create(&owner.thread, NULL, own_mpi, NULL)) return "cannot start a thread";
        await(&owner.has_started);
        if (owner.code != MPI_SUCCESS) return "MPI_Init_thread failed";
        owner.process = getpid();
        on_exit(finish, NULL);
    }
    MPI_Query_thread(&level);
    if (level < MPI_THREAD_SERIALIZED)
        return "MPI was started for one thread: call MPI_Init_thread with MPI_THREAD_MULTIPLE, or with "
               "MPI_THREAD_SERIALIZED if the program makes no MPI call while the worker runs";
    if (!before_finalising) {
        before_finalising = hook;
        MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_finalise, &key, NULL);
        MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
        MPI_Comm_free_keyval(&key);
    }
    MPI_Comm_size(MPI_COMM_WORLD, world_size);
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, &bound, &has_bound);
    *largest_tag = has_bound ? *bound : 32767;
    return NULL;
}

/* Starts MPI unless it runs. `hook` is called when it is about to be finalised. */
static const char *start(void (*hook)(void), int32_t *world_size, int32_t *largest_tag) {
    pthread_mutex_lock(&lock);
    const char *why = start_locked(hook, world_size, largest_tag);
    pthread_mutex_unlock(&lock);
    return why;
}

static const char *duplicate(int32_t handle, Session *session, int32_t *rank, int32_t *size) {
    MPI_Comm given = handle ? MPI_Comm_f2c(handle) : MPI_COMM_WORLD;
    int is_between_groups = 0, world_size;
    if (given == MPI_COMM_NULL || !given) return "`mpi_comm` names no communicator";
    MPI_Comm_test_inter(given, &is_between_groups);
    if (is_between_groups) return "`mpi_comm` is an intercommunicator";
    MPI_Comm_rank(given, rank);
    MPI_Comm_size(given, size);
    MPI_Comm_size(MPI_COMM_WORLD, &world_size);
    session->all_own_mpi = owner.process && *size == world_size;
    return explain(MPI_Comm_idup(given, &session->comm, &session->opening), "MPI_Comm_idup");
}

static const char *session_open(int32_t handle, Session **out, int32_t *rank, int32_t *size) {
    if (!(*out = calloc(1, sizeof **out))) return NO_MEMORY;
    pthread_mutex_lock(&lock);
    const char *why = duplicate(handle, *out, rank, size);
    unfinished += (*out)->is_unfinished = !why;
    pthread_mutex_unlock(&lock);
    if (why) free(*out);
    return why;
}

static const char *advance_opening(Session *session, int32_t *is_ready) {
    int has_ended = 0;
    const char *why = explain(MPI_Test(&session->opening, &has_ended, MPI_STATUS_IGNORE), "MPI_Test");
    *is_ready = has_ended && session->is_duplicated;
    if (why || !has_ended) return why;
    if (*is_ready) {
        finalise_together |= session->all_own_mpi;
        return NULL;
    }
    session->is_duplicated = true;
    MPI_Comm_set_errhandler(session->comm, MPI_ERRORS_RETURN);
    return explain(MPI_Iallreduce(MPI_IN_PLACE, &session->all_own_mpi, 1, MPI_INT, MPI_LAND, session->comm, &session->opening),
                   "MPI_Iallreduce");
}

/* Whether every rank has opened it. */
static const char *session_test(Session *session, int32_t *is_ready) {
    pthread_mutex_lock(&lock);
    const char *why = advance_opening(session, is_ready);
    pthread_mutex_unlock(&lock);
    return why;
}

/* Only for a session in which every message has arrived. */
static void session_close(Session *session) {
    pthread_mutex_lock(&lock);
    if (!is_finalised) MPI_Comm_free(&session->comm);
    unfinished -= session->is_unfinished;
    pthread_mutex_unlock(&lock);
    free(session);
}

/* Says whether MPI is to be left unfinalised if the process ends with the session open. */
static void session_bar_finalising(Session *session, bool is_barred) {
    pthread_mutex_lock(&lock);
    unfinished += is_barred - session->is_unfinished;
    session->is_unfinished = is_barred;
    pthread_mutex_unlock(&lock);
}

static Port *port_open(Session *session) {
    Port *port = calloc(1, sizeof *port);
    if (port) port->comm = session->comm;
    return port;
}

static bool grow(void *array, size_t bytes) {
    void *larger = realloc(*(void **)array, bytes);
    if (larger) *(void **)array = larger;
    return larger;
}

/* Locks MPI, unless the host has finalised it. */
static const char *enter(void) {
    pthread_mutex_lock(&lock);
    if (!is_finalised) return NULL;
    pthread_mutex_unlock(&lock);
    return "MPI was finalised before the worker or communicator was destroyed";
}

/* A handover is a send that ends only once the peer has begun to receive it. */
enum { SEND, RECEIVE, HAND_OVER };

typedef struct {
    int32_t act, peer, tag, bytes;
    void *data;
    uint64_t token;
} Message;

static bool make_room(Port *port, int more) {
    if (port->count + more <= port->room) return true;
    size_t room = 2 * (size_t)port->room + more + 15;
    if (!grow(&port->requests, room * sizeof(MPI_Request)) || !grow(&port->pending, room * sizeof(Pending)) ||
        !grow(&port->indices, room * sizeof(int)) || !grow(&port->statuses, room * sizeof(MPI_Status)) ||
        !grow(&port->done, room * sizeof(Done)))
        return false;
    port->room = (int)room;
    return true;
}

static inline const char *begin(Port *port, Message it) {
    MPI_Request *request = &port->requests[port->count];
    int peer = it.peer < 0 ? MPI_ANY_SOURCE : it.peer;
    const char *why =
        it.act == RECEIVE ? explain(MPI_Irecv(it.data, it.bytes, MPI_BYTE, peer, it.tag, port->comm, request), "MPI_Irecv")
        : it.act == SEND  ? explain(MPI_Isend(it.data, it.bytes, MPI_BYTE, peer, it.tag, port->comm, request), "MPI_Isend")
                          : explain(MPI_Issend(it.data, it.bytes, MPI_BYTE, peer, it.tag, port->comm, request), "MPI_Issend");
    if (!why) port->pending[port->count++] = (Pending){it.token, it.act == RECEIVE};
    return why;
}

/* Posts `messages`. Then it tests the open requests, newest first, until all have ended or `tests` tests
 * have been in vain. Those that end here are forgotten, and `open` gives how many are left. */
static const char *port_post(Port *port, const Message *messages, int32_t count, int32_t tests, int32_t *open) {
    const char *why = make_room(port, count) ? enter() : NO_MEMORY;
    if (why) return why;
    for (int i = 0; !why && i < count; i++) why = begin(port, messages[i]);
    while (!why && port->count && tests) {
        int has_ended = 0;
        why = explain(MPI_Test(&port->requests[port->count - 1], &has_ended, MPI_STATUS_IGNORE), "MPI_Test");
        if (has_ended) port->count--;
        else tests--;
    }
    pthread_mutex_unlock(&lock);
    *open = port->count;
    return why;
}

/* Gives the requests that have ended, in memory that is valid until the port is next used. */
static const char *port_poll(Port *port, const Done **done, size_t *count) {
    int ended = 0, kept = 0;
    *done = port->done;
    *count = 0;
    if (!port->count) return NULL;
    const char *why = enter();
    if (why) return why;
    why = explain(MPI_Testsome(port->count, port->requests, &ended, port->indices, port->statuses), "MPI_Testsome");
    for (int i = 0; !why && i < ended; i++) {
        Pending pending = port->pending[port->indices[i]];
        int bytes = 0;
        if (pending.is_receive) MPI_Get_count(&port->statuses[i], MPI_BYTE, &bytes);
        port->done[(*count)++] = (Done){pending.token, (uint64_t)bytes};
    }
    pthread_mutex_unlock(&lock);
    if (!*count) return why;
    for (int i = 0; i < port->count; i++) {
        if (port->requests[i] == MPI_REQUEST_NULL) continue;
        port->requests[kept] = port->requests[i];
        port->pending[kept++] = port->pending[i];
    }
    port->count = kept;
    return why;
}

/* Cancels the receives. False if MPI may still use the memory of a request. */
static bool port_close(Port *port) {
    int is_done = !port->count;
    if (!is_done && !enter()) {
        for (int i = 0; i < port->count; i++)
            if (port->pending[i].is_receive && port->requests[i] != MPI_REQUEST_NULL) MPI_Cancel(&port->requests[i]);
        for (int attempt = 0; attempt < 100 && !is_done; attempt++)
            if (MPI_Testall(port->count, port->requests, &is_done, port->statuses) != MPI_SUCCESS) break;
        pthread_mutex_unlock(&lock);
    }
    free(port->requests);
    free(port->pending);
    free(port->indices);
    free(port->statuses);
    free(port->done);
    free(port);
    return is_done;
}

#ifdef OPEN_MPI
#define IS_OPEN_MPI true
#else
#define IS_OPEN_MPI false
#endif

/* A table of another shape, or whose functions send other messages, gets another name. */
__attribute__((visibility("default"))) const struct {
    bool is_open_mpi;
    const char *(*start)(void (*)(void), int32_t *, int32_t *);
    const char *(*session_open)(int32_t, Session **, int32_t *, int32_t *);
    const char *(*session_test)(Session *, int32_t *);
    void (*session_close)(Session *);
    Port *(*port_open)(Session *);
    const char *(*port_post)(Port *, const Message *, int32_t, int32_t, int32_t *);
    const char *(*port_poll)(Port *, const Done **, size_t *);
    bool (*port_close)(Port *);
    void (*session_bar_finalising)(Session *, bool);
} distworker_mpi_table_3 = {IS_OPEN_MPI, start,     session_open, session_test, session_close,
                            port_open,   port_post, port_poll,    port_close,   session_bar_finalising};
