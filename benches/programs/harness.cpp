#include "harness.hpp"

#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <fstream>

Options::Options(int argc, char **argv, const char *usage) : usage_(usage) {
    if (argc < 2 || argv[1][0] == '-') refuse("name a case");
    name = argv[1];
    for (int i = 2; i < argc; i++) {
        const std::string word = argv[i];
        const size_t equals = word.find('=');
        if (equals == std::string::npos) {
            if (i != 2) refuse("expected key=value, not " + word);
            mode = word;
            continue;
        }
        const char *digits = argv[i] + equals + 1;
        char *end;
        const double value = std::strtod(digits, &end);
        if (end == digits || *end || !(value >= 0 && value <= 1e12))
            refuse(word + ": expected a number from 0 to 1e12");
        values_[word.substr(0, equals)] = value;
    }
    unread_ = values_;
}

double Options::number(const std::string &key, double otherwise) {
    unread_.erase(key);
    const auto found = values_.find(key);
    return found == values_.end() ? otherwise : found->second;
}

size_t Options::count(const std::string &key, size_t otherwise, size_t least) {
    const double value = number(key, double(otherwise));
    if (value != std::floor(value) || value < double(least))
        refuse(key + " must be a whole number of at least " + std::to_string(least));
    return size_t(value);
}

void Options::refuse_unread() const {
    if (!unread_.empty()) refuse(name + " has no option " + unread_.begin()->first);
}

void Options::refuse(const std::string &why) const { fail(why + "\n" + usage_); }

void fail(const std::string &why) {
    std::fprintf(stderr, "%s\n", why.c_str());
    // Runtimes may still have threads at work, so their exit handlers must not run.
    std::_Exit(1);
}

void expect(uint64_t found, uint64_t expected) {
    if (found != expected)
        fail("the result is " + std::to_string(found) + ", not " + std::to_string(expected));
}

void report(const char *key, double value) {
    std::printf("%s %.6g\n", key, value);
    std::fflush(stdout);
}

uint64_t now_ns() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return uint64_t(time.tv_sec) * 1'000'000'000 + uint64_t(time.tv_nsec);
}

double median(std::vector<double> values) {
    std::sort(values.begin(), values.end());
    return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

std::vector<int> allowed_cpus() {
    cpu_set_t set;
    if (sched_getaffinity(0, sizeof set, &set)) fail("sched_getaffinity failed");
    std::vector<int> cpus;
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &set)) cpus.push_back(cpu);
    return cpus;
}

void *map_memory(size_t bytes, bool shared) {
    const int flags = MAP_ANONYMOUS | (shared ? MAP_SHARED : MAP_PRIVATE);
    void *memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (memory == MAP_FAILED) fail("cannot map " + std::to_string(bytes) + " bytes");
    return memory;
}

double peak_rss_mib() {
    // Not getrusage: its peak survives exec, so it would be that of whoever started this program.
    std::ifstream status("/proc/self/status");
    for (std::string line; std::getline(status, line);)
        if (line.rfind("VmHWM:", 0) == 0) return std::stod(line.substr(6)) / 1024;
    fail("/proc/self/status has no VmHWM");
}
