// Tasks and futures, one rule at a time.
#include <pthread.h>

#include <thread>
#include <utility>

#include "common.hpp"

namespace {

template <size_t>
using Cell = uint64_t *;

/// Output i is i, plus the inputs weighted by their places.
template <size_t outputs, size_t... I>
void weigh(Cell<I>... cells) {
    uint64_t *const all[] = {cells...}, sum = 0;
    for (size_t i = outputs; i < sizeof...(I); i++) sum += *all[i] * (i - outputs + 1);
    for (size_t i = 0; i < outputs; i++) *all[i] = sum + i;
}

template <size_t outputs, size_t... I, size_t... W>
void check_arity(std::index_sequence<I...>, std::index_sequence<W...>) {
    constexpr size_t values = sizeof...(I);
    void *futures[values];
    size_t words[3 * values], sum = 0;
    for (size_t i = 0; i < values; i++) {
        if (i >= outputs) futures[i] = ready(i * i), sum += i * i * (i - outputs + 1);
        words[3 * i] = reinterpret_cast<size_t>(i < outputs ? &futures[i] : futures[i]);
        words[3 * i + 1] = WORD, words[3 * i + 2] = SCALAR;
    }
    _dfr_create_async_task(work(weigh<outputs, I...>), nullptr, values - outputs, outputs, words[W]...);
    for (size_t i = 0; i < outputs; i++) CHECK_EQ(await(futures[i]), sum + i);
    for (void *future : futures) _dfr_deallocate_future(future);
}

template <size_t outputs, size_t inputs>
void check_arity() {
    check_arity<outputs>(std::make_index_sequence<outputs + inputs>(), std::make_index_sequence<3 * (outputs + inputs)>());
}

constexpr size_t MANY = 20000;

void add_many(uint64_t *first, ...) {
    va_list cells;
    va_start(cells, first);
    uint64_t *second = va_arg(cells, uint64_t *);
    *first = 0;
    for (size_t i = 0; i < MANY; i++) *first += *va_arg(cells, uint64_t *) * i;
    *second = *va_arg(cells, uint64_t *);
    va_end(cells);
}

constexpr size_t BIG = 1 << 17;
constexpr long long BIG_BYTES = 8 * BIG;

void big(Vector *out) { (*out = new_vector(BIG)).aligned[0] = 5; }

void *big_task(size_t type) {
    void *out;
    _dfr_create_async_task(work(big), nullptr, 0, 1, &out, sizeof(Vector), type);
    return out;
}

long long big_blocks(long long since) { return (heap_in_use() - since + BIG_BYTES / 2) / BIG_BYTES; }

void await_other(uint64_t *out, std::atomic<void *> *other) {
    EVENTUALLY(other->load());
    *out = await(*other) + 1;
}

}  // namespace

CASE(any_number_of_inputs_and_outputs) {
    Session session;
    Circuit call;
    check_arity<1, 0>();
    check_arity<3, 3>();
    check_arity<1, 6>();
    check_arity<4, 5>();
    check_arity<1, 50>();
    check_arity<21, 120>();
}

CASE(groups_of_thousands) {
    Session session;
    Circuit call;
    std::vector<void *> inputs;
    uint64_t expected = 0, context = 99;
    for (size_t i = 0; i < MANY; i++) inputs.push_back(i % 2 ? ready(i) : task(seven, nullptr)), expected += i * (i % 2 ? i : 7);
    void *first, *second, *slots[] = {&first, &second};
    _dfr_create_async_task_vec(work(add_many), &context, 3, 1, size_t(2), slots, WORD, SCALAR,  //
                               size_t(5), inputs.data(), WORD, SCALAR,                          //
                               size_t(0), nullptr, WORD, SCALAR,                                //
                               MANY - 5, inputs.data() + 5, WORD, SCALAR);
    for (void *input : inputs) _dfr_deallocate_future(input);
    CHECK_EQ(await(first), expected);
    CHECK_EQ(await(second), 99);
}

