// The bytes of callables and arguments, and what is refused.
#include "common.hpp"

static_assert(sizeof(DistContinuousTensor) == 40 && sizeof(DistChipArgs) == 1672 && sizeof(DistWorkerPayload) == 40);
static_assert(offsetof(DistWorkerPayload, enable_profiling) == 32 && offsetof(DistWorkerPayload, callable_id) == 36);

CASE(callables_have_pyptos_bytes) {
    std::string first(128, 0), second(128, 0), want(400, 0);
    at<int32_t>(first.data(), 0) = 3, at<int32_t>(first.data(), 64) = 2, at<uint32_t>(first.data(), 68) = 3;
    first += "abc";
    CHECK(core("abc", {DIST_DIRECTION_INOUT, DIST_DIRECTION_SCALAR}) == first);
    for (auto [offset, value] : {std::pair{0, 1}, {4, 2}, {64, 2}, {68, 5}, {136, 63}, {144, 1}, {268, 64}, {272, 256}, {396, 2}})
        at<int32_t>(want.data(), offset) = value;
    want.replace(72, 63, 63, 'n');
    want += "hello" + std::string(59, 0) + first + std::string(61, 0) + second;
    CHECK(chip(std::string(70, 'n').c_str(), "hello", {first, core("")}, {IN, OUT}) == want);
}

CASE(arguments_have_pyptos_bytes_and_limits) {
    DistChipArgs args{};
    uint32_t shapes[6] = {2, 3, 4, 5, 6, 7};
    auto add = [&](size_t ndims, int32_t dtype) { return dist_chip_args_add_tensor(&args, shapes, shapes, ndims, dtype); };
    CHECK_ERROR(add(6, DIST_INT8), DIST_INVALID_ARGUMENT, "the limit is 5");
    CHECK_ERROR(add(1, 9), DIST_INVALID_ARGUMENT, "DistDataType");
    for (int i = 0; i < 16; i++) CHECK_OK(add(2, DIST_BFLOAT16));
    CHECK_ERROR(add(1, DIST_INT8), DIST_INVALID_ARGUMENT, "the limit is 16");
    for (int i = 0; i < 128; i++) CHECK_OK(dist_chip_args_add_scalar(&args, i));
    CHECK_ERROR(dist_chip_args_add_scalar(&args, 0), DIST_INVALID_ARGUMENT, "the limit is 128");
    CHECK_ERROR(add(1, DIST_INT8), DIST_INVALID_ARGUMENT, "after a scalar");
    CHECK(at<void *>(&args, 40) == shapes && at<uint32_t>(&args, 52) == 3 && at<uint32_t>(&args, 56) == 0);
    CHECK(at<uint32_t>(&args, 68) == 2 && at<uint8_t>(&args, 72) == 6 && at<uint64_t>(&args, 648) == 1);
    CHECK(at<int32_t>(&args, 1664) == 16 && at<int32_t>(&args, 1668) == 128);
}

CASE(a_short_buffer_is_refused) {
    char out[130];
    size_t bytes = 0;
    CHECK_ERROR(dist_core_callable_build(nullptr, 0, "abc", 3, out, sizeof out, &bytes), DIST_INVALID_ARGUMENT, "131");
    CHECK_EQ(bytes, 131);
}

CASE(damage_is_refused_at_submit) {
    Worker w(pool(CHIP, 1));
    const std::string good = chip("f", "hello", {core("a"), core("b")}, {IN});
    CHECK_OK(dist_chip_callable_check(good.data(), good.size()));
    CHECK_ERROR(dist_chip_callable_check(good.data(), good.size() - 1), DIST_INVALID_ARGUMENT, "cut short");
    const struct { int offset, value; const char *text; } damages[] = {
        {0, 4, "DistArgDirection"}, {64, 17, "sig_count"},          {68, -1, "the limit is"},
        {136, 64, "func_name_len"}, {140, 32, "func_id 32"},        {140, 1, "two kernels"},
        {268, 0, "child_offsets[0]"}, {272, 65, "child_offsets[1]"}, {396, -1, "child_count"},
        {464 + 68, 100, "child_offsets[1]"}};
    for (auto &damage : damages) {
        ChipJob job(good);
        at<int32_t>(job.blob.data(), damage.offset) = damage.value;
        CHECK_ERROR(dist_chip_callable_check(job.blob.data(), good.size()), DIST_INVALID_ARGUMENT, damage.text);
        CHECK_ERROR(job.submit(w), DIST_INVALID_ARGUMENT, damage.text);
    }
    ChipJob job(good);
    auto submit = [&] { return dist_worker_submit_payloads(w, Task(CHIP).get(), &job.payload, 1, nullptr); };
    CHECK_ERROR(submit(), DIST_INVALID_ARGUMENT, "`callable` is NULL");
    job.payload.callable = (void *)64;
    CHECK_ERROR(submit(), DIST_INVALID_ARGUMENT, "does not have");
    job.get()->args = (void *)64;
    CHECK_ERROR(submit(), DIST_INVALID_ARGUMENT, "`args` is");
    CHECK_ERROR(job.tensor(nullptr, 4).submit(w), DIST_INVALID_ARGUMENT, "tensor 0 has 16 bytes at 0x0, which");
    job.args.tensors[0].data = 4096;
    CHECK_ERROR(job.submit(w), DIST_INVALID_ARGUMENT, "at 0x1000, which this process does not have");
    job.args.tensors[0].ndims = 6;
    CHECK_ERROR(job.submit(w), DIST_INVALID_ARGUMENT, "tensor 0: it has 6 dimensions");
    job.args.tensor_count = 17;
    CHECK_ERROR(job.submit(w), DIST_INVALID_ARGUMENT, "tensor_count");
    job.get()->args = (void *)64;
    CHECK_ERROR(submit(), DIST_INVALID_ARGUMENT, "`args` is");
    CHECK_EQ(w.counters().submitted, 0);
}

CASE(a_kernels_reserved_field_has_to_be_zero) {
    const DistChipKernel kernel{7, 1, "", 0};
    size_t bytes = 0;
    CHECK_ERROR(dist_chip_callable_build(nullptr, 0, "f", "", 0, &kernel, 1, nullptr, 0, &bytes), DIST_INVALID_ARGUMENT,
                "func_id 7: `reserved`");
}
