/* The engine with the hooks and the task of the example in docs/devices.md, which `run` has extracted. */
#define main example
#include "example.c"
#undef main

#include <signal.h>
#include <string.h>
#include <time.h>

#define CHECK(fact) ((fact) ? (void)0 : (printf("line %d: %s is false: %s\n", __LINE__, #fact, dist_last_error()), exit(1)))
#define OK(call) CHECK((call) == DIST_OK)
#define EVENTUALLY(fact) while (!(fact)) nanosleep(&(struct timespec){0, 1000000}, NULL)

enum { COUNT = 1 << 22, BYTES = COUNT * sizeof(float) };
static DistWorker *worker;
static int32_t twice_id, linger_id, add_id;

static int32_t linger(const DistCall *call) {
    CUmodule module;
    CUfunction function;
    CUevent event;
    if (cuModuleLoad(&module, "twice.cubin") || cuModuleGetFunction(&function, module, "linger") ||
        cuEventCreate(&event, CU_EVENT_DISABLE_TIMING) || cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, NULL, NULL) ||
        cuEventRecord(event, stream))
        return 1;
    return dist_call_finish_later(call, &(DistToken){.size = sizeof(DistToken), .poll = poll_event, .user = event});
}

static int32_t add_one(const DistCall *call) {
    for (size_t i = 0; i < call->args[0].bytes / sizeof(float); i++) ((float *)call->args[0].ptr)[i]++;
    return 0;
}

static void begin(size_t max_bytes) {
    OK(dist_worker_create(&(DistWorkerConfig){.size = sizeof(DistWorkerConfig), .num_devices = 1, .grace_ms = 500}, &worker));
    OK(dist_worker_register(worker, "twice", launch, NULL, &twice_id));
    OK(dist_worker_register(worker, "linger", linger, NULL, &linger_id));
    OK(dist_worker_register(worker, "add_one", add_one, NULL, &add_id));
    OK(dist_worker_set_device_memory(worker, &(DistDeviceMemory){sizeof(DistDeviceMemory), open_device, .max_bytes = max_bytes}));
    OK(dist_worker_init(worker));
}

static DistCounters counters(void) {
    DistCounters now = {.size = sizeof now};
    OK(dist_worker_counters(worker, &now));
    return now;
}

static float *filled(size_t count, float value) {
    float *data;
    OK(dist_worker_alloc(worker, count * sizeof *data, (void **)&data));
    for (size_t i = 0; i < count; i++) data[i] = value;
    return data;
}

static bool all_are(const float *data, size_t count, float value) {
    while (count && data[count - 1] == value) count--;
    return count == 0;
}

static DistArg on_device(float *data, size_t count, DistAccess access) {
    return (DistArg){.ptr = data, .bytes = count * sizeof *data, .access = access, .flags = DIST_ARG_DEVICE};
}

static DistTaskId submit(int32_t callable, DistArg arg, uint64_t timeout_ms) {
    DistTask task = {.size = sizeof task, .callable_id = callable, .args = &arg, .num_args = 1, .timeout_ms = timeout_ms};
    DistTaskId id;
    if (callable != add_id) task.worker_type = DIST_WORKER_CHIP, task.flags = DIST_TASK_STREAMED;
    OK(dist_worker_submit(worker, &task, &id));
    return id;
}

static DistTaskId double_all(float *data, size_t count) { return submit(twice_id, on_device(data, count, DIST_INOUT), 0); }

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static int by_size(const void *a, const void *b) { return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b); }

static void a_chain_moves_its_buffer_once_each_way(void) {
    enum { ROUNDS = 15 };
    float *data = filled(COUNT, 1);
    double times[2][ROUNDS];
    for (int round = 0; round < 2 * ROUNDS; round++) {
        for (size_t i = 0; i < COUNT; i++) data[i] = 1;
        const double began = seconds();
        for (int left = round % 2 ? 50 : 1; left; left--) double_all(data, COUNT);
        OK(dist_worker_drain(worker));
        times[round % 2][round / 2] = seconds() - began;
        CHECK(all_are(data, COUNT, round % 2 ? 0x1p50f : 2));
    }
    CHECK(counters().bytes_to_devices == 2ull * ROUNDS * BYTES && counters().bytes_from_devices == 2ull * ROUNDS * BYTES);
    for (int side = 0; side < 2; side++) qsort(times[side], ROUNDS, sizeof(double), by_size);
    printf("on 16 MiB, one kernel takes %.2f ms and 50 take %.2f ms\n", 1e3 * times[0][ROUNDS / 2], 1e3 * times[1][ROUNDS / 2]);
}