CASE(an_output_may_replace_the_input) {
    Session session;
    Circuit call;
    void *future = task(seven, nullptr);
    _dfr_create_async_task(work(increment), nullptr, 1, 1, &future, WORD, SCALAR, future, WORD, SCALAR);
    CHECK_EQ(await(future), 8);
    CHECK(_dfr_await_future(future) == _dfr_await_future(future));
}

CASE(who_frees_a_tensor) {
    Session session;
    Circuit warm;
    await(task(seven, nullptr));
    const long long before = heap_in_use();
    Vector result;
    {
        Circuit call;
        big_task(TENSOR), big_task(TENSOR);
        void *dropped = big_task(TENSOR);
        result = *static_cast<Vector *>(_dfr_await_future(dropped));
        _dfr_deallocate_future(dropped);
        EVENTUALLY(big_blocks(before) == 3);

        // The bare type word gives even an awaited tensor to the last reference.
        void *bare = big_task(1);
        _dfr_await_future(bare);
        CHECK_EQ(big_blocks(before), 4);
        _dfr_deallocate_future(bare);
        _dfr_deallocate_future(big_task(TENSOR));
        EVENTUALLY(big_blocks(before) == 3);
    }
    CHECK_EQ(big_blocks(before), 1);
    CHECK_EQ(result.aligned[0], 5);

    for (const size_t owns_data : {0, 1}) {
        auto *cell = static_cast<Vector *>(std::malloc(sizeof(Vector)));
        *cell = {nullptr, result.allocated, 0, {BIG}, {1}};
        _dfr_deallocate_future(_dfr_make_ready_future(cell, owns_data));
        CHECK_EQ(big_blocks(before), 1 - owns_data);
    }
}

CASE(dropping_never_waits_and_stop_does) {
    Session session;
    Gate gate;
    std::atomic<bool> has_stopped{false};
    Count has_dropped;
    std::thread caller([&] {
        {
            Circuit call;
            void *future = task(gated, &gate);
            _dfr_deallocate_future(task(increment, nullptr, future));
            std::thread(_dfr_deallocate_future, future).join();
            has_dropped.add();
        }
        has_stopped = true;
    });
    has_dropped.await(1);
    // Another call waits for its own tasks only.
    Circuit{};
    settle();
    CHECK(!has_stopped);
    gate.open();
    caller.join();
}

CASE(a_stop_spares_other_calls) {
    Session session;
    setenv("DFR_NUM_THREADS", "2", 1);
    Gate gate;
    Circuit outer;
    void *held = task(gated, &gate);
    const auto other_call = [] {
        Circuit call;
        CHECK_EQ(await(task(seven, nullptr)), 7);
    };
    other_call();
    std::thread(other_call).join();
    gate.open();
    CHECK_EQ(await(task(increment, nullptr, held)), 1);
}

CASE(a_task_awaits_a_later_one) {
    Session session;
    setenv("DFR_NUM_THREADS", "1", 1);
    Circuit call;
    std::atomic<void *> others[20] = {};
    void *futures[21];
    for (int i = 0; i < 20; i++) futures[i] = task(await_other, &others[i]);
    futures[20] = task(seven, nullptr);
    for (int i = 0; i < 20; i++) others[i] = futures[i + 1];
    CHECK_EQ(await(futures[0]), 27);
}

CASE(a_task_calls_a_circuit) {
    Session session;
    setenv("DFR_NUM_THREADS", "1", 1);
    const auto inner = [](uint64_t *out, const uint64_t *in) {
        Circuit call;
        void *source = ready(*in);
        *out = await(task(increment, nullptr, task(increment, nullptr, source)));
        // The stop has to run this one.
        task(increment, nullptr, source);
        _dfr_deallocate_future(source);
    };
    Circuit call;
    CHECK_EQ(await(task(+inner, nullptr, task(+inner, nullptr, task(seven, nullptr)))), 11);
}

