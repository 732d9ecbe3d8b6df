// What every benchmark program shares: its command line, the clock and its output.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

/// A command line: `CASE [MODE] [key=value ...]`.
class Options {
public:
    Options(int argc, char **argv, const char *usage);

    std::string name;
    /// Empty if none was given.
    std::string mode;

    double number(const std::string &key, double otherwise);
    /// A whole number of at least `least`.
    size_t count(const std::string &key, size_t otherwise, size_t least = 1);
    /// Fails if a key has not been asked for, so that a misspelt one cannot pass for a result.
    void refuse_unread() const;
    [[noreturn]] void refuse(const std::string &why) const;

private:
    std::map<std::string, double> unread_, values_;
    const char *usage_;
};

[[noreturn]] void fail(const std::string &why);
/// Fails unless a result is the right one.
void expect(uint64_t found, uint64_t expected);
/// Prints one line of the result: `key value`.
void report(const char *key, double value);

/// Nanoseconds on a clock that all processes share.
uint64_t now_ns();
double median(std::vector<double> values);
/// The CPUs that this process may use.
std::vector<int> allowed_cpus();
/// Zeroed pages that live until exit. Forked children see writes to them if `shared`.
void *map_memory(size_t bytes, bool shared);
double peak_rss_mib();

/// The median time per task of `samples` calls of `run`, after one more as a warm-up.
template <class Body>
double time_per_task(size_t samples, size_t tasks, Body run) {
    run();
    std::vector<double> times(samples);
    for (double &time : times) {
        const uint64_t start = now_ns();
        run();
        time = double(now_ns() - start) / double(tasks);
    }
    return median(times);
}
