/* Runs one scenario under a trace, in the current directory. check.py reads what it writes.
 * The ids that check.py needs are printed, one to a line. */

#define _POSIX_C_SOURCE 200809L

#include <distworker/distworker.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define REQUIRE(condition) require((condition), #condition, __LINE__)
#define OK(call) REQUIRE((call) == DIST_OK)

static void require(bool holds, const char *text, int line) {
  if (!holds) {
    fprintf(stderr, "line %d: %s (last error: %s)\n", line, text, dist_last_error());
    exit(1);
  }
}

/* Callable ids, in the order of registration. */
enum { EMPTY, NAP, FAIL, DIE, PARENT };

static DistWorker *worker;
static uint64_t *cells;

static DistTask task_on(int32_t worker_type, int32_t callable) {
  return (DistTask){.size = sizeof(DistTask), .worker_type = worker_type, .callable_id = callable};
}

/* Tasks that are given the same cell form a chain. */
static DistTaskId submit(DistTask task, int cell) {
  DistArg arg = {.ptr = &cells[cell], .bytes = sizeof *cells, .access = DIST_INOUT};
  DistTaskId id;
  task.args = &arg;
  task.num_args = 1;
  OK(dist_worker_submit(worker, &task, &id));
  return id;
}

static DistTaskId on_thread(int32_t callable, int cell) {
  return submit(task_on(DIST_WORKER_THREAD, callable), cell);
}

static void print(DistTaskId id) {
  printf("%" PRIu64 "\n", id);
  fflush(stdout);
}

static int32_t empty(const DistCall *call) {
  (void)call;
  return 0;
}

static int32_t nap(const DistCall *call) {
  (void)call;
  return nanosleep(&(struct timespec){.tv_nsec = 2000000}, NULL);
}

static int32_t fail(const DistCall *call) { return dist_call_fail(call, "on purpose"); }

static int32_t die(const DistCall *call) {
  (void)call;
  return raise(SIGKILL);
}

static int32_t parent(const DistCall *call) {
  (void)call;
  on_thread(NAP, 0);
  on_thread(NAP, 0);
  return 0;
}

static void start_worker(void) {
  DistWorkerConfig config = {.size = sizeof config,
                             .num_threads = 2,
                             .num_sub_workers = 2,
                             .device_ids = (int32_t[]){5},
                             .num_devices = 1};
  const char *names[] = {"empty", "nap", "fail", "die", "parent"};
  DistTaskFn functions[] = {empty, nap, fail, die, parent};
  void *memory;
  OK(dist_worker_create(&config, &worker));
  for (int32_t expected = EMPTY, id; expected <= PARENT; expected++) {
    OK(dist_worker_register(worker, names[expected], functions[expected], NULL, &id));
    REQUIRE(id == expected);
  }
  OK(dist_worker_init(worker));
  OK(dist_worker_alloc(worker, 8 * sizeof *cells, &memory));
  cells = memory;
}

static void write_trace(DistStatus drained) {
  REQUIRE(dist_worker_drain(worker) == drained);
  OK(dist_worker_trace_write(worker, DIST_TRACE_CHROME, "trace.json"));
  OK(dist_worker_trace_write(worker, DIST_TRACE_DOT, "trace.dot"));
  OK(dist_worker_trace_write(worker, DIST_TRACE_SUMMARY, "trace.txt"));
}

/* The last task comes after its predecessor has ended, which must not hide their dependency. */
static void by_call(void) {
  OK(dist_worker_trace_start(worker, 0));
  on_thread(EMPTY, 0);
  OK(dist_worker_drain(worker));
  OK(dist_worker_trace_start(worker, 0));
  print(on_thread(NAP, 0));
  DistTaskId second = on_thread(NAP, 0);
  print(second);
  OK(dist_worker_wait(worker, second, 0));
  print(on_thread(NAP, 0));
  OK(dist_worker_trace_stop(worker));
  on_thread(EMPTY, 0);
  write_trace(DIST_OK);
}

static void by_environment(void) {
  on_thread(NAP, 0);
  OK(dist_worker_drain(worker));
  dist_worker_destroy(worker);
  start_worker();
  on_thread(EMPTY, 0);
  on_thread(EMPTY, 0);
  OK(dist_worker_drain(worker));
  REQUIRE(chdir("elsewhere") == 0);
}

static int32_t host_a_worker(const DistCall *call) {
  (void)call;
  OK(dist_worker_create(&(DistWorkerConfig){.size = sizeof(DistWorkerConfig)}, &worker));
  dist_worker_destroy(worker);
  return 0;
}

static void in_a_child(void) {
  DistWorkerConfig config = {.size = sizeof config, .num_sub_workers = 1};
  DistTask task = task_on(DIST_WORKER_SUB, 0);
  dist_worker_destroy(worker);
  OK(dist_worker_create(&config, &worker));
  OK(dist_worker_register(worker, "host", host_a_worker, NULL, &task.callable_id));
  OK(dist_worker_init(worker));
  OK(dist_worker_submit(worker, &task, NULL));
  OK(dist_worker_drain(worker));
}

