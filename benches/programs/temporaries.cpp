#include "temporaries.hpp"

#include <cstring>
#include <numeric>

#include "graphs.hpp"
#include "worker.hpp"

namespace {

/// Writes one word of its buffer, and counts itself in a cell of the worker that runs it.
int32_t touch(const DistCall *call) {
    *static_cast<uint64_t *>(call->args[0].ptr) = 1;
    params_of<Cell *>(call)[call->worker_index].value++;
    return 0;
}

int32_t copy_and_count(const DistCall *call) {
    std::memcpy(call->args[1].ptr, call->args[0].ptr, call->args[0].bytes);
    ++*static_cast<uint64_t *>(call->args[1].ptr);
    return 0;
}

/// Where the buffers between the first and the last of a chain come from.
enum class Between {
    /// Each is new, and is freed once the task that reads it has been submitted.
    FREED,
    /// Each is new, and stays until its scope or its capture ends.
    KEPT,
    /// Two that exist already take turns.
    SWAPPED,
};

class Chain {
public:
    Chain(const Pool &pool, size_t count, size_t words)
        : worker_(pool, {copy_and_count}),
          count_(count),
          words_(words),
          input_(worker_.allocate<uint64_t>(words)),
          output_(worker_.allocate<uint64_t>(words)),
          spare_{worker_.allocate<uint64_t>(words), worker_.allocate<uint64_t>(words)} {
        std::iota(input_, input_ + words, 0);
        // Its pages are not to count as the chain's.
        std::memset(output_, 0, words * sizeof(uint64_t));
    }
    ~Chain() { dist_graph_destroy(graph_); }

    void capture() {
        const DistArg args[] = {use(input_, DIST_IN), use(output_, DIST_OUT)};
        check(dist_worker_capture_begin_with(worker_, args, 2));
        submit(Between::KEPT);
        check(dist_worker_capture_end(worker_, &graph_));
    }

    void run(Between between) {
        input_[0]++;
        if (graph_) {
            check(dist_graph_launch(graph_, nullptr, nullptr, 0, nullptr));
        } else {
            check(dist_worker_scope_begin(worker_));
            submit(between);
            check(dist_worker_scope_end(worker_));
        }
        worker_.drain();
        expect(output_[0], input_[0] + count_ + 1);
    }

    void check_all_words() const {
        for (size_t i = 1; i < words_; i++) expect(output_[i], i);
    }

private:
    DistArg use(void *buffer, DistAccess access) const {
        return make_arg(buffer, words_ * sizeof(uint64_t), access);
    }

    void submit(Between between) {
        void *last = input_;
        for (size_t i = 0; i <= count_; i++) {
            void *next = i == count_ ? output_ : between == Between::SWAPPED ? spare_[i % 2] : nullptr;
            DistArg args[] = {use(last, DIST_IN), use(next, DIST_OUT)};
            worker_.submit(worker_.task(0, args, 2));
            if (between == Between::FREED && i > 0) check(dist_worker_free(worker_, last));
            last = args[1].ptr;
        }
    }

    Worker worker_;
    const size_t count_, words_;
    uint64_t *const input_, *const output_, *const spare_[2];
    DistGraph *graph_ = nullptr;
};

}  // namespace

void benchmark_scope(Options &options) {
    constexpr size_t PLAIN_BUFFERS = 64;
    const Pool pool(options, mode_or(options, "threads"));
    const size_t bytes = options.count("bytes", 4096, sizeof(uint64_t));
    const size_t tasks = options.count("tasks", 10'000), samples = options.count("samples", 5);
    options.refuse_unread();

    Worker worker(pool, {touch});
    Cell *tallies = worker.allocate<Cell>(pool.workers);
    std::vector<char *> existing(PLAIN_BUFFERS);
    for (char *&buffer : existing) buffer = worker.allocate<char>(bytes);
    DistArg arg = make_arg(nullptr, bytes, DIST_OUT);
    const DistTask task = with_params(worker.task(0, &arg, 1), tallies);
    const double plain = time_per_task(samples, tasks, [&] {
        for (size_t i = 0; i < tasks; i++) {
            arg.ptr = existing[i % PLAIN_BUFFERS];
            worker.submit(task);
        }
        worker.drain();
    });
    const double with_new_buffer = time_per_task(samples, tasks, [&] {
        for (size_t i = 0; i < tasks; i++) {
            check(dist_worker_scope_begin(worker));
            arg.ptr = nullptr;
            worker.submit(task);
            check(dist_worker_scope_end(worker));
        }
        worker.drain();
    });
    uint64_t ran = 0;
    for (size_t i = 0; i < pool.workers; i++) ran += tallies[i].value;
    expect(ran, 2 * tasks * (samples + 1));
    report("ns_per_task", with_new_buffer);
    report("plain_ns", plain);
}

void benchmark_temporaries(Options &options) {
    const Pool pool(options, mode_or(options, "threads"));
    const size_t count = options.count("count", 200), samples = options.count("samples", 9);
    const size_t bytes = options.count("bytes", 1 << 20, sizeof(uint64_t));
    const bool is_captured = options.count("captured", 0, 0);
    const bool is_swapped = options.count("swapped", 0, 0), is_kept = options.count("kept", 0, 0);
    if (is_captured + is_swapped + is_kept > 1) options.refuse("captured, swapped or kept: only one");
    options.refuse_unread();

    Chain chain(pool, count, bytes / sizeof(uint64_t));
    const double mib_before = peak_rss_mib();
    if (is_captured) chain.capture();
    const Between between = is_swapped ? Between::SWAPPED : is_kept ? Between::KEPT : Between::FREED;
    const double time = time_per_task(samples, count, [&] { chain.run(between); });
    // The pages that children touch do not count in this process.
    if (pool.type == DIST_WORKER_THREAD) report("growth_mib", peak_rss_mib() - mib_before);
    chain.check_all_words();
    report("ns_per_task", time);
    report("chain_ms", time * double(count) / 1e6);
}
