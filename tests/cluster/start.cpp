// Making a worker with hosts, and what is refused.
#include "common.hpp"

using namespace test;

namespace {

int32_t nothing(Call) { return 0; }

DistStatus create(const Config &config) {
    DistWorker *worker = nullptr;
    const DistStatus status = dist_worker_create(&config, &worker);
    dist_worker_destroy(worker);
    return status;
}

}  // namespace

CASE(bad_settings_are_refused) {
    CHECK_ERROR(create(pod(2, 1, 0, 0, 7)), DIST_INVALID_ARGUMENT, "from 2 to 6");
    CHECK_ERROR(create(pod(2, 1, 0, 0, 3)), DIST_INVALID_ARGUMENT, "need level 4");
    CHECK_ERROR(create(pod(DIST_MAX_WORKERS + 1)), DIST_INVALID_ARGUMENT, "on one machine the limit is");
    CHECK_ERROR(create(pod(2).set(&Config::pod_size, DIST_MAX_HOSTS + 1)), DIST_INVALID_ARGUMENT, "pod_size");
    CHECK_ERROR(create(pod(2).set(&Config::copy_bytes, 1)), DIST_INVALID_ARGUMENT, "copy_bytes");
    CHECK_ERROR(create(pod(2).set(&Config::flags, DIST_CONFIG_SPAWN)), DIST_UNSUPPORTED, "MPI ranks");
}

CASE(bad_tasks_and_calls_are_refused) {
    Worker worker(pod(2, 1, 1));
    CHECK_ERROR(worker.try_submit(nop(THREAD).on(2)), DIST_INVALID_ARGUMENT, "2 hosts");
    CHECK_STATUS(worker.try_submit(nop(CHIP)), DIST_INVALID_ARGUMENT);
    CHECK_STATUS(worker.try_submit(nop(SUB).group(2)), DIST_INVALID_ARGUMENT);
    CHECK_ERROR(worker.try_submit(nop(DIST).pin(0)), DIST_INVALID_ARGUMENT, "set its `host`");
    CHECK_ERROR(worker.try_submit(Task(THREAD, worker.add("late", nothing))), DIST_INVALID_ARGUMENT, "late");
    auto info = sized<DistHostInfo>();
    CHECK_ERROR(dist_worker_host_info(worker, 2, &info), DIST_INVALID_ARGUMENT, "2 hosts");
    CHECK_ERROR(dist_worker_host_info(worker, 0, nullptr), DIST_INVALID_ARGUMENT, "NULL");
    CHECK_ERROR(dist_worker_num_hosts(worker, nullptr), DIST_INVALID_ARGUMENT, "NULL");
    CHECK_ERROR(dist_worker_set_residence(worker, &info, 1, 3), DIST_INVALID_ARGUMENT, "DistResidence");
    CHECK_ERROR(dist_worker_set_residence(worker, nullptr, 1, 0), DIST_INVALID_ARGUMENT, "NULL");
    CHECK_ERROR(dist_worker_set_residence(worker, &info, SIZE_MAX, 0), DIST_INVALID_ARGUMENT, "overflows");
    CHECK(!dist_call_worker(nullptr));
}

CASE(a_program_for_many_hosts_runs_on_one) {
    for (int level = 2; level <= 6; level++) {
        Worker worker(pod(0, 1, 0, 0, level));
        uint32_t hosts = 0, where = 9;
        CHECK_OK(dist_worker_num_hosts(worker, &hosts));
        CHECK_EQ(hosts, 1);
        CHECK_OK(dist_worker_set_residence(worker, &where, sizeof where, DIST_RESIDENCE_RESIDENT));
        CHECK_OK(worker.run(Task(THREAD, {out(&where)}, [](Call call) { *arg<uint32_t>(call) = call->host; }).on(0)));
        CHECK_EQ(where, 0);
        CHECK_EQ(info(worker, 0).tasks, 1);
        CHECK_EQ(info(worker, 0).pid, getpid());
    }
}

