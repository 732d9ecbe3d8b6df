// Named cases and their checks. Each case runs in a process of its own, so a failed check just
// ends the process. The macros that define cases must start a line: cases.cmake looks for them.
#pragma once

#include <distworker/distworker.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace test {

constexpr DistWorkerType THREAD = DIST_WORKER_THREAD, SUB = DIST_WORKER_SUB, CHIP = DIST_WORKER_CHIP,
                         DIST = DIST_WORKER_DIST;

struct Case {
    static inline Case *first = nullptr;
    const char *file, *name, *suffix;
    void (*body)(DistWorkerType);
    DistWorkerType type;
    Case *next;

    Case(const char *file, const char *name, const char *suffix, void (*body)(DistWorkerType), DistWorkerType type)
        : file(file), name(name), suffix(suffix), body(body), type(type), next(first) {
        first = this;
    }
};

/// The name of the running case.
inline const char *name;

/// Printed with any failure: the seed of a property test, for one.
inline char context[256];

/// `_exit`, because other threads may be in the middle of anything.
[[noreturn]] __attribute__((cold, noinline, format(printf, 3, 4))) inline void fail(const char *file, int line,
                                                                                    const char *format, ...) {
    std::fflush(stdout);
    std::fprintf(stderr, "%s:%d: FAILED: ", file, line);
    va_list args;
    va_start(args, format);
    std::vfprintf(stderr, format, args);
    va_end(args);
    std::fprintf(stderr, "\n  dist_last_error: %s\n", dist_last_error());
    if (*context) std::fprintf(stderr, "  in: %s\n", context);
    _exit(1);
}

[[noreturn]] inline void skip(const char *why) {
    std::fflush(stdout);
    std::fprintf(stderr, "SKIPPED: %s\n", why);
    _exit(77);
}

__attribute__((noinline)) inline void check_equal(long long got, long long want, const char *what, const char *file,
                                                  int line) {
    if (got != want) fail(file, line, "%s is %lld, not %lld", what, got, want);
}

__attribute__((noinline)) inline void check_status(int got, int want, const char *what, const char *file, int line) {
    if (got != want) fail(file, line, "%s gave %s, not %s", what, dist_status_name(got), dist_status_name(want));
}

__attribute__((noinline)) inline void check_contains(const char *text, const char *part, const char *file, int line) {
    if (!std::strstr(text, part)) fail(file, line, "\"%s\" is not in \"%s\"", part, text);
}

}  // namespace test

#define TEST_ENTRY_(name, suffix, kind) \
    static ::test::Case entry_##name##_##kind(__FILE__, #name, suffix, case_##name, ::test::kind);
#define TEST_BODY_(name) static void case_##name([[maybe_unused]] DistWorkerType type)

#define CASE(name) TEST_BODY_(name); TEST_ENTRY_(name, "", THREAD) TEST_BODY_(name)
/// A slow case: it gets the ctest label `full`.
#define FULL_CASE(name) CASE(name)
/// Two cases, in which `type` is SUB and CHIP.
#define CHILD_CASE(name) TEST_BODY_(name); TEST_ENTRY_(name, ".sub", SUB) TEST_ENTRY_(name, ".chip", CHIP) TEST_BODY_(name)
/// Three cases, in which `type` is THREAD, SUB and CHIP.
#define TYPED_CASE(name) TEST_BODY_(name); TEST_ENTRY_(name, ".thread", THREAD) CHILD_CASE(name)
/// Two cases, in which the hosts are processes of this machine and `are_ranks`.
#define HOSTS_CASE(name)                                                                       \
    static void hosts_##name(bool are_ranks);                                                  \
    TEST_BODY_(name) { hosts_##name(type == ::test::DIST); }                                   \
    TEST_ENTRY_(name, ".local", THREAD) TEST_ENTRY_(name, ".ranks", DIST) static void hosts_##name(bool are_ranks)

#define FAIL(...) ::test::fail(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK(...) ((__VA_ARGS__) ? (void)0 : FAIL("%s", #__VA_ARGS__))
#define CHECK_EQ(got, want) ::test::check_equal((long long)(got), (long long)(want), #got, __FILE__, __LINE__)
#define CHECK_STATUS(call, want) ::test::check_status((call), (want), #call, __FILE__, __LINE__)
#define CHECK_OK(...) ::test::check_status((__VA_ARGS__), DIST_OK, #__VA_ARGS__, __FILE__, __LINE__)
#define CHECK_CONTAINS(text, part) ::test::check_contains((text), (part), __FILE__, __LINE__)
/// The call gives `want`, and dist_last_error then has `part` in it.
#define CHECK_ERROR(call, want, part) (CHECK_STATUS(call, want), CHECK_CONTAINS(dist_last_error(), part))