static void one_clock(void) {
  const int32_t types[] = {DIST_WORKER_THREAD, DIST_WORKER_SUB, DIST_WORKER_SUB, DIST_WORKER_CHIP};
  OK(dist_worker_trace_start(worker, 0));
  for (int i = 0; i < 120; i++) print(submit(task_on(types[i % 4], i % 5 ? EMPTY : NAP), 0));
  write_trace(DIST_OK);
}

static void names(char **name) {
  OK(dist_worker_trace_start(worker, 0));
  for (int32_t id; *name; name++) {
    OK(dist_worker_register(worker, *name, empty, NULL, &id));
    print(on_thread(id, 0));
  }
  write_trace(DIST_OK);
}

static void failures(void) {
  DistTask retried = task_on(DIST_WORKER_THREAD, FAIL);
  DistTaskId id;
  retried.max_retries = 2;
  OK(dist_worker_trace_start(worker, 0));
  print(on_thread(FAIL, 0));
  print(on_thread(EMPTY, 0));
  print(submit(task_on(DIST_WORKER_SUB, DIE), 1));
  OK(dist_worker_submit(worker, &retried, &id));
  print(id);
  write_trace(DIST_TASK_FAILED);
}

static void dropped(void) {
  DistTask task = task_on(DIST_WORKER_THREAD, EMPTY);
  OK(dist_worker_trace_start(worker, 100));
  for (int i = 0; i < 1000; i++) OK(dist_worker_submit(worker, &task, NULL));
  write_trace(DIST_OK);
}

/* The capture comes before the trace, which must still show the dependencies within a launch. */
static void replay(void) {
  DistGraph *graph;
  DistTaskId launch;
  OK(dist_worker_capture_begin(worker));
  on_thread(NAP, 0);
  submit(task_on(DIST_WORKER_SUB, EMPTY), 0);
  OK(dist_worker_capture_end(worker, &graph));
  OK(dist_worker_trace_start(worker, 0));
  for (int i = 0; i < 3; i++) {
    OK(dist_graph_launch(graph, NULL, NULL, 0, &launch));
    print(launch);
  }
  print(on_thread(EMPTY, 0));
  write_trace(DIST_OK);
  dist_graph_destroy(graph);
}

static void nested(void) {
  OK(dist_worker_trace_start(worker, 0));
  print(on_thread(PARENT, 0));
  print(on_thread(NAP, 0));
  write_trace(DIST_OK);
}

/* A group that follows an event. */
static void group(void) {
  DistTask task = task_on(DIST_WORKER_SUB, NAP);
  DistTaskId event;
  OK(dist_worker_trace_start(worker, 0));
  OK(dist_worker_submit_event(worker, NULL, &event));
  task.group_size = 2;
  task.after = &event;
  task.num_after = 1;
  print(event);
  print(submit(task, 0));
  OK(dist_worker_complete_event(worker, event, NULL));
  write_trace(DIST_OK);
}

static void refusals(void) {
  REQUIRE(dist_worker_trace_write(worker, DIST_TRACE_DOT, "early") == DIST_INVALID_ARGUMENT);
  REQUIRE(dist_worker_trace_start(worker, DIST_MAX_TRACE_EVENTS + 1) == DIST_INVALID_ARGUMENT);
  OK(dist_worker_trace_start(worker, 0));
  REQUIRE(dist_worker_trace_write(worker, 99, "unknown") == DIST_INVALID_ARGUMENT);
  REQUIRE(dist_worker_trace_write(worker, DIST_TRACE_DOT, NULL) == DIST_INVALID_ARGUMENT);
  REQUIRE(dist_worker_trace_write(worker, DIST_TRACE_DOT, "missing/t.dot") == DIST_SYSTEM_ERROR);
  REQUIRE(strstr(dist_last_error(), "missing/t.dot") != NULL);
  write_trace(DIST_OK);
}

int main(int argc, char **argv) {
  REQUIRE(argc >= 2);
  start_worker();
  if (!strcmp(argv[1], "by_call")) by_call();
  else if (!strcmp(argv[1], "by_environment")) by_environment();
  else if (!strcmp(argv[1], "in_a_child")) in_a_child();
  else if (!strcmp(argv[1], "one_clock")) one_clock();
  else if (!strcmp(argv[1], "names")) names(argv + 2);
  else if (!strcmp(argv[1], "failures")) failures();
  else if (!strcmp(argv[1], "dropped")) dropped();
  else if (!strcmp(argv[1], "replay")) replay();
  else if (!strcmp(argv[1], "nested")) nested();
  else if (!strcmp(argv[1], "group")) group();
  else if (!strcmp(argv[1], "refusals")) refusals();
  else require(false, "no such scenario", __LINE__);
  dist_worker_destroy(worker);
  return 0;
}
