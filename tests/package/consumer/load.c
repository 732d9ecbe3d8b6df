/* Opens the library, uses it from a thread that outlives dlclose, and does it all again. */
#define _POSIX_C_SOURCE 200809L
#include <distworker/distworker.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), exit(1)))
#define CALL(name) ((__typeof__(&name))dlsym(library, #name))

static int32_t increment(const DistCall *call) {
    ++*(int *)call->args[0].ptr;
    return 0;
}

static void *use(void *path) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    CHECK(library);
    CHECK(CALL(dist_version)() == DIST_VERSION);

    DistWorkerConfig config = {.size = sizeof config, .num_sub_workers = 1, .num_devices = 1};
    DistWorker *worker;
    int x = 0;
    DistArg arg = {.ptr = &x, .bytes = sizeof x, .access = DIST_INOUT};
    DistTask task = {.size = sizeof task, .args = &arg, .num_args = 1};
    CHECK(!CALL(dist_worker_create)(&config, &worker));
    CHECK(!CALL(dist_worker_register)(worker, "increment", increment, NULL, &task.callable_id));
    CHECK(!CALL(dist_worker_init)(worker));
    const DistWorkerType types[] = {DIST_WORKER_THREAD, DIST_WORKER_SUB, DIST_WORKER_CHIP};
    for (int i = 0; i < 3; i++) {
        task.worker_type = types[i];
        CHECK(!CALL(dist_worker_submit)(worker, &task, NULL));
    }
    CHECK(!CALL(dist_worker_drain)(worker) && x == 3);
    CHECK(CALL(dist_worker_drain)(NULL) && *CALL(dist_last_error)());
    CALL(dist_worker_destroy)(worker);
    CHECK(!dlclose(library));
    return NULL;
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    for (int round = 0; round < 3; round++) {
        pthread_t thread;
        CHECK(!pthread_create(&thread, NULL, use, argv[1]) && !pthread_join(thread, NULL));
    }
    use(argv[1]);
    return 0;
}
