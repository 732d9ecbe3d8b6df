// Parallel loops and reductions in oneTBB.
#include <oneapi/tbb/combinable.h>
#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/parallel_for.h>
#include <oneapi/tbb/task_group.h>

#include "loops.hpp"

int main(int argc, char **argv) {
    Options options(argc, argv, "usage:   loops_tbb_bench CASE [auto | static]\n" LOOPS_USAGE);
    if (!options.mode.empty() && options.mode != "auto" && options.mode != "static") options.refuse("no mode is called " + options.mode);
    const tbb::global_control threads(tbb::global_control::max_allowed_parallelism, options.count("workers", allowed_cpus().size()));
    if (options.name == "loop") {
        const tbb::blocked_range<size_t> all(0, options.count("indices", 1000));
        std::vector<double> x(all.size()), y(all.size());
        const auto body = [&](const tbb::blocked_range<size_t> &chunk) { transform(&x[chunk.begin()], &y[chunk.begin()], chunk.size()); };
        time_loop(options, x.data(), y.data(), all.size(), [&, is_static = options.mode == "static"] {
            if (is_static) tbb::parallel_for(all, body, tbb::static_partitioner());
            else tbb::parallel_for(all, body);
        });
    } else if (options.name == "accumulate") {
        const Accumulation job(options);
        std::vector<double> sums(job.cells);
        time_accumulation(options, job, sums.data(), [&] {
            tbb::combinable<std::vector<double>> copies([&] { return std::vector<double>(job.cells); });
            tbb::task_group group;
            for (size_t task = 0; task < job.tasks; task++) group.run([&, task] { accumulate(job, task, copies.local().data()); });
            group.wait();
            copies.combine_each([&](const std::vector<double> &copy) {
                for (size_t cell = 0; cell < job.cells; cell++) sums[cell] += copy[cell];
            });
        });
    } else {
        options.refuse("no case is called " + options.name);
    }
}
