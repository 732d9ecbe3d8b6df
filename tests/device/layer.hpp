// Short ways to use the device layer.
#pragma once

#include <initializer_list>

#include "files.hpp"

using namespace test;

template <class T> T blank() {
    T value{};
    value.size = sizeof value;
    return value;
}

inline DistStatus try_open(const char *runtime, DistDevice **out, const char *soc = nullptr, uint32_t flags = 0, int32_t id = 0) {
    const DistDeviceConfig config{sizeof config, runtime, id, flags, soc};
    return dist_device_create(&config, out);
}

inline DistDeviceFault last_fault() {
    auto fault = blank<DistDeviceFault>();
    CHECK_OK(dist_device_last_fault(&fault));
    return fault;
}

/// Writes `name.o` and `name.json`, for that function of kernels.c. `more` has further keys.
inline std::string kernel_files(const std::string &name, const std::string &more = "") {
    write_file(name + ".o", read_file(KERNELS));
    write_file(name + ".json", "{\"kernelName\": \"" + name + "\", \"blockDim\": 2" + more + "}");
    return scratch(name);
}

constexpr char TWO_KEYS[] = R"(, "kernelList": [{"kernelName": "binary_1"}, {"kernelName": "binary_2"}])";

inline DistLaunchArg at(const void *address) { return {reinterpret_cast<uint64_t>(address), nullptr, 0}; }
inline DistLaunchArg value(uint64_t number) { return {number, nullptr, 0}; }

struct Device {
    DistDevice *handle;

    explicit Device(const std::string &runtime = "cpu", const char *soc = nullptr, uint32_t flags = 0, int32_t id = 0) {
        CHECK_OK(try_open(runtime.c_str(), &handle, soc, flags, id));
    }
    Device(const Device &) = delete;
    ~Device() { close(); }
    void close() { CHECK_OK(dist_device_destroy(handle)), handle = nullptr; }
    operator DistDevice *() const { return handle; }

    DistDeviceInfo info() const {
        auto info = blank<DistDeviceInfo>();
        CHECK_OK(dist_device_info(handle, &info));
        return info;
    }

    char *alloc(size_t bytes, const char *guarded_as = nullptr) const {
        const DistDeviceBufferConfig options{sizeof options, guarded_as, guarded_as ? uint32_t(DIST_DEVICE_BUFFER_GUARDED) : 0, 0};
        void *address;
        CHECK_OK(dist_device_alloc(handle, bytes, &options, &address));
        return static_cast<char *>(address);
    }

    template <class T> void *upload(std::initializer_list<T> data) const {
        void *address;
        CHECK_OK(dist_device_upload(handle, data.begin(), data.size() * sizeof(T), nullptr, &address));
        return address;
    }

    std::string read(const void *address, size_t bytes) const {
        std::string data(bytes, '?');
        CHECK_OK(dist_device_read(handle, data.data(), address, bytes));
        return data;
    }

    template <class T> T get(const void *address, size_t index = 0) const {
        T element;
        CHECK_OK(dist_device_read(handle, &element, static_cast<const T *>(address) + index, sizeof element));
        return element;
    }

    DistKernelId load(const std::string &name, const std::string &more = "") const {
        DistKernelId kernel;
        CHECK_OK(dist_device_kernel_load(handle, kernel_files(name, more).c_str(), &kernel));
        return kernel;
    }

    DistStatus launch(DistKernelId kernel, std::initializer_list<DistLaunchArg> args = {}, DistLaunch rest = blank<DistLaunch>()) const {
        rest.kernel = kernel, rest.args = args.begin(), rest.num_args = args.size();
        return dist_device_launch(handle, &rest);
    }

    DistStatus sync(void *stream = nullptr) const { return dist_device_stream_synchronize(handle, stream, 0); }

    DistStatus run(DistKernelId kernel, std::initializer_list<DistLaunchArg> args = {}, const DistLaunch &rest = blank<DistLaunch>()) const {
        CHECK_OK(launch(kernel, args, rest));
        return sync(rest.stream);
    }
};

template <class T> DistLaunch with_tiling(const T &data, uint64_t key = 0) {
    auto launch = blank<DistLaunch>();
    launch.tiling = &data, launch.tiling_bytes = sizeof data, launch.tiling_key = key;
    return launch;
}
