// Random programs on the test device, against the serial model.
#include "device_program.hpp"

using namespace test;

static void check(uint64_t first, uint64_t count, bool has_faults) {
    for_each_seed(first, count, [=](uint64_t seed) {
        const bool is_local = seed % 7 == 6 && !has_faults;
        const uint32_t chips = is_local ? 1 : 1 + seed % 3;
        // A task needs up to two buffers, and each may be a little larger on the device.
        const size_t room = (2 + seed / 4 % 3) * DeviceProgram::BYTES + 32;
        Config config = Config(2, 1, chips).set(&DistWorkerConfig::level, is_local ? 2 : 3);
        DeviceWorker w(config.set(&DistWorkerConfig::max_tasks_per_child, seed % 11 == 10 ? 40 : 0), seed % 4 == 1 ? room : 0);
        w.device.memory_bytes = seed % 4 == 2 ? room : 0;
        w.device.copy_us = seed % 5 < 2 ? 50 : 0, w.device.lacks_copy_within = seed % 5 == 1 || seed % 5 == 4;
        DeviceProgram(seed, w, chips, has_faults).run();
        if (seed % 4 == 1) CHECK(w.device.peak_bytes <= room + 16 * DeviceProgram::STEPS);
    });
}

CASE(random_programs_match_the_model) { check(0, 14, false); }
CASE(with_failures_cancels_and_killed_chips_nothing_is_stale) { check(100, 14, true); }
FULL_CASE(many_programs) { check(1000, 200, false); }
FULL_CASE(many_programs_with_faults) { check(2000, 200, true); }
