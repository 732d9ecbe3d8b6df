// The peer of c_examples/serve: the same kernels, model and clients on oneTBB, with no isolation.
//
// It has as many threads as the example has chips. Each request is one task that runs the plain loop,
// so nothing is scheduled between two operators, and a thread's few buffers stay in its cache. A
// faulty or cancelled request just stops between two operators, where the example loses a process.
#include <oneapi/tbb/enumerable_thread_specific.h>
#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/task_arena.h>

#include <atomic>
#include <cstdio>
#include <future>

#include "clients.hpp"

int main(int argc, char** argv) try {
    const Settings settings(argc, argv);
    const Model model = resnet18(settings.weights);
    const Clients clients(model);

    // oneTBB counts a main thread, which does no work here.
    const tbb::global_control threads(tbb::global_control::max_allowed_parallelism, num_chips + 1);
    tbb::enumerable_thread_specific<PlainLoop> loops([&] { return PlainLoop(model); });
    tbb::task_arena arena(num_chips, /*reserved_for_masters=*/0);

    clients.run(settings, [&](const Request& request) -> Reply {
        const bool is_faulty = request.kind == Request::faulty;
        std::atomic<bool> is_cancelled{false};
        const auto should_stop = [&](size_t node) { return is_cancelled || (is_faulty && node == faulty_node); };
        const auto task = std::make_shared<std::packaged_task<std::vector<float>()>>(
            [&] { return loops.local().run(request.image, should_stop); });
        auto result = task->get_future();
        arena.enqueue([task] { (*task)(); });
        if (request.kind == Request::impatient) is_cancelled = result.wait_for(patience) != std::future_status::ready;
        std::vector<float> logits = result.get();
        if (logits.empty()) return {is_faulty ? Reply::crashed : Reply::cancelled};
        return {Reply::served, std::move(logits)};
    });
} catch (const std::exception& error) {
    std::fprintf(stderr, "serve_tbb: %s\n", error.what());
    return 1;
}
