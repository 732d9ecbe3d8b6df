// Parallel loops and reductions in OpenMP.
#include <omp.h>

#include "loops.hpp"

int main(int argc, char **argv) {
    Options options(argc, argv, "usage:   loops_libgomp_bench | loops_libomp_bench CASE\n" LOOPS_USAGE);
    const size_t threads = options.count("workers", size_t(omp_get_num_procs()));
    if (options.name == "loop") {
        const size_t indices = options.count("indices", 1000);
        std::vector<double> x(indices), y(indices);
        time_loop(options, x.data(), y.data(), indices, [&] {
            // The static schedule, with one call of the body for each thread.
#pragma omp parallel for schedule(static) num_threads(threads)
            for (size_t part = 0; part < threads; part++) {
                const size_t begin = indices * part / threads, end = indices * (part + 1) / threads;
                transform(&x[begin], &y[begin], end - begin);
            }
        });
    } else if (options.name == "accumulate") {
        const Accumulation job(options);
        std::vector<double> buffer(job.cells);
        time_accumulation(options, job, buffer.data(), [&] {
            double *sums = buffer.data();
            const size_t cells = job.cells, tasks = job.tasks;
#pragma omp parallel for schedule(dynamic) reduction(+ : sums[ : cells]) num_threads(threads)
            for (size_t task = 0; task < tasks; task++) accumulate(job, task, sums);
        });
    } else {
        options.refuse("no case is called " + options.name);
    }
}
