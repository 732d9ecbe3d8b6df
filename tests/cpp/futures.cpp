// Worker::async and Future.
#include <distworker/distworker.h>

// A program's own function of this name must not make the wrapper's calls ambiguous.
void check(DistStatus);

#include <numeric>

#include "common.hpp"

namespace {
int square(int x) { return x * x; }
}  // namespace

CASE(values_pass_from_task_to_task) {
    std::vector<int> data{1, 2, 3};
    size_t length = 0;
    dw::Future<std::string> text;
    {
        dw::Worker worker = started();
        const dw::Future<int> nine = worker.async(square, 3);
        const auto sum = worker.async(
            [](const dw::Call& call, dw::Span<const int> x, auto start) {
                return std::accumulate(x.begin(), x.end(), start) + int(call.rank());
            },
            dw::in(data), nine);
        text = worker.async([prefix = std::string(40, '=')](int a, int b) { return prefix + std::to_string(a * b); }, sum, sum);
        worker.submit([](const std::string& all, size_t& to) { to = all.size(); }, text, dw::out(length));
        CHECK(&text.get() == &text.get() && text.is_ready());
        worker.drain();
    }
    CHECK_EQ(length, 43);
    CHECK(dw::Future<std::string>(text).get() == std::string(40, '=') + "225");
    CHECK_EQ(text.get().size(), 43);
}

TYPED_CASE(plain_values_cross_processes) {
    struct Origin {
        int pid;
        double value;
    };
    dw::Worker worker = started();
    const dw::Options there(type);
    const auto first = worker.async(there, [](double x) { return Origin{getpid(), x}; }, 1.5);
    const auto second = worker.async([](const Origin& from) { return from.value * 2; }, first);
    const auto third = worker.async(there, [](Origin a, double b) { return a.value + b; }, first, second);
    CHECK(third.get() == 4.5);
    CHECK_EQ(first.get().pid == getpid(), type == test::THREAD);
    worker.async(dw::Options(type).group(2), [](double) {}, third).get();
}

TYPED_CASE(vectors_and_strings_cross_processes) {
    dw::Future<std::vector<double>> kept;
    {
        dw::Worker worker = started();
        const dw::Options there(type);
        const auto sum = [](const auto& all) { return std::accumulate(all.begin(), all.end(), 0.0); };
        for (const size_t count : {0, 3, 300000}) {
            const auto ones = worker.async(there, [](size_t n) { return std::vector<double>(n, 1); }, count);
            const auto twos = worker.async([count] { return std::vector<double>(count, 2); });
            kept = worker.async(there, [](std::vector<double> a, const std::vector<double>& b) { return a.insert(a.end(), b.begin(), b.end()), a; }, ones, twos);
            const auto text = worker.async(there, [](double x) { return std::to_string(long(x)) + '\0'; }, worker.async(sum, kept));
            CHECK(worker.async(there, sum, kept).get() == 3.0 * double(count));
            CHECK(worker.async(there, [](const std::string& it) { return it + it; }, text).get() == text.get() + std::to_string(3 * count) + '\0');
            CHECK(ones.get() == std::vector<double>(count, 1) && &ones.get() == &ones.get());
        }
        const auto failed = worker.async(there, []() -> std::wstring { throw std::runtime_error("no luck"); });
        CHECK_THROWS(DIST_TASK_FAILED, "no luck", worker.async(there, [](const std::wstring&) {}, failed), worker.drain());
        CHECK_THROWS(DIST_TASK_FAILED, "no luck", failed.get());
        kept = worker.async(there, [] { return std::vector<double>(1000, 4); });
        worker.drain();
        CHECK_EQ(worker.counters().results, type == test::THREAD ? 0 : 2);
    }
    CHECK(std::move(kept).get() == std::vector<double>(1000, 4));
}

TYPED_CASE(a_failure_outlasts_a_drain) {
    dw::Worker worker = started();
    const dw::Options there(type);
    const auto fail = []() -> int { throw std::runtime_error("no luck"); };
    const auto failed = worker.async(there, fail);
    const auto early = worker.async(there, square, failed);
    CHECK_THROWS(DIST_CANCELLED, "no luck", early.get());
    CHECK_THROWS(DIST_TASK_FAILED, "no luck", worker.drain());
    CHECK(failed.is_ready());
    CHECK_THROWS(DIST_TASK_FAILED, "no luck", failed.get());
    CHECK_THROWS(DIST_CANCELLED, "no luck", early.get());
    CHECK_THROWS(DIST_CANCELLED, "no luck", worker.async(there, square, failed).get());

    // The heap gives the bytes of a failed future to others, which must not inherit the failure.
    for (int i = 0; i < 20; i++) CHECK_THROWS(DIST_TASK_FAILED, "no luck", worker.async(there, fail).get());
    std::vector<std::vector<char>> blocks;
    for (size_t bytes = 8; bytes < 200; bytes += 2) {
        worker.wait(worker.submit([](auto) {}, dw::in(blocks.emplace_back(bytes))));
    }
}

