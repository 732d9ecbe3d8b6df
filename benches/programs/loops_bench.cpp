// Parallel loops and reductions on distworker.
#include <algorithm>

#include "loops.hpp"
#include "worker.hpp"

namespace {

int32_t transform_chunk(const DistCall *call) {
    transform(static_cast<double *>(call->args[0].ptr), static_cast<double *>(call->args[1].ptr), size_t(call->end - call->begin));
    return 0;
}

void loop(Options &options) {
    const size_t indices = options.count("indices", 1000);
    Worker worker(Pool(options, options.mode.empty() ? "threads" : options.mode), {transform_chunk});
    double *x = worker.allocate<double>(indices), *y = worker.allocate<double>(indices);
    DistArg args[] = {make_arg(x, indices * sizeof *x, DIST_IN), make_arg(y, indices * sizeof *y, DIST_OUT)};
    const size_t steps[] = {sizeof *x, sizeof *y};
    const DistTask task = worker.task(0, args, 2);
    const DistLoop range{sizeof range, 0, int64_t(indices), 0, steps};
    time_loop(options, x, y, indices, [&] {
        DistTaskId id;
        check(dist_worker_submit_loop(worker, &task, &range, &id));
        check(dist_worker_wait(worker, id, 0));
    });
}

struct Part {
    Accumulation job;
    size_t task;
    /// For copies made by hand: one for each worker, which no argument declares.
    double *copies;
};

int32_t accumulate_part(const DistCall *call) {
    const Part &part = *static_cast<const Part *>(call->params);
    accumulate(part.job, part.task, part.copies ? part.copies + call->worker_index * part.job.cells : static_cast<double *>(call->args[0].ptr));
    return 0;
}

void accumulate(Options &options) {
    const std::map<std::string, uint32_t> accesses = {
        {"reduce", DIST_ACCESS_REDUCE(DIST_FLOAT64, DIST_OP_SUM)}, {"commute", DIST_COMMUTE}, {"inout", DIST_INOUT}, {"by_hand", DIST_IN}};
    if (!accesses.count(options.mode)) options.refuse("no mode is called " + options.mode);
    const Pool pool(options, options.count("children", 0, 0) ? "children" : "threads");
    Worker worker(pool, {accumulate_part});
    const Accumulation job(options);
    double *sums = worker.allocate<double>(job.cells);
    Part part{job, 0, options.mode == "by_hand" ? worker.allocate<double>(pool.workers * job.cells) : nullptr};
    DistArg arg = make_arg(sums, job.cells * sizeof *sums, DIST_IN);
    arg.access = accesses.at(options.mode);
    DistTask task = worker.task(0, &arg, part.copies ? 0 : 1);
    task.params = &part;
    task.params_bytes = sizeof part;
    time_accumulation(options, job, sums, [&] {
        for (part.task = 0; part.task < job.tasks; part.task++) worker.submit(task);
        worker.drain();
        for (size_t i = 0; part.copies && i < pool.workers * job.cells; i++) {
            sums[i % job.cells] += part.copies[i];
            part.copies[i] = 0;
        }
    });
}

}  // namespace

int main(int argc, char **argv) {
    Options options(argc, argv,
                    "usage:   loops_bench loop [threads | children | chips]\n"
                    "         loops_bench accumulate reduce | commute | inout | by_hand [children=1]\n" LOOPS_USAGE);
    if (options.name == "loop") loop(options);
    else if (options.name == "accumulate") accumulate(options);
    else options.refuse("no case is called " + options.name);
}
