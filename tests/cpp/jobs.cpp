// Jobs, and what the ends of objects do with unfinished work.
#include <thread>

#include "common.hpp"

namespace {

const auto fails = []() -> int { throw std::runtime_error("boom"); };
const auto until_stopped = [](const dw::Call& call) { EVENTUALLY(call.should_stop()); };

}  // namespace

CASE(each_client_gets_its_own_outcome) {
    dw::Worker worker = started();
    const auto client = [&](int id) {
        for (int request = id; request < 300; request++) {
            int first = 0, second = 0;
            dw::Job job = worker.job("request");
            worker.submit(dw::on_sub().job(job), [](int& to, int value) {
                if (value % 4 == 1) throw std::runtime_error("boom");
                to = value;
            }, dw::out(first), request);
            worker.submit(dw::on_thread().job(job), [](const int& from, int& to) { to = from + 1; }, dw::in(first), dw::out(second));
            if (request % 4 == 1) {
                CHECK_THROWS(DIST_TASK_FAILED, "job 'request'", job.wait());
            } else {
                job.wait();
                CHECK_EQ(second, request + 1);
            }
        }
    };
    std::thread others[] = {std::thread(client, 1), std::thread(client, 2)};
    client(0);
    for (std::thread& other : others) other.join();
    worker.drain();
}

CASE(a_job_holds_launches_and_events_and_can_be_cancelled) {
    dw::Worker worker = started();
    dw::Job job = worker.job(), moved;
    const dw::Graph graph = worker.capture([&] { worker.submit(until_stopped); });
    graph.launch(dw::Options().job(job));
    dw::Event event = worker.event(dw::Options().job(job));
    bool is_told = false;
    event.on_stop([&] { is_told = true; });
    CHECK(!job.wait_for(5ms) && !event.should_stop());
    moved = std::move(job);
    CHECK_REFUSED("moved from", dw::Options().job(job));
    moved.cancel();
    CHECK(is_told && event.should_stop() && !moved.wait_for(5ms));
    event.complete();
    CHECK_THROWS(DIST_CANCELLED, "cancelled", moved.wait());
}

CASE(the_end_of_a_job_waits_and_cancels_only_under_an_exception) {
    dw::Worker worker = started();
    int x = 0;
    {
        dw::Job job = worker.job();
        worker.submit(dw::Options().job(job), [&] { test::sleep_ms(50), x = 1; });
    }
    CHECK_EQ(x, 1);
    try {
        dw::Job job = worker.job();
        worker.submit(dw::Options().job(job), until_stopped);
        throw 0;
    } catch (int) {
    }
    CHECK_EQ(worker.counters().cancelled, 1);
    // It reports nothing, so it does not handle a failure for the task that it is in.
    worker.submit([&] {
        dw::Job job = worker.job();
        worker.async(dw::Options().job(job), fails);
    });
    CHECK_THROWS(DIST_TASK_FAILED, "boom", worker.drain());
}

CASE(the_end_of_a_worker_finishes_its_tasks_unless_an_exception_unwinds) {
    int done = 0;
    {
        dw::Worker worker = started(mixed().grace(10ms));
        for (int i = 0; i < 4; i++) worker.submit(dw::on_sub(), [](int& count) { test::sleep_ms(100), count++; }, dw::inout(done));
    }
    CHECK_EQ(done, 4);
    try {
        dw::Worker worker = started(mixed().grace(100ms));
        worker.submit(until_stopped);
        throw 0;
    } catch (int) {
    }
    dw::Event never;
    dw::Worker worker = started(mixed().grace(10ms));
    never = worker.event(dw::inout(done));
}

CASE(a_parent_handles_a_failure_by_catching_it_and_not_by_asking_if_it_is_ready) {
    dw::Worker worker = started();
    for (bool catches : {true, false}) {
        const dw::TaskId parent = worker.submit([&] {
            const dw::Future<int> future = worker.async(fails);
            CHECK(future.wait_for(20s) && future.is_ready());
            if (catches) CHECK_THROWS(DIST_TASK_FAILED, "boom", future.get());
        });
        if (catches) worker.wait(parent);
        else CHECK_THROWS(DIST_TASK_FAILED, "boom", worker.wait(parent));
    }
}
