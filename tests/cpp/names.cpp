// One-off tasks are named by their source lines.
#include <fstream>
#include <sstream>

#include "common.hpp"

namespace {

const auto fails = [](auto...) { throw std::runtime_error("no"); };

std::string at(int line) { return "names.cpp:" + std::to_string(line); }

std::string trace_of(dw::Worker& worker) {
    const std::string path = "names-" + std::to_string(getpid()) + ".json";
    worker.trace_stop();
    worker.trace_write(DIST_TRACE_CHROME, path);
    std::stringstream text;
    text << std::ifstream(path).rdbuf();
    unlink(path.c_str());
    return text.str();
}

}  // namespace

/// The statement, which is on one line, throws the failure of a task that is named after that.
#define CHECK_NAMED(...) CHECK_THROWS(DIST_TASK_FAILED, ("'" + at(__LINE__) + "'").c_str(), __VA_ARGS__)

TYPED_CASE(in_errors) {
    auto worker = started();
    const dw::Options there(type);
    for (int round = 0; round < 2; round++) {
        CHECK_NAMED(worker.wait(worker.submit(there, fails)));
        CHECK_NAMED(worker.wait(worker.submit(there, fails)));
        CHECK_NAMED(worker.async(there, fails, 1).get());
        const auto one = worker.async([] { return 1; });
        CHECK_NAMED(worker.wait(worker.submit(there, fails, one)));
        CHECK_NAMED(worker.wait(worker.capture([&] { worker.submit(there, fails); }).launch()));
    }
}

CASE(without_options) {
    auto worker = started();
    CHECK_NAMED(worker.wait(worker.submit(fails)));
    CHECK_NAMED(worker.wait(worker.submit({}, fails)));
    CHECK_NAMED(worker.wait(worker.submit(fails, 1, 2, 3, 4, 5, 6, 7, "eight")));
    CHECK_NAMED(worker.async(fails, 1, 2).get());
    CHECK_NAMED(worker.wait(worker.submit(dw::on_thread(), fails, 1, 2, 3, 4, 5, 6, 7, 8, 9)));
    CHECK_THROWS(DIST_TASK_FAILED, "'lambda'", worker.wait(worker.submit(fails, 1, 2, 3, 4, 5, 6, 7, 8, "nine")));
    CHECK_EQ(worker.async([](auto... x) { return (x + ...); }, 1, 2, 3, 4, 5, 6, 7, 8, 9).get(), 45);
}

CASE(of_loops) {
    auto worker = started();
    CHECK_NAMED(worker.wait(worker.parallel_for(10, fails)));
    CHECK_NAMED(worker.wait(worker.parallel_for({2, 10}, fails, 1)));
    CHECK_NAMED(worker.wait(worker.parallel_for(dw::Range(2, 10, 4), fails)));
    CHECK_NAMED(worker.wait(worker.parallel_for(dw::on_sub(), 10, fails)));
}

TYPED_CASE(in_dumps_and_traces) {
    auto worker = started();
    worker.trace_start();
    dw::Event gate = worker.event();
    const std::string name = (worker.submit(dw::Options(type).after(gate.id()), [] {}), at(__LINE__));
    CHECK_CONTAINS(worker.dump().c_str(), name.c_str());
    gate.complete();
    worker.drain();
    CHECK_CONTAINS(trace_of(worker).c_str(), name.c_str());
}

CASE(on_hosts) {
    dw::Worker worker(dw::Config().level(4).hosts(2).threads(1).sub_workers(1));
    // The host numbers its own lines, so one line has an id there and another id here.
    const auto both = [&worker] { CHECK_NAMED(worker.wait(worker.submit(dw::on_sub(), fails))); };
    std::string inner;
    const auto nest = (inner = at(__LINE__), worker.define("nest", [&worker] { worker.submit([] {}); }));
    const auto orchestrate = worker.define("orchestrate", both);
    worker.init();
    worker.trace_start();
    const std::string name = (worker.submit(dw::on_sub().host(1), [] {}), at(__LINE__));
    for (uint32_t host : {0, 1}) {
        CHECK_NAMED(worker.wait(worker.submit(dw::on_thread().host(host), fails)));
        both();
        worker.wait(worker.submit(dw::on_dist().host(host), orchestrate));
        worker.wait(worker.submit(dw::on_dist().host(host), nest));
    }
    const std::string trace = trace_of(worker);
    CHECK_CONTAINS(trace.c_str(), name.c_str());
    CHECK_CONTAINS(trace.c_str(), inner.c_str());
    CHECK(trace.find("lambda") == std::string::npos && trace.find("no callable") == std::string::npos);
}

CASE(a_line_is_registered_once_however_many_there_are) {
    auto worker = started();
    const char *file = "a/b.c", same_name[] = "other/b.c";
    for (const char* path : {file, file, +same_name}) {
        for (uint32_t line = 1; line <= 5000; line++) {
            int32_t id = -1;
            CHECK_OK(dist_worker_callable_at(worker.get(), 0, path, line, &id));
            CHECK_EQ(id, line);
        }
    }
    int32_t id = 0;
    CHECK_ERROR(dist_worker_callable_at(worker.get(), 9999, file, 1, &id), DIST_INVALID_ARGUMENT, "never registered");
    CHECK_ERROR(dist_worker_callable_at(worker.get(), 0, nullptr, 1, &id), DIST_INVALID_ARGUMENT, "`file` is NULL");
}
