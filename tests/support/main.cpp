// Runs the case that the argument names, or lists them all.
#include <thread>

#include "leaks.hpp"

#if __has_include(<valgrind/valgrind.h>)
#include <pthread.h>
#include <valgrind/valgrind.h>

// Under valgrind a fork is checked for bad accesses, but not for leaks: it has lost what the other
// threads held.
#ifdef VALGRIND_CLO_CHANGE
__attribute__((constructor)) static void let_forks_leak() {
    if (RUNNING_ON_VALGRIND) pthread_atfork(nullptr, nullptr, [] { VALGRIND_CLO_CHANGE("--leak-check=no"); });
}
#endif
#endif

int main(int argc, char **argv) {
    for (const test::Case *entry = test::Case::first; entry; entry = entry->next) {
        const char *slash = std::strrchr(entry->file, '/');
        const char *topic = slash ? slash + 1 : entry->file;
        char name[256];
        std::snprintf(name, sizeof name, "%.*s.%s%s", int(std::strcspn(topic, ".")), topic, entry->name, entry->suffix);
        if (argc < 2) {
            std::puts(name);
        } else if (std::strcmp(name, argv[1]) == 0) {
            // Cases crash children on purpose, and a core file would hold the whole arena.
            const rlimit no_core = {0, 0};
            setrlimit(RLIMIT_CORE, &no_core);
            test::name = argv[1];
            test::mark_descendants();
#ifdef __SANITIZE_THREAD__
            // The sanitizer starts a thread of its own along with the program's first.
            std::thread([] {}).join();
#endif
            const test::Footprint before;
            entry->body(entry->type);
            if (test::check_leaks) before.check_nothing_left();
            return 0;
        }
    }
    if (argc < 2) return 0;
    std::fprintf(stderr, "no case is called %s\n", argv[1]);
    return 2;
}
