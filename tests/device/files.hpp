// Files for the device tests.
#pragma once

#include <string>

#include "leaks.hpp"

namespace test {

inline std::string read_file(const std::string &path) {
    std::string text;
    FILE *file = std::fopen(path.c_str(), "rb");
    CHECK(file);
    char piece[4096];
    while (size_t count = std::fread(piece, 1, sizeof piece, file)) text.append(piece, count);
    std::fclose(file);
    return text;
}

/// A path in a directory of this case's own, which goes when the case has passed.
inline std::string scratch(const std::string &name = "") {
    static char directory[] = "/tmp/distworker test-XXXXXX";
    static const bool is_made = mkdtemp(directory) && !std::atexit([] {
        DIR *list = opendir(directory);
        while (dirent *entry = readdir(list)) unlinkat(dirfd(list), entry->d_name, 0);
        rmdir(directory);
    });
    CHECK(is_made);
    return directory + ("/" + name);
}

inline std::string write_file(const std::string &name, const std::string &content) {
    FILE *file = std::fopen(scratch(name).c_str(), "wb");
    CHECK(file && std::fwrite(content.data(), 1, content.size(), file) == content.size() && std::fclose(file) == 0);
    return scratch(name);
}

/// The CPU device lasts as long as the process. Nothing must be left of it after that: see
/// the case `the_chips_end_with_the_process`.
inline const bool ignores_leaks = (check_leaks = false, true);

}  // namespace test