/// A child that was forked after MPI had started would have the plug-in's symbols.
CASE(ranks_fork_before_mpi_starts) {
    if (!on_ranks(3)) return;
    Worker worker(pod(3, 1, 1, 0, 5).set(&Config::pod_size, 2));
    for (uint32_t host = 0; host < 3; host++) {
        const Task check = Task(SUB, {}, [=](Call call) { return int32_t(dlsym(RTLD_DEFAULT, "MPI_Init") || call->host != host); }).on(host);
        CHECK_OK(worker.run(check));
        CHECK_STATUS(worker.run(Task(SUB, {}, [](Call) { return raise(SIGKILL); }).on(host)), DIST_WORKER_DIED);
        CHECK_OK(worker.run(check));
    }
    CHECK(dlsym(RTLD_DEFAULT, "MPI_Init"));
}

CASE(ranks_that_the_launcher_has_misnumbered_are_numbered_by_mpi) {
    if (!on_ranks(2)) return;
    setenv("OMPI_COMM_WORLD_RANK", "7", 1);
    Worker worker(pod(2, 1, 1));
    for (uint32_t host : {0, 1}) CHECK_OK(worker.run(Task(SUB, {}, [=](Call call) { return int32_t(call->host != host); }).on(host)));
}

CASE(a_missing_plugin_says_what_to_install) {
    const Config config = pod(0).set(&Config::flags, DIST_CONFIG_MPI);
    setenv("DISTWORKER_MPI_PLUGIN", "/nonexistent/plugin.so", 1);
    CHECK_ERROR(dist_worker_init(Worker(config, UNSTARTED)), DIST_UNSUPPORTED, "apt-get install");
    CHECK(!dlopen("libmpi.so", RTLD_LAZY | RTLD_NOLOAD));
}

CASE(ranks_that_differ_are_refused_by_all) {
    if (!on_ranks(3)) return;
    const bool is_odd_one = rank() == 2;
    const auto check = [](Config config, const char *extra, const char *words) {
        Worker worker(config.set(&Config::flags, config.flags & DIST_CONFIG_MPI), UNSTARTED);
        if (extra) worker.add(extra, nothing);
        CHECK_ERROR(dist_worker_init(worker), DIST_INVALID_ARGUMENT, words);
    };
    check(pod(3), is_odd_one ? "this" : "that", "callable 1 is not \"that\"");
    check(pod(3), is_odd_one ? "more" : nullptr, "2 callables are registered, not 1");
    check(pod(3, 1, 0, 0, is_odd_one ? 6 : 4), nullptr, "the ranks differ in `level`");
    check(pod(3, 1, 0, 0, 5).set(&Config::pod_size, 1 + is_odd_one), nullptr, "`pod_size`");
    check(pod(3).set(&Config::num_hosts, 2).set(&Config::flags, DIST_CONFIG_MPI), nullptr, "there are 3 ranks");
    Worker worker(pod(3));
    CHECK_OK(worker.run(nop(THREAD).on(2)));
}

CASE(a_rank_whose_chip_does_not_start_is_named) {
    if (!on_ranks(2)) return;
    Worker worker(pod(2, 1, 0, 1).set(&Config::flags, 0), UNSTARTED);
    const int32_t start = worker.add("start", [](Call call) { return call->host == 1 ? dist_call_fail(call, "no device") : 0; });
    CHECK_OK(dist_worker_set_child_hooks(worker, start, -1));
    CHECK(dist_worker_init(worker) != DIST_OK);
    CHECK_CONTAINS(dist_last_error(), "no device");
    if (rank() == 0) CHECK_CONTAINS(dist_last_error(), "host 1");
}

CASE(a_rank_that_never_starts_mpi_is_a_timeout) {
    MpiRun job;
    if (!on_ranks(2, &job)) {
        CHECK(job.status != 0);
        return CHECK_CONTAINS(job.output.c_str(), "not all ranks had come to start MPI after 200 ms");
    }
    if (rank() == 1) pause();
    Worker worker(pod(2).set(&Config::init_timeout_ms, 200));
}

CASE(a_rank_that_never_comes_is_a_timeout) {
    MpiRun job;
    if (!on_ranks(2, &job)) {
        CHECK(job.status != 0);
        return CHECK_CONTAINS(job.output.c_str(), "not all 2 ranks had come");
    }
    // They meet once, so that MPI runs.
    has_served(Worker(pod(2).set(&Config::flags, 0), UNSTARTED));
    if (rank() == 1) pause();
    Worker worker(pod(2).set(&Config::init_timeout_ms, 200));
}
