#include "abuse.hpp"

#include <dlfcn.h>
#include <sys/prctl.h>

namespace test {

void *shared_bytes(size_t bytes) {
    void *memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

void note(const char *format, ...) {
    va_list args;
    va_start(args, format);
    std::vsnprintf(context, sizeof context, format, args);
    va_end(args);
}

void hang() {
    sleep_ms(5 * PATIENCE_MS);
    _exit(99);
}

int fork_hanger() {
    int pid = fork();
    if (pid == 0) hang();
    CHECK(pid > 0);
    return pid;
}

int parent_of(int pid) {
    char text[512];
    std::snprintf(text, sizeof text, "/proc/%d/stat", pid);
    FILE *file = std::fopen(text, "r");
    CHECK(file && std::fgets(text, sizeof text, file));
    std::fclose(file);
    return std::atoi(std::strrchr(text, ')') + 4);
}

void freeze(int pid) {
    CHECK_EQ(kill(pid, SIGSTOP), 0);
    EVENTUALLY(process_state(pid) == 'T' || !is_alive(pid));
}

void await_death(int pid) { EVENTUALLY(!is_alive(pid)); }

void handle(int signal, void (*handler)(int)) {
    struct sigaction action = {};
    action.sa_handler = handler;
    CHECK_EQ(sigaction(signal, &action, nullptr), 0);
    sigaddset(&action.sa_mask, signal);
    CHECK_EQ(pthread_sigmask(SIG_UNBLOCK, &action.sa_mask, nullptr), 0);
}

bool is_one_of(int status, std::initializer_list<DistStatus> allowed) {
    for (DistStatus one : allowed)
        if (status == one) return true;
    std::fprintf(stderr, "unexpected: %s\n", dist_status_name(status));
    return false;
}

int Host::begin() {
    std::fflush(nullptr);
    int pid = fork();
    CHECK(pid >= 0);
    // A failed case must not leave its host running.
    if (pid == 0) prctl(PR_SET_PDEATHSIG, SIGKILL);
    return pid;
}

int Host::end(Here here) const {
    int status = 0;
    // Longer than the host's own patience, whose complaint says more.
    for (double end = now_ms() + 2 * PATIENCE_MS; waitpid(pid, &status, WNOHANG) != pid; sleep_us(300))
        if (now_ms() > end) fail(here.file, here.line, "the host did not end");
    return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

void Host::succeeds(Here here) const {
    int code = end(here);
    if (code == 77) skip("the host was skipped");
    check_equal(code, 0, "the host's exit code", here.file, here.line);
}

static pthread_mutex_t log_lock = PTHREAD_MUTEX_INITIALIZER;
static char log_text[1 << 16];

void start_log() {
    log_text[0] = 0;
    auto sink = [](void *, int32_t, const char *message) {
        pthread_mutex_lock(&log_lock);
        size_t used = std::strlen(log_text);
        std::snprintf(log_text + used, sizeof log_text - used, "%s\n", message);
        pthread_mutex_unlock(&log_lock);
    };
    CHECK_OK(dist_set_log_sink(sink, nullptr, DIST_LOG_WARN));
}

bool logged(const char *part) {
    pthread_mutex_lock(&log_lock);
    bool found = std::strstr(log_text, part);
    pthread_mutex_unlock(&log_lock);
    return found;
}

DistTaskFn plugin(const char *symbol) {
    static void *library = dlopen(PLUGIN, RTLD_NOW);
    CHECK(library);
    void *function = dlsym(library, symbol);
    CHECK(function);
    return reinterpret_cast<DistTaskFn>(function);
}

Config spawning(Config config) {
    config.flags |= DIST_CONFIG_SPAWN;
    return config;
}

Task counted(DistWorkerType type, Number *runs, std::initializer_list<DistArg> args) {
    return Task(type, args, [runs](Call) { ++*runs; });
}

Task fatal(DistWorkerType type, std::initializer_list<DistArg> args) {
    return Task(type, args, [](Call) { raise(SIGKILL); });
}

Task endless(DistWorkerType type, Gate *arrival, std::initializer_list<DistArg> args) {
    return Task(type, args, [arrival](Call) {
        arrival->pid = getpid();
        arrival->arrived.add();
        hang();
    });
}

void check_usable(Handle worker, DistWorkerType type, Here here) {
    int *zero_copy = worker.alloc(1, here), staged = 0;
    auto sum = [](Call call) { *arg(call, 1) += ++*arg(call); };
    for (DistWorkerType where : {type, THREAD, type})
        worker.submit(Task(where, {inout(zero_copy), inout(&staged)}, sum), here);
    here.ok(worker.drain(), "drain");
    check_equal(*zero_copy, 3, "the arena's number", here.file, here.line);
    check_equal(staged, 6, "the staged number", here.file, here.line);
    here.ok(dist_worker_free(worker, zero_copy), "free");
}

void check_replaces(Handle worker, DistWorkerType type, Here here) {
    int before = worker.pid(type);
    worker.submit(fatal(type).pin(0), here);
    check_status(worker.drain(), DIST_WORKER_DIED, "drain", here.file, here.line);
    here.ok(worker.run(nop(type).pin(0), here), "a task on the replacement");
    CHECK(worker.pid(type) != before);
    check_usable(worker, type, here);
}

}  // namespace test