CASE(a_task_has_a_large_stack_that_costs_nothing) {
    Session session;
    setenv("DFR_NUM_THREADS", "8", 1);
    Circuit call;
    await(task(seven, nullptr));
    rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    CHECK(usage.ru_maxrss < 64 << 10);
    const auto deep = [](uint64_t *out) {
        volatile char *room = static_cast<char *>(alloca(120 << 20));
        for (size_t i = 120; i-- > 0;) room[i << 20] = 3;
        *out = room[0];
    };
    CHECK_EQ(await(task(+deep, nullptr)), 3);
}

/// From a caller with a small stack. If the chain is `held`, none of it runs until all is there.
static void run_chain(size_t length, bool is_held, bool drops) {
    static std::function<void()> body;
    body = [=] {
        Gate gate;
        if (!is_held) gate.open();
        Circuit call;
        void *last = task(gated, &gate);
        for (size_t i = 0; i < length; i++) {
            void *previous = std::exchange(last, task(increment, nullptr, last));
            if (drops) _dfr_deallocate_future(previous);
        }
        gate.open();
        CHECK_EQ(await(last), length);
    };
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 128 << 10);
    pthread_t thread;
    CHECK_EQ(pthread_create(&thread, &small, [](void *) { return body(), (void *)nullptr; }, nullptr), 0);
    pthread_join(thread, nullptr);
}

static void check_chains(size_t length, std::initializer_list<bool> holds, std::initializer_list<bool> drops) {
    Session session;
    const long long before = heap_in_use();
    for (const bool is_held : holds)
        for (const bool drop : drops) run_chain(length, is_held, drop);
    _dfr_terminate();
    CHECK(heap_in_use() - before < 1 << 20);
}

CASE(a_chain_of_a_million) { check_chains(1000000, {false}, {true}); }
CASE(a_long_chain_that_waits) { check_chains(50000, {true}, {false, true}); }
FULL_CASE(a_chain_of_a_million_that_waits) { check_chains(1000000, {true}, {false, true}); }

/// Named as Concrete's compiler names them.
extern "C" void concrete__dfr_DFT_work_function__f0(Vector *out) { big(out); }

static void check_loans() {
    Session session;
    await(task(seven, nullptr));
    const long long before = heap_in_use();
    const auto call_as_host = [&] {
        Vector result;
        {
            Circuit call;
            CHECK_EQ(big_blocks(before), 0);
            void *futures[3];
            for (void *&future : futures) {
                _dfr_create_async_task(work(concrete__dfr_DFT_work_function__f0), nullptr, 0, 1, &future, sizeof(Vector), TENSOR);
            }
            _dfr_await_future(futures[0]);
            result = *static_cast<Vector *>(_dfr_await_future(futures[1]));
        }
        CHECK_EQ(big_blocks(before), 2);
        CHECK(result.aligned[0] == 5 && result.allocated == nullptr);
    };
    std::thread([&] { call_as_host(), call_as_host(); }).join();
    CHECK_EQ(big_blocks(before), 0);
}

CASE(concretes_host_only_borrows_what_it_awaits) {
    mlir::concretelang::dfr::_dfr_register_lib(nullptr);
    check_loans();
}

CASE(so_does_an_older_one_that_has_compiled) {
    mlir::concretelang::dfr::_dfr_set_required(true);
    check_loans();
}

CASE(another_host_keeps_what_it_awaits) {
    Session session;
    Vector result;
    {
        Circuit call;
        void *future;
        _dfr_create_async_task(work(concrete__dfr_DFT_work_function__f0), nullptr, 0, 1, &future, sizeof(Vector), TENSOR);
        result = *static_cast<Vector *>(_dfr_await_future(future));
    }
    Circuit{};
    CHECK(result.aligned[0] == 5 && result.allocated != nullptr);
    std::free(result.allocated);
}
