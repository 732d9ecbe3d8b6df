// The PTO platforms, against the host runtime in fixtures/.
#include "common.hpp"

#define ROOT FIXTURES "/root"
#define SIM ROOT "/build/lib/a2a3/sim/"

namespace {

struct Report {
    int64_t device, block_dim, threads, profiling, pid, context, runs, kernel_byte;
};

Config simulated(Config config = pool(CHIP, 1)) {
    return config.set(&Config::platform, &*"a2a3sim").set(&Config::pto_root, &*ROOT);
}

ChipJob reporting(Report *report) { return ChipJob(chip("f", "hello", {core("K")})).tensor(report, sizeof *report / 4); }

void check_refused(const Config &config, DistStatus status, const char *text) {
    CHECK_ERROR(dist_platform_probe(&config), DIST_UNSUPPORTED, text);
    Worker w(config, UNSTARTED);
    CHECK_ERROR(dist_worker_init(w), status, text);
}

}  // namespace

CASE(the_runtime_is_given_the_payload_and_finalized) {
    Scratch scratch;
    setenv("FINALIZED_FILE", "finalized", 1);
    int32_t device = 5;
    for (auto config : {pool(CHIP, 1), pool(CHIP, 1).set(&Config::flags, DIST_CONFIG_SPAWN), Config(2, 0, 1).set(&Config::level, 2)}) {
        Worker w(simulated(config.set(&Config::device_ids, &device)));
        Report report{};
        ChipJob job = reporting(&report);
        CHECK_OK(job.run(w));
        CHECK(report.block_dim == 24 && report.threads == 3 && !report.profiling);
        job.payload.block_dim = 8, job.payload.aicpu_thread_num = 4, job.payload.enable_profiling = true;
        CHECK_OK(job.run(w));
        CHECK(report.block_dim == 8 && report.threads == 4 && report.profiling);
        CHECK(report.device == device && report.context == 42 && report.runs == 2 && report.kernel_byte == 'K');
        CHECK_EQ(report.pid, config.level == 2 ? getpid() : w.pid(CHIP));
        CHECK_EQ(w.counters().arena_in_use, 640);
        device++;
    }
    CHECK(slurp("finalized") == "5\n6\n7\n");
}

CASE(a_failure_or_a_crash_leaves_the_chip_usable) {
    Worker w(simulated());
    Report report{};
    CHECK_ERROR(reporting(&report).scalar(1).run(w), DIST_TASK_FAILED, "run_runtime returned -7");
    CHECK_ERROR(reporting(&report).scalar(2).run(w), DIST_WORKER_DIED, "in the PTO host runtime");
    CHECK_OK(reporting(&report).run(w));
    CHECK_EQ(report.runs, 1);
}

CASE(impossible_launches_are_refused) {
    Worker w(simulated());
    Report report;
    ChipJob job = reporting(&report);
    job.payload.block_dim = 27;
    CHECK_ERROR(job.submit(w), DIST_INVALID_ARGUMENT, "on a2a3sim it is 1 to 24");
    job.payload.block_dim = 4;
    CHECK_ERROR(job.submit(w), DIST_INVALID_ARGUMENT, "a multiple of 3");
}

CASE(a_device_that_cannot_be_set_fails_init) {
    int32_t devices[] = {13, 0};
    for (auto config : {pool(CHIP, 2), Config(2, 0, 1).set(&Config::level, 2)}) {
        Worker w(simulated(config.set(&Config::device_ids, devices)), UNSTARTED);
        CHECK_ERROR(dist_worker_init(w), DIST_WORKER_DIED, "set_device(13) returned 107");
    }
}

CASE(the_install_is_found_or_its_absence_explained) {
    Config config = simulated().set(&Config::pto_root, nullptr);
    unsetenv("DISTWORKER_PTO_ROOT");
    check_refused(config, DIST_UNSUPPORTED, "DISTWORKER_PTO_ROOT");
    setenv("DISTWORKER_PTO_ROOT", ROOT, 1);
    CHECK_OK(dist_platform_probe(&config));
    check_refused(config.set(&Config::runtime, &*"newer"), DIST_WORKER_DIED, "newer PTO");
    check_refused(config.set(&Config::platform, &*"a5"), DIST_UNSUPPORTED, ROOT "/build/lib/a5/onboard/newer/aicore_kernel.o");
    CHECK_ERROR(dist_platform_probe(&config.set(&Config::platform, &*"cpu")), DIST_UNSUPPORTED, "such as a2a3sim");
}

CASE(files_can_be_named_one_by_one) {
    DistPtoFiles files = {sizeof files, SIM "host_build_graph/libhost_runtime.so", SIM "host_build_graph/libaicpu_kernel.so",
                          SIM "host_build_graph/libaicore_kernel.so", nullptr};
    Config config = pool(CHIP, 1).set(&Config::pto_files, &files);
    check_refused(config, DIST_WORKER_DIED, "undefined symbol: sim_context_answer");
    files.sim_context = SIM "libcpu_sim_context.so";
    Worker w(config);
    Report report{};
    CHECK_OK(reporting(&report).run(w));
    CHECK_EQ(report.context, 42);
    files.host = FIXTURES "/add.so";
    check_refused(config, DIST_WORKER_DIED, "it lacks run_runtime");
}
