// Circuit calls under mpirun. Each case runs on three ranks, whose addresses differ.
#include <distworker/dfr.h>

#include <atomic>
#include <csignal>
#include <set>
#include <thread>

#include "../cluster/common.hpp"
#include "common.hpp"

using namespace mlir::concretelang::dfr;
using Nodes = std::set<uint64_t>;

/// It takes long enough for other ranks to get their share.
extern "C" void find_node(uint64_t *out) {
    usleep(3000);
    *out = _dfr_debug_get_node_id();
}

/// Gives its input reversed and one element longer, by a negative stride; and the node.
extern "C" void grow(Vector *out, uint64_t *node, const Vector *in, const uint64_t *last) {
    const int64_t size = in->sizes[0];
    *out = new_vector(size + 1);
    for (int64_t i = 0; i < size; i++) out->aligned[i] = in->aligned[in->offset + i * in->strides[0]];
    out->aligned[size] = *last;
    out->offset = size, out->strides[0] = -1;
    find_node(node);
}

extern "C" void use_key(uint64_t *out, const uint64_t *key) {
    find_node(out);
    *out += *key;
}

namespace {

void hidden(uint64_t *out) { find_node(out); }
void registered(uint64_t *out) { find_node(out); }

bool on_three_ranks(MpiRun *job = nullptr) {
    setenv("DFR_NUM_THREADS", "1", 1);
    return on_ranks(3, job);
}

template <class F>
Nodes results_of(F *function, void *context = nullptr) {
    std::vector<void *> futures;
    for (int i = 0; i < 24; i++) futures.push_back(task(function, context));
    Nodes all;
    for (void *future : futures) all.insert(await(future));
    return all;
}

/// As Concrete's host does from 2.8 on.
void call(const std::function<void()> &circuit) {
    if (!_dfr_is_root_node()) return _dfr_run_remote_scheduler();
    const Circuit call;
    circuit();
}

}  // namespace

CASE(tensors_of_any_size_travel_and_ranks_exit_inside_start) {
    if (!on_three_ranks()) return;
    CHECK(_dfr_is_distributed() && _dfr_debug_get_node_id() == size_t(rank()));
    for (size_t size : {0, 5, 300000}) {
        const Circuit call;
        CHECK_EQ(rank(), 0);
        std::vector<void *> ends, nodes;
        for (uint64_t chain = 0; chain < 8; chain++) {
            auto *cell = static_cast<Vector *>(std::malloc(sizeof(Vector)));
            auto *data = static_cast<uint64_t *>(std::malloc(8 * size + 1));
            for (size_t i = 0; i < size; i++) data[i] = chain + i;
            *cell = {data, data, 0, {int64_t(size)}, {1}};
            void *const first = _dfr_make_ready_future(cell, 1), *const last = ready(100 + chain), *tensor = first;
            for (int step = 0; step < 2; step++)
                _dfr_create_async_task(work(grow), nullptr, 2, 2, &tensor, sizeof(Vector), TENSOR, &nodes.emplace_back(), WORD,
                                       SCALAR, tensor, sizeof(Vector), TENSOR, last, WORD, SCALAR);
            _dfr_deallocate_future(first), _dfr_deallocate_future(last);
            ends.push_back(tensor);
        }
        for (uint64_t chain = 0; chain < 8; chain++) {
            const Vector got = *static_cast<Vector *>(_dfr_await_future(ends[chain]));
            const auto at = [&](size_t i) { return got.aligned[got.offset + int64_t(i) * got.strides[0]]; };
            CHECK(got.sizes[0] == int64_t(size + 2) && at(0) == 100 + chain && at(size + 1) == 100 + chain);
            for (size_t i = 0; i < size; i++) CHECK_EQ(at(i + 1), chain + i);
            std::free(got.allocated);
        }
        Nodes used;
        for (void *node : nodes) used.insert(await(node));
        CHECK(used.size() > 1);
    }
}

CASE(a_context_leaves_the_root_only_by_the_hooks) {
    if (!on_three_ranks()) return;
    static auto *counts = shared<std::atomic<int>>(3);
    uint64_t key = 1000, other = 2000;
    call([&] { CHECK(results_of(use_key, &key) == Nodes{1000} && results_of(find_node) == (Nodes{0, 1, 2})); });
    const DistDfrContextHooks hooks{
        sizeof hooks,
        [](void *, void *context, DistBytesFn put, void *sink) {
            counts[0]++;
            put(sink, context, 3), put(sink, static_cast<char *>(context) + 3, 5);
        },
        [](void *, const void *data, size_t bytes) {
            counts[1]++;
            CHECK_EQ(bytes, 8);
            return std::memcpy(std::malloc(8), data, 8);
        },
        [](void *, void *context) { counts[2]++, std::free(context); }, nullptr};
    CHECK_EQ(dist_dfr_set_context_hooks(&hooks), DIST_OK);
    for (int round = 1; round <= 2; round++, key += 10) {
        call([&] {
            CHECK(results_of(use_key, &key) == (Nodes{key, key + 1, key + 2}));
            CHECK(results_of(use_key, &other) == Nodes{2000});
        });
        if (rank() == 0) CHECK(counts[0] == round && counts[1] == 2 * round && counts[2] == 2 * round);
    }
    CHECK_EQ(dist_dfr_set_context_hooks(nullptr), DIST_OK);
    call([&] { CHECK(results_of(use_key, &key) == Nodes{key}); });
    _dfr_terminate();
    call([] { CHECK(results_of(find_node) == Nodes{0}); });
}

