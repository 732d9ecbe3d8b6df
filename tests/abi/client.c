/* client KERNEL: a program as the first release's users built it, against frozen/. It passes and
 * receives the structs that may have grown since. */
#include <distworker/distworker.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(...) ((__VA_ARGS__) ? (void)0 : fail(__LINE__, #__VA_ARGS__))
#define OK(...) CHECK((__VA_ARGS__) == DIST_OK)

/* A struct of its old size, with bytes behind it that the library must not read or write. */
#define FENCED(Type, name, ...)                                                  \
    struct { Type it; unsigned char fence[256]; } name##_ = {{.size = sizeof(Type), __VA_ARGS__}, {0}}; \
    Type *name = (memset(name##_.fence, 0xa5, sizeof name##_.fence), &name##_.it)
#define INTACT(name) \
    CHECK(name->size == sizeof *name && name##_.fence[0] == 0xa5 && !memcmp(name##_.fence, name##_.fence + 1, 255))

static void fail(int line, const char *what) {
    fprintf(stderr, "client.c:%d: %s: %s\n", line, what, dist_last_error());
    exit(1);
}

/* Adds its parameter to a tile of ints. */
static int32_t add(const DistCall *call) {
    if (call->size < sizeof *call || call->num_args != 1) return dist_call_fail(call, "no tile");
    const DistArg *tile = call->args;
    for (size_t row = 0; row < tile->rows; row++) *(int *)((char *)tile->ptr + row * tile->stride) += *(const int *)call->params;
    return 0;
}

/* Sums the members' device ids. */
static int32_t sum(const DistCall *call) {
    DistComm *comm;
    int32_t *total = call->args[0].ptr;
    FENCED(DistCollective, all, .pattern = DIST_ALL_REDUCE, .dtype = DIST_INT32, .op = DIST_OP_SUM, .count = 1,
           .send = &call->device_id, .recv = total + call->rank);
    FENCED(DistCommWait, wait, .timeout_ms = 20000);
    return call->group_size != 2 || dist_call_comm(call, &comm) || dist_comm_run(comm, all, wait);
}

static void count(void *user, DistTaskId task, DistStatus status, const char *message) {
    *(int *)user += task != 0 && status == DIST_OK && message == NULL;
}

static void tasks(void) {
    const int32_t devices[] = {3, 4};
    FENCED(DistWorkerConfig, config, .num_threads = 2, .num_sub_workers = 1, .device_ids = devices, .num_devices = 2,
           .platform = "cpu", .arena_bytes = 1 << 20);
    DistWorker *worker;
    int32_t add_id, sum_id;
    OK(dist_worker_create(config, &worker));
    OK(dist_worker_register(worker, "add", add, NULL, &add_id));
    OK(dist_worker_register(worker, "sum", sum, NULL, &sum_id));
    OK(dist_worker_init(worker));

    int matrix[2][2] = {{0, 0}, {10, 0}}, step = 1, ended = 0;
    DistArg column = {.ptr = matrix, .bytes = sizeof(int), .access = DIST_INOUT, .rows = 2, .stride = sizeof matrix[0]};
    DistTaskId gate, last;
    OK(dist_worker_submit_event(worker, NULL, &gate));
    FENCED(DistTask, task, .callable_id = add_id, .args = &column, .num_args = 1, .params = &step,
           .params_bytes = sizeof step, .after = &gate, .num_after = 1, .on_complete = count, .on_complete_user = &ended);
    const int32_t types[] = {DIST_WORKER_THREAD, DIST_WORKER_SUB, DIST_WORKER_CHIP};
    for (int i = 0; i < 3; i++) {
        task->worker_type = types[i];
        task->flags = i == 2 ? DIST_TASK_NOTIFY : 0;
        OK(dist_worker_submit(worker, task, &last));
    }
    CHECK(dist_worker_wait(worker, last, 1) == DIST_NOT_READY);
    OK(dist_worker_complete_event(worker, gate, NULL));
    OK(dist_worker_drain(worker));
    CHECK(matrix[0][0] == 3 && matrix[1][0] == 13 && matrix[0][1] == 0 && ended == 3);

    DistCompletion completions[2];
    size_t reported;
    OK(dist_worker_completions(worker, completions, 2, &reported));
    CHECK(reported == 1 && completions[0].task == last && completions[0].status == DIST_OK);
    FENCED(DistCounters, counters, .submitted = 99);
    OK(dist_worker_counters(worker, counters));
    CHECK(counters->succeeded == 4 && counters->arena_bytes == 1 << 20);
    INTACT(counters);

    DistGraph *graph;
    FENCED(DistTask, plain, .worker_type = DIST_WORKER_THREAD, .callable_id = add_id, .args = &column, .num_args = 1,
           .params = &step, .params_bytes = sizeof step);
    OK(dist_worker_capture_begin(worker));
    OK(dist_worker_submit(worker, plain, &last));
    OK(dist_worker_capture_end(worker, &graph));
    const DistParamUpdate update = {.task = last, .data = &(int){100}, .bytes = sizeof(int)};
    OK(dist_graph_launch(graph, NULL, &update, 1, NULL));
    dist_graph_destroy(graph);

    DistArg totals = {.bytes = 2 * sizeof(int32_t), .access = DIST_OUT};
    FENCED(DistTask, group, .worker_type = DIST_WORKER_CHIP, .callable_id = sum_id, .args = &totals, .num_args = 1,
           .group_size = 2, .timeout_ms = 20000);
    OK(dist_worker_submit(worker, group, NULL));
    OK(dist_worker_drain(worker));
    CHECK(matrix[1][0] == 113 && ((int32_t *)totals.ptr)[0] == 7 && ((int32_t *)totals.ptr)[1] == 7);

    plain->num_args = 0;
    OK(dist_worker_submit(worker, plain, NULL));
    CHECK(dist_worker_drain(worker) == DIST_TASK_FAILED && strstr(dist_last_error(), "no tile"));
    dist_worker_destroy(worker);
}

static void communicator(void) {
    DistComm *comm;
    FENCED(DistCommConfig, config, .name = "the old client", .num_ranks = 1);
    OK(dist_comm_join(config, &comm));
    int32_t sent = 5, received = 0;
    const DistTransfer both[] = {{.buffer = &sent, .count = 1, .dtype = DIST_INT32, .flags = DIST_TRANSFER_SEND},
                                 {.buffer = &received, .count = 1, .dtype = DIST_INT32}};
    OK(dist_comm_exchange(comm, both, 2, NULL));
    CHECK(received == 5);
    dist_comm_destroy(comm);
}

static void device(const char *kernel) {
    static char binary[1 << 20];
    FILE *file = fopen(kernel, "rb");
    CHECK(file != NULL);
    const size_t bytes = fread(binary, 1, sizeof binary, file);
    fclose(file);

    DistDevice *device;
    FENCED(DistDeviceConfig, config, .runtime = "cpu", .device_id = 1);
    OK(dist_device_create(config, &device));
    FENCED(DistDeviceInfo, info, .is_cpu = false);
    OK(dist_device_info(device, info));
    CHECK(info->is_cpu);
    INTACT(info);

    void *buffer;
    FENCED(DistDeviceBufferConfig, guarded, .name = "out", .flags = DIST_DEVICE_BUFFER_GUARDED);
    OK(dist_device_alloc(device, 8, guarded, &buffer));
    const DistLaunchArg arg = {.value = (uintptr_t)buffer};
    FENCED(DistLaunch, launch, .args = &arg, .num_args = 1, .tiling = &(uint32_t){500}, .tiling_bytes = 4);
    OK(dist_device_kernel_register(device, binary, bytes, "{\"kernelName\": \"number\", \"blockDim\": 2}", &launch->kernel));
    FENCED(DistKernelInfo, about, .name = NULL);
    OK(dist_device_kernel_info(device, launch->kernel, about));
    CHECK(about->block_dim == 2 && !strcmp(about->name, "number"));
    INTACT(about);

    uint32_t out[2];
    OK(dist_device_launch(device, launch));
    OK(dist_device_stream_synchronize(device, NULL, 20000));
    OK(dist_device_read(device, out, buffer, sizeof out));
    CHECK(out[0] == 520 && out[1] == 521);

    FENCED(DistDeviceFault, fault, .code = 0);
    OK(dist_device_decode_fault(507015, fault));
    CHECK(fault->fault_class == DIST_FAULT_AIC_ERROR);
    INTACT(fault);
    OK(dist_device_destroy(device));
}

int main(int argc, char **argv) {
    CHECK(argc == 2 && dist_version() >= DIST_VERSION);
    tasks();
    communicator();
    device(argv[1]);
    return 0;
}