CASE(a_value_lives_while_something_needs_it) {
    test::Gate gate;
    dw::Worker worker = started();
    auto token = std::make_shared<int>(5);
    const std::weak_ptr<int> watch = token;
    auto source = worker.async([token = std::move(token)]() mutable { return std::move(token); });
    auto reader = worker.async([&](const std::shared_ptr<int>& it) { return gate.pass(), *it; }, source);
    source = {};
    gate.await();
    CHECK(!reader.is_ready() && !reader.wait_for(2ms) && !watch.expired());
    gate.open();
    CHECK_EQ(std::move(reader).get(), 5);
    CHECK(watch.expired() && !reader.valid());

    auto unique = worker.async([] { return std::make_unique<int>(6); });
    CHECK_REFUSED("cannot be copied", dw::Future<std::unique_ptr<int>>(unique).get());
    CHECK_EQ(*std::move(unique).get(), 6);
}

static long fibonacci(dw::Worker& worker, int n) {
    if (n < 2) return n;
    const auto left = worker.async([&worker, n] { return fibonacci(worker, n - 1); });
    const auto right = worker.async([&worker, n] { return fibonacci(worker, n - 2); });
    return worker.async(std::plus<long>(), left, right).get();
}

CASE(tasks_make_and_await_futures) {
    dw::Worker worker = started(dw::Config().threads(2));
    std::vector<dw::Future<long>> parts;
    for (int n = 0; n < 14; n++) parts.push_back(worker.async([&worker, n] { return fibonacci(worker, n); }));
    const auto add = [parts] {
        long sum = 0;
        for (const auto& part : parts) sum += part.get();
        return sum;
    };
    CHECK_EQ(worker.async(dw::on_thread().after(parts), add).get(), 609);
}

CASE(a_long_chain_is_cancelled_and_freed) {
    dw::Worker worker = started(dw::Config().threads(2).window(200000));
    for (const bool succeeds : {true, false}) {
        dw::Event start = worker.event();
        auto last = worker.async(dw::on_thread().after(start.id()), [] { return 0; });
        for (int i = 0; i < 100000; i++) last = worker.async([](int x) { return x + 1; }, last);
        if (succeeds) {
            start.complete();
            CHECK_EQ(last.get(), 100000);
        } else {
            start.fail("called off");
            CHECK_THROWS(DIST_CANCELLED, "called off", last.get());
        }
    }
}

CASE(options_apply) {
    std::atomic<int> attempts{0}, callbacks{0};
    dw::Worker worker = started();
    const auto options = dw::on_thread().retries(2).on_complete([&](dw::TaskId, const dw::Error* error) { callbacks += !error; });
    const auto third_time = [&] {
        if (++attempts < 3) throw std::runtime_error("not yet");
        return std::string("lucky");
    };
    CHECK(worker.async(options, third_time).get() == "lucky");
    CHECK_EQ(callbacks, 1);

    dw::Event never = worker.event();
    const auto held = worker.async(dw::on_thread().after(never.id()), square, 1);
    worker.cancel(held.id());
    CHECK_THROWS(DIST_CANCELLED, "cancelled", held.get());
}

CASE(misuse_is_refused) {
    dw::Worker worker = started(), other = started(dw::Config());
    const auto texts = worker.async([] { return std::vector<std::string>(); });
    CHECK_REFUSED("empty", dw::Future<int>().get());
    CHECK_REFUSED("empty", worker.async(square, dw::Future<int>()));
    CHECK_REFUSED("another worker's", worker.async(square, other.async(square, 1)));
    CHECK_REFUSED("trivially copyable", worker.async(dw::on_sub(), [] { return std::vector<std::string>(); }));
    CHECK_REFUSED("trivially copyable", worker.async(dw::on_sub(), [](const std::vector<std::string>&) {}, texts));
    CHECK_REFUSED("a group cannot return", worker.async(dw::on_thread().group(2), square, 1));
    CHECK_REFUSED("no future", static_cast<void>(worker.capture([&] { worker.async(square, 1); })));
}