static void views_host_tasks_and_evictions_keep_the_order(void) {
    float *data = filled(8 * COUNT, 1);
    for (int round = 0; round < 3; round++)
        for (float *part = data; part < data + 8 * COUNT; part += COUNT) {
            double_all(part, COUNT / 2), double_all(part + COUNT / 2, COUNT / 2), double_all(part, COUNT);
            if (round == 1) submit(add_id, (DistArg){.ptr = part, .bytes = BYTES, .access = DIST_INOUT}, 0);
        }
    OK(dist_worker_drain(worker));
    CHECK(all_are(data, 8 * COUNT, 68) && counters().device_evictions >= 5);
}

static void an_output_begins_as_zeros(void) {
    float *secret = filled(COUNT, 7);
    double_all(secret, COUNT);
    EVENTUALLY(counters().succeeded == 1);
    OK(dist_worker_free(worker, secret));
    float *data = filled(COUNT, 1);
    OK(dist_worker_wait(worker, submit(twice_id, on_device(data, COUNT, DIST_OUT), 0), 0));
    CHECK(all_are(data, COUNT, 0));
}

static void a_killed_chip_loses_only_its_only_copies(void) {
    float *kept = filled(COUNT, 1), *lost = filled(COUNT, 1);
    int32_t pid;
    OK(dist_worker_set_residence(worker, kept, BYTES, DIST_RESIDENCE_CONSTANT));
    OK(dist_worker_wait(worker, double_all(kept, COUNT), 0));
    const DistTaskId writer = double_all(lost, COUNT);
    EVENTUALLY(counters().succeeded == 2);
    OK(dist_worker_child_pid(worker, DIST_WORKER_CHIP, 0, &pid));
    CHECK(kill(pid, SIGKILL) == 0);
    EVENTUALLY(counters().respawned == 1);
    CHECK(dist_worker_wait(worker, writer, 0) == DIST_WORKER_DIED && strstr(dist_last_error(), "had the only copy"));
    puts(dist_last_error());
    OK(dist_worker_wait(worker, double_all(kept, COUNT), 0));
    CHECK(all_are(kept, COUNT, 4));
}

static void a_fault_fails_its_task_and_leaves_a_working_chip(void) {
    float *data = filled(COUNT, 1);
    OK(dist_worker_wait(worker, double_all(data, COUNT), 0));
    const DistArg nowhere = {.ptr = (void *)4096, .bytes = 1024, .access = DIST_INOUT, .flags = DIST_ARG_NO_COPY};
    CHECK(dist_worker_wait(worker, submit(twice_id, nowhere, 0), 0) == DIST_WORKER_DIED);
    OK(dist_worker_wait(worker, double_all(data, COUNT), 0));
    CHECK(all_are(data, COUNT, 4));
}

static void a_timeout_loses_no_earlier_result(void) {
    float *data = filled(COUNT, 1);
    const DistTaskId first = double_all(data, COUNT);
    CHECK(dist_worker_wait(worker, submit(linger_id, on_device(data, COUNT, DIST_INOUT), 200), 0) == DIST_TIMEOUT);
    OK(dist_worker_wait(worker, first, 0));
    CHECK(all_are(data, COUNT, 2));
    EVENTUALLY(counters().respawned == 1);
}

#define RUN(check, max_bytes) (begin(max_bytes), check(), dist_worker_destroy(worker), puts(#check ": passed"))

int main(void) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    RUN(a_chain_moves_its_buffer_once_each_way, 0);
    RUN(views_host_tasks_and_evictions_keep_the_order, 3 * BYTES);
    RUN(an_output_begins_as_zeros, 0);
    RUN(a_killed_chip_loses_only_its_only_copies, 0);
    RUN(a_fault_fails_its_task_and_leaves_a_working_chip, 0);
    RUN(a_timeout_loses_no_earlier_result, 0);
    return 0;
}
