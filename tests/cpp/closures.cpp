// Lambdas: where they can run, and when they are destroyed.
#include <csignal>
#include <numeric>

#include "common.hpp"

static thread_local size_t allocations = 0;

__attribute__((noinline)) void* operator new(size_t bytes) {
    allocations++;
    if (void* memory = std::malloc(bytes ? bytes : 1)) return memory;
    throw std::bad_alloc();
}
__attribute__((noinline)) void operator delete(void* memory) noexcept { std::free(memory); }
__attribute__((noinline)) void operator delete(void* memory, size_t) noexcept { std::free(memory); }

static void increment(int& x) { x++; }

CASE(a_trivially_copyable_lambda_allocates_nothing) {
    long sum = 0, step = 2;
    auto worker = started();
    dw::TaskId last = worker.submit([] {});
    const size_t before = allocations;
    for (int i = 0; i < 1000; i++) {
        last = worker.submit(dw::on_thread().after(last), [&step, i](long& x) { x += step * i; }, dw::inout(sum));
    }
    worker.drain();
    CHECK_EQ(allocations, before);
    CHECK_EQ(sum, 999000);
}

CASE(any_captures_work_on_threads) {
    struct alignas(128) Wide {
        int value;
    };
    static std::array<int, 20000> large;
    large.back() = 3;
    int result = 0;
    auto worker = started();
    worker.submit([p = std::make_unique<int>(1)](int& x) mutable { x += *std::exchange(p, nullptr); },
                  dw::inout(result));
    worker.submit([w = Wide{2}](int& x) { x += uintptr_t(&w) % 128 ? 0 : w.value; }, dw::inout(result));
    worker.submit([copy = large](int& x) { x += copy.back(); }, dw::inout(result));
    worker.submit(std::function<void(int&)>(increment), dw::inout(result));
    worker.submit(increment, dw::inout(result));
    worker.drain();
    CHECK_EQ(result, 8);
}

CASE(captures_are_destroyed_however_the_task_ends) {
    const auto token = std::make_shared<int>();
    auto worker = started();
    worker.wait(worker.submit([token] {}));
    CHECK_EQ(token.use_count(), 1);

    const auto failed = worker.submit([token] { throw std::runtime_error("no"); });
    worker.submit(dw::on_thread().after(failed), [token] { FAIL("a dependant ran"); });
    CHECK_THROWS(DIST_TASK_FAILED, "no", worker.drain());
    CHECK_EQ(token.use_count(), 1);

    CHECK_REFUSED("", worker.submit(dw::on_thread().pin(99), [token] {}));
    CHECK_EQ(token.use_count(), 1);

    const dw::Event never = worker.event();
    const auto held = worker.submit(dw::on_thread().after(never.id()), [token] {});
    CHECK_EQ(token.use_count(), 2);
    worker.cancel(held);
    CHECK_THROWS(DIST_CANCELLED, "", worker.wait(held));
    CHECK_EQ(token.use_count(), 1);

    worker.submit(dw::on_thread().after(never.id()), [token, buffer = worker.alloc<int>(9)] {});
    (void)worker.define("kept", [token] {});
    worker = dw::Worker();
    CHECK_EQ(token.use_count(), 1);
}

CHILD_CASE(a_plain_closure_is_carried_to_a_child) {
    long pid = 0, sum = 0;
    auto worker = started();
    static std::array<int, 10000> table;
    std::iota(table.begin(), table.end(), 0);
    worker.submit(
        dw::Options(type).pin(1),
        [copy = table](long& who, long& total) {
            who = getpid();
            total = std::accumulate(copy.begin(), copy.end(), 0L);
        },
        dw::out(pid), dw::out(sum));
    worker.drain();
    CHECK_EQ(pid, worker.child_pid(type, 1));
    CHECK_EQ(sum, 49995000);
}

CHILD_CASE(closures_that_cannot_reach_a_child_are_refused) {
    int local = 0;
    static std::array<char, DIST_MAX_PARAMS_BYTES> large;
    auto worker = started();
    const dw::Options child(type);
    CHECK_REFUSED("by reference", worker.submit(child, [&] { local++; }));
    CHECK_REFUSED("trivially copyable", worker.submit(child, [text = std::string()] { (void)text; }));
    CHECK_REFUSED("DIST_MAX_PARAMS_BYTES", worker.submit(child, [copy = large] { (void)copy; }));
    CHECK_REFUSED("", worker.submit(child, worker.define("late", [] {})));
    CHECK_EQ(worker.counters().submitted, 0);
}

