// Code that is loaded after `init`, when the children have been forked.
#include <dlfcn.h>

#include "common.hpp"

namespace {

using AddOne = void (*)(int&);
using SubmitLambda = void (*)(dw::Worker&, const dw::Options&, int&);

struct Plugin {
    void* library = dlopen(PLUGIN, RTLD_NOW);
    const AddOne add_one = reinterpret_cast<AddOne>(dlsym(library, "add_one"));
    const SubmitLambda submit_lambda = reinterpret_cast<SubmitLambda>(dlsym(library, "submit_lambda"));

    Plugin() { CHECK(library && add_one && submit_lambda); }
};

void add_hundred(int& x) { x += 100; }

void check_late_code_is_refused(dw::Worker& worker, const dw::Options& there, const Plugin& plugin) {
    int x = 0;
    const auto apply = [](AddOne function, int& to) { function(to); };
    // Each form is accepted first for the program's own function, which has the same type.
    worker.submit(there, add_hundred, dw::inout(x));
    CHECK_REFUSED("loaded after init", worker.submit(there, plugin.add_one, dw::inout(x)));
    worker.async(there, add_hundred, dw::inout(x));
    CHECK_REFUSED("loaded after init", worker.async(there, plugin.add_one, dw::inout(x)));
    worker.submit(there, apply, add_hundred, dw::inout(x));
    CHECK_REFUSED("loaded after init", worker.submit(there, apply, plugin.add_one, dw::inout(x)));
    CHECK_REFUSED("loaded after init", plugin.submit_lambda(worker, there, x));
    worker.drain();
    CHECK_EQ(x, 300);
}

}  // namespace

CHILD_CASE(late_code_is_refused_by_the_workers_that_lack_it) {
    int x = 0;
    auto early = started();
    const Plugin plugin;
    auto late = started();
    for (int round = 1; round <= 2; round++) {
        plugin.submit_lambda(late, dw::Options(type), x);
        late.wait(late.submit(dw::Options(type), plugin.add_one, dw::inout(x)));
        check_late_code_is_refused(early, dw::Options(type), plugin);
        plugin.submit_lambda(early, dw::on_thread(), x);
        early.wait(early.submit(plugin.add_one, dw::inout(x)));
        CHECK_EQ(x, 22 * round);
    }
    CHECK_EQ(early.counters().respawned, 0);
}

CASE(late_code_is_refused_for_the_threads_of_forked_hosts) {
    auto worker = started(dw::Config().level(4).hosts(2).threads(1));
    check_late_code_is_refused(worker, dw::on_thread().host(1), Plugin());
}

CHILD_CASE(a_symbol_is_defined_at_any_time) {
    for (const dw::Config& config : {mixed(), mixed().spawn(), mixed().level(4).hosts(2)}) {
        std::vector<double> x{1, 2};
        auto worker = started(config);
        const auto scale = worker.define_symbol<dw::Span<double>, double>(KERNELS, "scale");
        for (uint32_t index : {0, 1}) worker.submit(dw::Options(type).pin(index), scale, dw::inout(x), 3);
        worker.drain();
        CHECK(x == std::vector<double>{9, 18});
    }
}
