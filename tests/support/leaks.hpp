// What a process holds, as /proc tells it, to show that a worker leaves nothing behind.
#pragma once

#include <dirent.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <cerrno>

#include "gate.hpp"

namespace test {

/// Calls `visit` with each number that names an entry of the directory, and counts the trues.
template <class Visit>
int count_entries(const char *path, Visit visit) {
    DIR *dir = opendir(path);
    if (!dir) return 0;
    int count = 0;
    while (dirent *entry = readdir(dir))
        if (entry->d_name[0] >= '0' && entry->d_name[0] <= '9') count += visit(std::atoi(entry->d_name));
    closedir(dir);
    return count;
}

inline int count_descriptors() { return count_entries("/proc/self/fd", [](int) { return true; }) - 1; }
inline int count_threads() { return count_entries("/proc/self/task", [](int) { return true; }); }

inline int count_memfd_mappings() {
    FILE *maps = std::fopen("/proc/self/maps", "r");
    CHECK(maps);
    int count = 0;
    for (char line[1024]; std::fgets(line, sizeof line, maps);) count += std::strstr(line, "memfd:") != nullptr;
    std::fclose(maps);
    return count;
}

/// The letter that `ps` shows, or 0 if there is no such process.
inline char process_state(int pid) {
    char text[512];
    std::snprintf(text, sizeof text, "/proc/%d/stat", pid);
    FILE *file = std::fopen(text, "r");
    if (!file) return 0;
    const char *name_end = std::fgets(text, sizeof text, file) ? std::strrchr(text, ')') : nullptr;
    std::fclose(file);
    return name_end ? name_end[2] : 0;
}

inline bool is_alive(int pid) {
    char state = process_state(pid);
    return state != 0 && state != 'Z' && state != 'X';
}

/// Linux ignores RLIMIT_LOCKS, but hands it down through fork and exec. So a value of our own
/// marks every descendant, even an orphan in another session, and changes nothing for the library.
inline void mark_descendants() {
    if (std::getenv("DISTWORKER_TEST_BOARD")) return;  // a rank keeps the mark of its launcher
    rlimit limit;
    CHECK_EQ(getrlimit(RLIMIT_LOCKS, &limit), 0);
    limit.rlim_cur = rlim_t(now_ms()) << 22 | rlim_t(getpid());
    CHECK_EQ(setrlimit(RLIMIT_LOCKS, &limit), 0);
}

/// Calls `visit` with each live process that descends from this case, and counts them.
template <class Visit>
int each_descendant(Visit visit) {
    rlimit ours;
    CHECK_EQ(getrlimit(RLIMIT_LOCKS, &ours), 0);
    return count_entries("/proc", [&](int pid) {
        rlimit theirs;
        bool found = pid != getpid() && prlimit(pid, RLIMIT_LOCKS, nullptr, &theirs) == 0 &&
                     theirs.rlim_cur == ours.rlim_cur && is_alive(pid);
        if (found) visit(pid);
        return found;
    });
}

inline int count_descendants() { return each_descendant([](int) {}); }

/// Whether this process has a child, a zombie included.
inline bool has_child() {
    siginfo_t info;
    return waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT | __WALL) == 0 || errno != ECHILD;
}

/// What the process holds now. main.cpp takes one before each case and checks it afterwards.
struct Footprint {
    int descriptors = count_descriptors(), threads = count_threads(), mappings = count_memfd_mappings();

    void check_nothing_left() const {
        CHECK(!has_child());
        CHECK_EQ(count_descriptors(), descriptors);
        CHECK_EQ(count_memfd_mappings(), mappings);
        // A joined thread and a killed orphan each stay in /proc for a moment.
        EVENTUALLY(count_threads() <= threads);
        EVENTUALLY(count_descendants() == 0);
    }
};

/// Cleared by a case that leaves something behind on purpose.
inline bool check_leaks = true;

}  // namespace test
