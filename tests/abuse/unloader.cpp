// unloader LIBRARY after|during: opens the library, uses it and closes it, several times. The worker
// is destroyed first, or left running. Then come what would reach unmapped code: a fork, the end of
// a thread that used the library, a child's death, and exit.
#include <distworker/distworker.h>
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>

#define REQUIRE(holds) ((holds) ? (void)0 : (std::fprintf(stderr, "line %d: FAILED: %s\n", __LINE__, #holds), _exit(1)))
#define CALL(function) reinterpret_cast<decltype(&function)>(dlsym(library, #function))

static void *use_and_close(void *arguments) {
    char **argv = static_cast<char **>(arguments);
    void *library = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
    REQUIRE(library);
    DistWorkerConfig config{};
    config.size = sizeof config;
    config.num_threads = config.num_sub_workers = 1;
    config.arena_bytes = config.staging_bytes = 1 << 20;
    DistWorker *worker;
    REQUIRE(CALL(dist_worker_create)(&config, &worker) == DIST_OK);

    int value = 0, child = 0;
    DistArg arg{};
    arg.ptr = &value;
    arg.bytes = sizeof value;
    arg.access = DIST_INOUT;
    DistTask task{};
    task.size = sizeof task;
    task.worker_type = DIST_WORKER_SUB;
    task.args = &arg;
    task.num_args = 1;
    auto add_one = [](const DistCall *call) { return ++*static_cast<int *>(call->args[0].ptr), 0; };
    REQUIRE(CALL(dist_worker_register)(worker, "add_one", add_one, nullptr, &task.callable_id) == DIST_OK);
    REQUIRE(CALL(dist_worker_init)(worker) == DIST_OK);
    REQUIRE(CALL(dist_worker_submit)(worker, &task, nullptr) == DIST_OK);
    REQUIRE(CALL(dist_worker_drain)(worker) == DIST_OK && value == 1);
    REQUIRE(CALL(dist_worker_scope_end)(worker) == DIST_INVALID_ARGUMENT);

    if (std::strcmp(argv[2], "after") == 0) CALL(dist_worker_destroy)(worker);
    else REQUIRE(CALL(dist_worker_child_pid)(worker, DIST_WORKER_SUB, 0, &child) == DIST_OK);
    REQUIRE(dlclose(library) == 0);
    if (child > 0) REQUIRE(kill(child, SIGKILL) == 0);
    return nullptr;
}

int main(int argc, char **argv) {
    REQUIRE(argc == 3);
    for (int round = 0; round < 3; round++) {
        pthread_t thread;
        REQUIRE(pthread_create(&thread, nullptr, use_and_close, argv) == 0 && pthread_join(thread, nullptr) == 0);
        usleep(30000);
        int status = -1, copy = fork();
        if (copy == 0) _exit(0);
        REQUIRE(waitpid(copy, &status, 0) == copy && status == 0);
    }
}
