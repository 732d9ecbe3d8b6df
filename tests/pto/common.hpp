// Callables made of the fixtures, and payloads for them.
#pragma once

#include <string>

#include "worker.hpp"

using namespace test;

constexpr int32_t IN = DIST_DIRECTION_IN, OUT = DIST_DIRECTION_OUT;

inline std::string slurp(const std::string &path) {
    FILE *file = std::fopen(path.c_str(), "r");
    CHECK(file);
    std::string text;
    for (char block[4096]; size_t got = std::fread(block, 1, sizeof block, file);) text.append(block, got);
    std::fclose(file);
    return text;
}

inline std::string fixture(const std::string &name) { return slurp(FIXTURES "/" + name + ".so"); }

/// The field at `offset`.
template <class T> T &at(const void *base, size_t offset) { return *(T *)((char *)base + offset); }

inline std::string core(const std::string &binary, std::vector<int32_t> signature = {}) {
    size_t bytes = 0;
    std::string blob(128 + binary.size(), 'x');
    CHECK_OK(dist_core_callable_build(signature.data(), signature.size(), binary.data(), binary.size(), blob.data(),
                                      blob.size(), &bytes));
    CHECK_EQ(bytes, blob.size());
    return blob;
}

/// The kernels get func_id 0, 1, ...
inline std::string chip(const char *name, const std::string &binary, const std::vector<std::string> &cores,
                        std::vector<int32_t> signature = {}) {
    std::vector<DistChipKernel> kernels;
    for (auto &blob : cores) kernels.push_back({int32_t(kernels.size()), 0, blob.data(), blob.size()});
    size_t bytes = 0;
    auto build = [&](void *out) {
        CHECK_OK(dist_chip_callable_build(signature.data(), signature.size(), name, binary.data(), binary.size(),
                                          kernels.data(), kernels.size(), out, bytes, &bytes));
    };
    build(nullptr);
    std::string blob(bytes, 'x');
    build(blob.data());
    return blob;
}

/// A function of orchestrations.cpp, with its kernels.
inline std::string callable(const char *name, std::vector<int32_t> signature = {}) {
    return chip(name, fixture("orchestrations"),
                {core(fixture("add")), core(fixture("multiply")), core(fixture("scribble"))}, signature);
}

/// A payload that owns its callable and its arguments.
struct ChipJob {
    std::string blob;
    DistChipArgs args{};
    DistWorkerPayload payload{};

    explicit ChipJob(std::string blob) : blob(std::move(blob)) {}
    /// Of four-byte elements.
    ChipJob &tensor(const void *data, uint32_t count) {
        return CHECK_OK(dist_chip_args_add_tensor(&args, data, &count, 1, DIST_FLOAT32)), *this;
    }
    ChipJob &scalar(uint64_t bits) { return CHECK_OK(dist_chip_args_add_scalar(&args, bits)), *this; }
    DistWorkerPayload *get() { return payload.callable = blob.data(), payload.args = &args, &payload; }

    DistStatus submit(Handle w, const Task &options = Task(CHIP), DistTaskId *id = nullptr) {
        return dist_worker_submit_payloads(w, options.get(), get(), 1, id);
    }
    DistStatus run(Handle w, const Task &options = Task(CHIP)) { return CHECK_OK(submit(w, options)), w.drain(); }
};

inline Config level_2() { return Config(2).set(&Config::level, 2); }

/// A new directory, which is the working directory until it is removed.
struct Scratch {
    char path[32] = "/tmp/distworker-pto-XXXXXX";
    Scratch() { CHECK(mkdtemp(path) && chdir(path) == 0); }
    ~Scratch() { CHECK_EQ(std::system((std::string("rm -r ") + path).c_str()), 0); }
};
