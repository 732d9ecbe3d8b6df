// Cases on several hosts. One that needs ranks starts itself again under mpirun.
#pragma once

#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>

#include <string>

#include "leaks.hpp"
#include "worker.hpp"

namespace test {

/// Memory that the ranks of a case share without the library's knowing, at one address in all.
constexpr uintptr_t BOARD = uintptr_t(1) << 36;
constexpr size_t BOARD_BYTES = 1 << 30;

/// The next zeroed bytes of the board. Ranks get the same if they ask in the same order.
inline void *board(size_t bytes) {
    static size_t used = 0;
    used += (bytes + 63) / 64 * 64;
    CHECK(used <= BOARD_BYTES);
    return reinterpret_cast<void *>(BOARD + BOARD_BYTES - used);
}
template <class T> T *shared(size_t count = 1) { return static_cast<T *>(board(sizeof(T) * count)); }

inline void map_board(int file) {
    void *wanted = reinterpret_cast<void *>(BOARD);
    CHECK(mmap(wanted, BOARD_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED_NOREPLACE | (file < 0 ? MAP_ANONYMOUS : 0), file, 0) == wanted);
}

inline bool is_rank() { return std::getenv("DISTWORKER_TEST_BOARD"); }

inline int rank() {
    const char *text = std::getenv("OMPI_COMM_WORLD_RANK");
    return std::atoi(text ? text : std::getenv("PMI_RANK"));
}

struct MpiRun {
    int status;
    std::string output;
};

/// Runs this case on `ranks` ranks, and gives what came of it.
inline MpiRun launch(int ranks) {
    int file = memfd_create("board", 0);
    CHECK_EQ(ftruncate(file, BOARD_BYTES), 0);
    const std::string self = "/proc/" + std::to_string(getpid());
    char program[4096] = "";
    CHECK(readlink("/proc/self/exe", program, sizeof program - 1) > 0);
    const char *launcher = std::getenv("MPIEXEC");
    const std::string command = ". \"$SETTINGS\"; DISTWORKER_TEST_BOARD=" + self + "/fd/" + std::to_string(file) + " exec " +
                                (launcher ? launcher : "mpirun") + " -n " + std::to_string(ranks) + " \"$PROGRAM\" " + name + " 2>&1";
    setenv("SETTINGS", MPI_SETTINGS, 1);
    setenv("PROGRAM", program, 1);
    FILE *pipe = popen(command.c_str(), "r");
    CHECK(pipe);
    MpiRun job{};
    for (char line[1024]; std::fgets(line, sizeof line, pipe); std::fputs(line, stderr)) job.output += line;
    job.status = pclose(pipe);
    close(file);
    return job;
}

/// True on a rank, which goes on with the case. Otherwise it runs the case on `ranks` ranks.
inline bool on_ranks(int ranks, MpiRun *outcome = nullptr) {
    if (!is_rank()) {
        const MpiRun job = launch(ranks);
        if (outcome) *outcome = job;
        else CHECK_EQ(job.status, 0);
        return false;
    }
    check_leaks = false;  // MPI has threads until the exit; the launcher looks for processes
    map_board(open(std::getenv("DISTWORKER_TEST_BOARD"), O_RDWR | O_CLOEXEC));
    return true;
}

/// For a HOSTS_CASE: true if this process is to go on, as one of the `hosts` ranks or as the parent
/// of that many processes.
inline bool on_hosts(bool are_ranks, int hosts) { return are_ranks ? on_ranks(hosts) : (map_board(-1), true); }

/// `hosts` hosts, each with `threads`, `subs` and `chips`. Ranks other than the first leave in `init`.
inline Config pod(uint32_t hosts, uint32_t threads = 1, uint32_t subs = 0, size_t chips = 0, int level = 4) {
    Config config(threads, subs, chips);
    config.level = level;
    config.num_hosts = is_rank() ? 0 : hosts;
    config.flags = DIST_CONFIG_EXIT_WHEN_SERVED;
    return config;
}

/// Starts the worker. True on a rank other than the first, once that has destroyed its own.
inline bool has_served(DistWorker *worker) {
    const DistStatus status = dist_worker_init(worker);
    if (status != DIST_SERVED) CHECK_OK(status);
    return status == DIST_SERVED;
}

inline Task until_stopped(DistWorkerType type, Gate *gate, std::initializer_list<DistArg> args = {}) {
    return Task(type, args, [gate](Call call) {
        gate->arrived.add();
        while (!dist_call_should_stop(call)) sleep_ms(1);
    });
}

inline size_t resident_bytes(int pid) {
    size_t pages = 0;
    FILE *file = std::fopen(("/proc/" + std::to_string(pid) + "/statm").c_str(), "r");
    CHECK(file && std::fscanf(file, "%*u %zu", &pages) == 1);
    std::fclose(file);
    return pages * getpagesize();
}

inline DistHostInfo info(DistWorker *worker, uint32_t host) {
    auto info = sized<DistHostInfo>();
    CHECK_OK(dist_worker_host_info(worker, host, &info));
    return info;
}

}  // namespace test
