// A library that plugins.cpp loads, before or after `init`.
#include <distworker/distworker.hpp>

extern "C" void add_one(int& x) { x++; }

extern "C" void submit_lambda(distworker::Worker& worker, const distworker::Options& options, int& x) {
    worker.submit(options, [](int& to) { to += 10; }, distworker::inout(x));
}
