// What a task throws, as those who wait for it catch it.
#include <future>
#include <thread>

#include "common.hpp"

namespace {

struct Located {
    int line;
};

/// `Located` does not lie at the start of the object, so a handler for that needs another address.
struct ParseError : std::domain_error, Located {
    explicit ParseError(int at, std::shared_ptr<void> kept = nullptr)
        : domain_error("bad token"), Located{at}, kept(std::move(kept)) {}
    std::shared_ptr<void> kept;
};

void parse(int line) { throw ParseError(line); }

/// The line of the `ParseError` that `report` throws; -1 if it throws an `Error` that is nothing else.
template <class Report>
int line_from(Report report) {
    try {
        report();
    } catch (const std::out_of_range&) {
        FAIL("an unrelated class has matched");
    } catch (const char*) {
        FAIL("a pointer has matched");
    } catch (const Located& error) {
        return error.line;
    } catch (const dw::Error& error) {
        CHECK(!error.cause());
        return -1;
    }
    FAIL("no exception");
}

}  // namespace

CASE(every_report_keeps_the_type) {
    auto worker = started();
    const dw::TaskId task = worker.submit(parse, 1);
    CHECK_EQ(line_from([&] { worker.wait(task); }), 1);
    CHECK_EQ(line_from([&] { (void)worker.poll(task); }), 1);
    CHECK_EQ(line_from([&] { worker.drain(); }), 1);

    worker.submit(parse, 2);
    worker.submit(parse, 3);
    CHECK_EQ(line_from([&] { worker.drain(); }), 2);
    CHECK_EQ(line_from([&] { (void)worker.wait_for(task, 1s); }), 1);

    dw::Job job = worker.job("named");
    worker.submit(dw::on_thread().job(job).group(2), parse, 4);
    CHECK_EQ(line_from([&] { job.wait(); }), 4);

    const dw::Graph graph = worker.capture([&] { worker.submit(parse, 5); });
    CHECK_EQ(line_from([&] { worker.wait(graph.launch()); }), 5);
    CHECK_EQ(line_from([&] { worker.wait(worker.submit([&] { worker.submit(parse, 6); })); }), 6);
    CHECK_EQ(line_from([&] { worker.async([&] { worker.async(parse, 7).get(); }).get(); }), 7);
    CHECK_EQ(line_from([&] { worker.wait(worker.submit(worker.define("parse", parse), 8)); }), 8);
    CHECK_EQ(line_from([&] { worker.wait(worker.parallel_for(100, parse, 11)); }), 11);

    int told = 0;
    const auto tell = [&](dw::TaskId, const dw::Error* error) {
        told = line_from([&] { std::rethrow_exception(error->cause()); });
    };
    CHECK_THROWS(DIST_TASK_FAILED, "", worker.wait(worker.submit(dw::on_thread().on_complete(tell), parse, 9)));
    CHECK_EQ(told, 9);

    const dw::Future<void> future = worker.async(parse, 10);
    worker = dw::Worker();
    CHECK_EQ(line_from([&] { future.get(); }), 10);
    CHECK_EQ(line_from([&] { std::async([&] { future.get(); }).get(); }), 10);
}

CASE(it_is_an_error_too) {
    auto worker = started();
    const dw::TaskId task = worker.submit(parse, 1);
    CHECK_THROWS(DIST_TASK_FAILED, "bad token", worker.wait(task));
    try {
        worker.wait(task);
    } catch (const std::exception& error) {
        CHECK(dynamic_cast<const dw::Error*>(&error));
    }
    try {
        worker.wait(task);
    } catch (const std::logic_error& error) {
        CHECK(typeid(error) == typeid(ParseError) && std::strcmp(error.what(), "bad token") == 0);
    }
}

CASE(one_of_no_class_is_only_the_cause) {
    auto worker = started();
    try {
        try {
            worker.wait(worker.submit([] { throw 42; }));
        } catch (const dw::Error& error) {
            std::rethrow_exception(error.cause());
        }
        FAIL("no exception");
    } catch (int thrown) {
        CHECK_EQ(thrown, 42);
    }
}

CASE(other_failures_do_not_take_it_over) {
    auto worker = started();
    const dw::TaskId task = worker.submit(parse, 1), dependant = worker.submit(dw::on_thread().after(task), [] {});
    CHECK_EQ(line_from([&] { worker.wait(task); }), 1);
    CHECK_EQ(line_from([&] { worker.wait(dependant); }), -1);
    CHECK_EQ(line_from([&] { worker.wait(worker.submit(dw::on_sub(), parse, 2)); }), -1);

    int attempts = 0;
    const auto twice = [&] { parse(++attempts); };
    CHECK_EQ(line_from([&] { worker.wait(worker.submit(dw::on_thread().retries(1), twice)); }), 2);
}

CASE(each_client_catches_its_own) {
    auto worker = started();
    const auto client = [&](int first) {
        for (int line = first; line < 2000; line += 4) {
            dw::Job job = worker.job();
            worker.submit(dw::on_thread().job(job), parse, line);
            CHECK_EQ(line_from([&] { job.wait(); }), line);
        }
    };
    std::thread clients[] = {std::thread(client, 0), std::thread(client, 1), std::thread(client, 2), std::thread(client, 3)};
    for (std::thread& thread : clients) thread.join();
}

CASE(it_is_destroyed_with_the_worker_and_may_use_that) {
    std::weak_ptr<void> watched;
    auto worker = started();
    worker.submit([&] {
        const auto buffer = std::make_shared<dw::Buffer<int>>(worker.alloc<int>(10));
        watched = buffer;
        throw ParseError(1, buffer);
    });
    CHECK_EQ(line_from([&] { worker.drain(); }), 1);
    worker = dw::Worker();
    CHECK(watched.expired());
}

CASE(it_is_destroyed_once_its_outcome_has_expired) {
    static const auto token = std::make_shared<int>();
    auto worker = started();
    // As the wrapper does, but without the time that unwinding takes.
    const auto fail = [](const DistCall* call) {
        const auto release = [](void* copy) { delete static_cast<std::shared_ptr<int>*>(copy); };
        return dist_call_fail_with(call, "no", 1, new std::shared_ptr<int>(token), release);
    };
    DistTask task = dw::on_thread().get();
    CHECK_OK(dist_worker_register(worker.get(), "fail", fail, nullptr, &task.callable_id));
    constexpr int batch = 1024, total = 5 * DIST_MAX_OUTCOME_AGE;
    for (int i = 0; i < total / batch; i++) {
        for (int k = 0; k < batch; k++) CHECK_OK(dist_worker_submit(worker.get(), &task, nullptr));
        CHECK_EQ(line_from([&] { worker.drain(); }), -1);  // Its exceptions are of another kind.
    }
    CHECK(token.use_count() <= 4 * DIST_MAX_OUTCOME_AGE);
}
