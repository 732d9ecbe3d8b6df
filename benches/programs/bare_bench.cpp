// The limits: a cache line, a ring, and the graphs in a plain loop.
#include <cstdio>

#include "bare.hpp"
#include "cholesky.hpp"
#include "runtime.hpp"

int main(int argc, char **argv) {
    Options options(
        argc, argv,
        "usage:   bare_bench line [trips=] | ring [messages=] | openblas | GRAPH\n" GRAPH_USAGE);
    if (!options.mode.empty()) options.refuse("no mode is called " + options.mode);
    if (options.name == "line") {
        const size_t trips = options.count("trips", 100'000);
        options.refuse_unread();
        report("line_ns", line_round_trip_ns(trips));
    } else if (options.name == "ring") {
        const size_t messages = options.count("messages", 2'000'000);
        options.refuse_unread();
        report("ns_per_task", ring_message_ns(messages));
    } else if (options.name == "openblas") {
        std::puts(openblas_description().c_str());
    } else {
        Serial serial;
        benchmark_graph(options, serial);
    }
}
