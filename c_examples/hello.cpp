#include <distworker/distworker.hpp>
#include <iostream>
#include <numeric>
#include <vector>

namespace dw = distworker;

int main() try {
    std::vector<double> x(100);
    double sum = 0;

    dw::Worker worker(dw::Config().sub_workers(1));
    worker.init();

    // On a thread.
    worker.submit([](dw::Span<double> v) { std::iota(v.begin(), v.end(), 1.0); }, dw::out(x));

    // In a child process, and after the first task, because it reads what that one writes.
    const auto add = [](dw::Span<const double> v, double& total) {
        total = std::accumulate(v.begin(), v.end(), 0.0);
    };
    worker.submit(dw::on_sub(), add, dw::in(x), dw::out(sum));

    worker.drain();
    std::cout << "1 + ... + 100 = " << sum << '\n';
} catch (const dw::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
