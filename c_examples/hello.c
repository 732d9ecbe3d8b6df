#include <distworker/distworker.h>
#include <stdio.h>

static int32_t square(const DistCall *call) {
    long *x = call->args[0].ptr;
    *x *= *x;
    return 0;
}

int main(void) {
    DistWorkerConfig config = {.size = sizeof config, .num_sub_workers = 2};
    DistWorker *worker = NULL;
    int32_t id = 0;
    DistStatus status = dist_worker_create(&config, &worker);
    if (!status) status = dist_worker_register(worker, "square", square, NULL, &id);
    if (!status) status = dist_worker_init(worker); /* starts two child processes */

    /* Tasks on the same number run in turn; the two numbers are worked on at once. */
    long x[2] = {2, 3};
    for (int i = 0; i < 6 && !status; i++) {
        DistArg arg = {.ptr = &x[i % 2], .bytes = sizeof x[0], .access = DIST_INOUT};
        DistTask task = {.size = sizeof task, .worker_type = DIST_WORKER_SUB,
                         .callable_id = id, .args = &arg, .num_args = 1};
        status = dist_worker_submit(worker, &task, NULL);
    }
    if (!status) status = dist_worker_drain(worker);

    if (status) fprintf(stderr, "%s\n", dist_last_error());
    else printf("2^8 = %ld, 3^8 = %ld\n", x[0], x[1]);
    dist_worker_destroy(worker);
    return status != DIST_OK;
}
