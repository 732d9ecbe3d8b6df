// The memory that a server uses, as Linux counts it.
#pragma once

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>

/// The resident bytes of a process and all its descendants. A page that they share counts once.
inline size_t memory_with_children(int pid = getpid()) {
    const std::filesystem::path process = "/proc/" + std::to_string(pid);
    size_t kib = 0;
    std::ifstream summary(process / "smaps_rollup");
    for (std::string word; summary >> word;) {
        if (word == "Pss:") summary >> kib;
    }
    size_t bytes = kib * 1024;
    std::error_code has_ended;
    for (std::filesystem::directory_iterator thread(process / "task", has_ended); thread != end(thread);
         thread.increment(has_ended)) {
        std::ifstream children(thread->path() / "children");
        for (int child; children >> child;) bytes += memory_with_children(child);
    }
    return bytes;
}