CASE(a_chip_at_level_2_runs_any_lambda) {
    std::string text;
    auto worker = started(dw::Config().level(2).chips(1));
    worker.submit(dw::on_chip(), [&text, tail = std::string("done")] { text = tail; });
    worker.drain();
    CHECK(text == "done");
}

CASE(a_mutable_closure_is_never_shared) {
    auto worker = started();
    const auto once = [text = std::string()]() mutable { text += 'x'; };
    CHECK_REFUSED("only once", worker.submit(dw::on_thread().group(2), once));
    CHECK_REFUSED("only once", worker.submit(dw::on_thread().retries(1), once));
    CHECK_REFUSED("only once", (void)worker.capture([&] { worker.submit(once); }));
    worker.submit(dw::on_thread().group(2), [n = 0]() mutable { CHECK_EQ(++n, 1); });
    worker.drain();
}

TYPED_CASE(a_defined_lambda_keeps_its_captures) {
    std::vector<double> x(3, 1);
    int count = 0;
    dw::Worker worker(mixed());
    const dw::Callable<dw::Span<double>, double> shift = worker.define(
        "shift", [table = std::vector<double>{10, 20, 30}](const dw::Call&, const dw::Span<double>& v, double by) {
            for (size_t i = 0; i < v.size(); i++) v[i] += table[i] * by;
        });
    auto plain = worker.define("increment", increment);
    worker.init();
    worker.submit(dw::Options(type), shift, dw::inout(x), 2);
    worker.submit(dw::Options(type), plain, dw::inout(count));
    worker.submit(plain, dw::inout(count));
    worker.drain();
    CHECK(x == std::vector<double>{21, 41, 61} && count == 2);
    CHECK_REFUSED("did not define", started(dw::Config()).submit(plain, dw::inout(count)));
}

TYPED_CASE(an_exception_becomes_a_failure) {
    int x = 0;
    dw::Worker worker(mixed());
    const auto parse = worker.define("parse", [](int&) { throw std::length_error("100% too long"); });
    worker.init();
    const auto failed = worker.submit(dw::Options(type), parse, dw::out(x));
    const auto dependant = worker.submit([](const int&) { FAIL("a dependant ran"); }, dw::in(x));
    CHECK_THROWS(DIST_TASK_FAILED, "100% too long", worker.wait(failed));
    CHECK_THROWS(DIST_CANCELLED, "", worker.wait(dependant));
    CHECK_THROWS(DIST_TASK_FAILED, "parse", worker.drain());
    worker.submit(dw::Options(type), [] { throw 42; });
    CHECK_THROWS(DIST_TASK_FAILED, "not a std::exception", worker.drain());
    CHECK_EQ(worker.counters().respawned, 0);
}

CHILD_CASE(a_replacement_runs_closures_too) {
    int x = 0;
    auto worker = started();
    worker.submit(dw::Options(type).pin(0), [] { raise(SIGKILL); });
    CHECK_THROWS(DIST_WORKER_DIED, "", worker.drain());
    worker.submit(dw::Options(type).pin(0), increment, dw::inout(x));
    worker.drain();
    CHECK_EQ(x, 1);
}

CHILD_CASE(spawned_children_run_symbols_and_no_lambdas) {
    std::vector<double> x{1, 2};
    double sum = 0;
    dw::Worker worker(mixed().spawn());
    const auto scale = worker.define_symbol<dw::Span<double>, double>(KERNELS, "scale");
    const auto wrong = worker.define_symbol<double>(KERNELS, "scale");
    const auto add = worker.define_symbol<char, double&, double, short>(KERNELS, "add_fields");
    const auto local = worker.define("local", [] {});
    CHECK_REFUSED("define_symbol", worker.set_child_hooks(local));
    worker.init();

    const dw::Options child(type);
    worker.submit(child, scale, dw::inout(x), 3);
    worker.submit(child, add, char(1), dw::out(sum), 20, short(300));
    worker.submit(local);
    worker.drain();
    CHECK(x == std::vector<double>{3, 6} && sum == 321);
    CHECK_THROWS(DIST_TASK_FAILED, "a factor of zero", worker.wait(worker.submit(child, scale, dw::inout(x), 0)));
    CHECK_THROWS(DIST_TASK_FAILED, "other arguments", worker.wait(worker.submit(child, wrong, 1)));
    CHECK_REFUSED("define_symbol", worker.submit(child, local));
    CHECK_REFUSED("define_symbol", worker.submit(child, [] {}));
}
