/* Prints the program that a spawned child runs. The argument is the library of plugin.c. */
#include <distworker/distworker.h>
#include <stdio.h>

int main(int argc, char **argv) {
    static char path[4096];
    DistWorkerConfig config = {.size = sizeof config, .num_sub_workers = 1, .flags = DIST_CONFIG_SPAWN};
    DistArg arg = {.ptr = path, .bytes = sizeof path, .access = DIST_INOUT};
    DistTask task = {.size = sizeof task, .worker_type = DIST_WORKER_SUB, .args = &arg, .num_args = 1};
    DistWorker *worker = NULL;
    int failed = argc != 2 || dist_worker_create(&config, &worker) ||
                 dist_worker_register_symbol(worker, argv[1], "which_program", &task.callable_id) ||
                 dist_worker_init(worker) || dist_worker_submit(worker, &task, NULL) ||
                 dist_worker_drain(worker);
    puts(failed ? dist_last_error() : path);
    dist_worker_destroy(worker);
    return failed;
}