CASE(bad_context_hooks_are_refused) {
    struct {
        DistDfrContextHooks known;
        uint64_t added;
    } hooks{};
    const auto refused = [&](const char *why) {
        const std::string output = output_of([&] { CHECK_EQ(dist_dfr_set_context_hooks(&hooks.known), DIST_INVALID_ARGUMENT); });
        CHECK_CONTAINS(output.c_str(), why);
    };
    refused("`size` is 0");
    hooks.known.size = sizeof hooks;
    refused("`serialize` is NULL");
    hooks.known.serialize = [](void *, void *, DistBytesFn, void *) {};
    refused("`rebuild` is NULL");
    hooks.known.rebuild = [](void *user, const void *, size_t) { return user; };
    CHECK_EQ(dist_dfr_set_context_hooks(&hooks.known), DIST_OK);
    hooks.added = 1;
    refused("newer header");
}

CASE(a_function_is_found_by_its_symbol_or_its_registration_or_stays) {
    MpiRun job;
    if (!on_three_ranks(&job)) {
        CHECK_EQ(job.status, 0);
        CHECK_CONTAINS(job.output.c_str(), "a rank has no function");
        return;
    }
    // Under a JIT the other ranks run a circuit that has only the registrations.
    _dfr_set_jit(true);
    for (bool do_all_register : {true, false}) {
        const Circuit call;
        if (do_all_register || rank() == 0) _dfr_register_work_function(work(registered));
        if (rank() != 0) continue;
        CHECK_EQ(results_of(registered).size(), do_all_register ? 3 : 1);
        CHECK(results_of(hidden) == Nodes{0});
    }
}

CASE(a_function_that_a_rank_lacks_is_not_sent_again_and_leaves_no_failure) {
    if (!on_three_ranks()) return;
    auto *pids = shared<std::atomic<pid_t>>(3);
    pids[rank()] = getpid();
    const DistDfrContextHooks hooks{sizeof hooks, [](void *, void *key, DistBytesFn put, void *sink) { put(sink, key, 8); },
                                    [](void *, const void *data, size_t) { return std::memcpy(std::malloc(8), data, 8); },
                                    [](void *, void *key) { std::free(key); }, nullptr};
    CHECK_EQ(dist_dfr_set_context_hooks(&hooks), DIST_OK);
    call([&] {
        _dfr_register_work_function(work(registered));
        CHECK(results_of(registered) == Nodes{0});
        // A task that went to one of them now would not end.
        for (int other : {1, 2}) CHECK_EQ(kill(pids[other], SIGSTOP), 0);
        CHECK(results_of(registered) == Nodes{0});
        for (int other : {1, 2}) CHECK_EQ(kill(pids[other], SIGCONT), 0);
        // A failure that had been kept would be taken for one to rebuild this context.
        uint64_t key = 1000;
        CHECK(results_of(use_key, &key).size() > 1);
    });
}

CASE(ranks_keep_in_step_with_circuits_that_come_and_go) {
    if (!on_three_ranks()) return;
    for (const auto &[path, name] : {std::pair{FIRST, "first_circuit"}, {OTHER, "other_circuit"}}) {
        void *circuit = dlopen(path, RTLD_NOW);
        _dfr_register_lib(circuit);
        call([&, name = name] {
            // A call that overlaps another stays on the root.
            std::thread([] { call([] { CHECK(results_of(find_node) == Nodes{0}); }); }).join();
            CHECK(results_of(reinterpret_cast<void (*)(long *)>(dlsym(circuit, name))) == Nodes{1});
            CHECK_EQ(results_of(find_node).size(), 3);
        });
        if (rank() != 0) _dfr_run_remote_scheduler();
        CHECK_EQ(dlclose(circuit), 0);
        CHECK(!dlopen(path, RTLD_NOW | RTLD_NOLOAD));
    }
}

CASE(a_rank_that_ends_early_leaves_the_work_to_the_root) {
    MpiRun job;
    if (!on_three_ranks(&job)) {
        CHECK_EQ(job.status, 0);
        CHECK_CONTAINS(job.output.c_str(), "has ended before call 2");
        return;
    }
    call([] {});
    if (rank() != 2) call([] { CHECK(results_of(find_node) == Nodes{0}); });
}

CASE(each_rank_can_be_on_its_own) {
    setenv("DISTWORKER_DFR_ALONE", "1", 1);
    if (!on_three_ranks()) return;
    CHECK(!_dfr_is_distributed() && _dfr_is_root_node());
    call([] { CHECK(results_of(find_node) == Nodes{0}); });
}
