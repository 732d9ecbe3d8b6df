// The host has opened OpenMP regions before init, and the children open their own.
#include <dlfcn.h>

#include <fstream>
#include <sstream>
#include <string>

#include "abuse.hpp"

namespace {

using TeamSize = int (*)(int);

void *load(const std::string &path) {
    void *library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!library) FAIL("%s", dlerror());
    return library;
}

TeamSize team_size_of(void *library) { return reinterpret_cast<TeamSize>(dlsym(library, "team_size")); }

/// Loads a copy of a library in which libgomp has another name, as the tools that pack wheels make.
void *load_renamed(const std::string &path) {
    std::stringstream file;
    file << std::ifstream(path).rdbuf();
    std::string bytes = file.str();
    for (size_t at; (at = bytes.find("libgomp.so.1")) != bytes.npos;) bytes.replace(at, 7, "libcopy");
    const int copy = memfd_create("copy", 0);
    CHECK_EQ(write(copy, bytes.data(), bytes.size()), bytes.size());
    return load("/proc/self/fd/" + std::to_string(copy));
}

Task expecting_team(TeamSize team_size, int threads) {
    return Task(SUB, {}, [=](Call) { CHECK_EQ(team_size(0), threads); });
}

}  // namespace

CASE(every_copy_of_libgomp_works_in_children_and_keeps_its_settings) {
    Host([] {
        void *plugin = load(OPENMP_PLUGIN);
        Dl_info runtime;
        CHECK(dladdr(dlsym(plugin, "omp_get_thread_num"), &runtime));
        if (!std::strstr(runtime.dli_fname, "libgomp")) skip("the compiler's OpenMP runtime is not libgomp");
        load_renamed(runtime.dli_fname);
        const TeamSize original = team_size_of(plugin), renamed = team_size_of(load_renamed(OPENMP_PLUGIN));
        CHECK(original(3) == 3 && renamed(5) == 5);
        Worker w(pool(SUB, 1));
        for (int round = 0; round < 2; round++) {
            CHECK_OK(w.run(expecting_team(original, 3)));
            CHECK_OK(w.run(expecting_team(renamed, 5)));
            check_replaces(w, SUB);
        }
        CHECK(original(0) == 3 && renamed(0) == 5);
    }).succeeds();
}

CASE(init_may_be_called_inside_a_region) {
    Host([] {
        void *plugin = load(OPENMP_PLUGIN);
        static const TeamSize team_size = team_size_of(plugin);
        CHECK_EQ(team_size(3), 3);
        reinterpret_cast<void (*)(void (*)())>(dlsym(plugin, "inside_region"))([] {
            Worker w(pool(SUB, 1));
            CHECK_OK(w.run(expecting_team(team_size, 3)));
        });
    }).succeeds();
}
