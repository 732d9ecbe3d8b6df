// What the host may do with descriptors.
#include <poll.h>
#include <sys/stat.h>

#include "abuse.hpp"

namespace {

constexpr int HIGHEST = 128;

bool is_open(int fd) { return fcntl(fd, F_GETFD) != -1; }

/// What a daemon does: closes all, and then has files of its own under the same numbers.
void replace_all_descriptors() {
    for (int fd = 3; fd < HIGHEST; fd++) close(fd);
    int file = memfd_create("the host's", 0);
    CHECK(file >= 3 && pwrite(file, "mine", 4, 0) == 4);
    for (int fd = 3; fd < HIGHEST; fd++) CHECK_EQ(dup2(file, fd), fd);
}

void check_replacements_untouched() {
    for (int fd = 3; fd < HIGHEST; fd++) {
        char text[8] = {};
        CHECK_EQ(pread(fd, text, sizeof text, 0), 4);
        CHECK_CONTAINS(text, "mine");
        CHECK_EQ(lseek(fd, 0, SEEK_CUR), 0);
    }
}

}  // namespace

CASE(closed_standard_streams_stay_closed) {
    for (bool spawn : {false, true})
        Host([spawn] {
            stderr = fdopen(dup(2), "w");
            std::setvbuf(stderr, nullptr, _IONBF, 0);
            for (int fd : {0, 1, 2}) close(fd);
            Worker w(spawn ? spawning(pool(SUB, 1)) : pool(SUB, 1), UNSTARTED);
            int32_t print = w.add("print", plugin("print")), die = w.add("die", plugin("die"));
            int32_t add_one = w.add("add_one", plugin("add_one"));
            w.init();
            int completions, *value = w.alloc();
            CHECK_OK(dist_worker_completion_fd(w, &completions));
            for (int round = 0; round < 2; round++) {
                CHECK(is_one_of(w.run(Task(SUB, print)), {DIST_OK, DIST_TASK_FAILED}));
                CHECK_OK(w.run(Task(SUB, add_one, {inout(value)})));
                CHECK_STATUS(w.run(Task(SUB, die)), DIST_WORKER_DIED);
            }
            CHECK_EQ(*value, 2);
            CHECK_OK(w.run(Task(SUB, add_one)));
            for (int fd : {0, 1, 2}) CHECK(!is_open(fd));
        }).succeeds();
}

CASE(none_is_passed_on_by_exec) {
    bool was_open[HIGHEST];
    for (int fd = 0; fd < HIGHEST; fd++) was_open[fd] = is_open(fd);
    Worker w(Config(2, 2));
    int completions;
    CHECK_OK(dist_worker_completion_fd(w, &completions));
    check_replaces(w, SUB);
    for (int fd = 0; fd < HIGHEST; fd++)
        if (!was_open[fd] && is_open(fd)) CHECK_EQ(fcntl(fd, F_GETFD), FD_CLOEXEC);
}

CASE(all_closed_before_init) {
    Host([] {
        Worker w(pool(SUB, 1), UNSTARTED);
        replace_all_descriptors();
        w.init();
        check_replaces(w, SUB);
        w.destroy();
        check_replacements_untouched();
    }).succeeds();
}

// Files that take the numbers are not checked: one may do so just as the library uses its number.
CASE(all_closed_after_init) {
    for (bool reuse : {false, true})
        Host([reuse] {
            Worker w(pool(SUB, 2).set(&Config::grace_ms, 200));
            int completions;
            CHECK_OK(dist_worker_completion_fd(w, &completions));
            Gate *gate = w.gate();
            DistTaskId running = w.submit(gated(SUB, gate));
            gate->await();
            if (reuse) replace_all_descriptors();
            else for (int fd = 3; fd < HIGHEST; fd++) close(fd);
            settle();
            gate->open();

            CHECK(is_one_of(w.wait(running), {DIST_OK, DIST_WORKER_DIED}));
            for (const Task &task : {nop(SUB), fatal(SUB).pin(0), nop(SUB).pin(0)}) {
                DistTaskId id;
                DistStatus status = dist_worker_submit(w, task.get(), &id);
                CHECK(is_one_of(status == DIST_OK ? w.wait(id) : status, {DIST_OK, DIST_WORKER_DIED}));
            }
            CHECK_OK(w.run(nop(THREAD).notify()));
            DistCompletion end;
            size_t count;
            CHECK_OK(dist_worker_completions(w, &end, 1, &count));
            CHECK_EQ(count, 1);

            // Polling a closed descriptor returns at once, and must not become a spin.
            double used = now_ms(CLOCK_PROCESS_CPUTIME_ID);
            sleep_ms(300);
            CHECK(now_ms(CLOCK_PROCESS_CPUTIME_ID) - used < 100);
            w.destroy();
            CHECK(!has_child());
        }).succeeds();
}

CASE(numbers_beyond_select) {
    rlimit limit;
    CHECK_EQ(getrlimit(RLIMIT_NOFILE, &limit), 0);
    if (limit.rlim_max < 1200) skip("RLIMIT_NOFILE allows no descriptor past FD_SETSIZE");
    limit.rlim_cur = 1200;
    Host([&] {
        CHECK_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
        for (int fd = 0; fd < 1100;) CHECK((fd = dup(2)) >= 0);
        check_replaces(Worker(pool(SUB, 2)), SUB);
    }).succeeds();
}

CASE(forked_children_have_those_open_at_init) {
    int ends[2];
    CHECK_EQ(pipe2(ends, O_CLOEXEC), 0);
    Worker w(pool(SUB, 1));
    close(ends[1]);
    check_replaces(w, SUB);
    CHECK_OK(w.run(Task(SUB, {}, [fd = ends[1]](Call) { return write(fd, "x", 1) != 1; })));
    w.destroy();
    char text[2];
    CHECK_EQ(read(ends[0], text, 2), 1);
    CHECK_EQ(read(ends[0], text, 2), 0);
    close(ends[0]);
}

CASE(spawned_children_lack_those_closed_on_exec) {
    int ends[2];
    CHECK_EQ(pipe2(ends, O_CLOEXEC), 0);
    Worker w(spawning(pool(SUB, 1)));
    close(ends[1]);
    pollfd end = {ends[0], POLLIN, 0};
    CHECK(poll(&end, 1, PATIENCE_MS) == 1 && end.revents & POLLHUP);
    close(ends[0]);
}

CASE(a_task_closes_all_of_its_own) {
    Worker w(pool(SUB, 1));
    Task closer(SUB, {}, [](Call) {
        for (int fd = 3; fd < HIGHEST; fd++) close(fd);
    });
    w.submit(closer);
    CHECK(is_one_of(w.drain(), {DIST_OK, DIST_WORKER_DIED}));
    settle();
    check_replaces(w, SUB);
}
