// Boxes of tensors on a device.
#include "boxes.hpp"

#include "common.hpp"

CASE(only_the_bytes_of_a_box_move_and_an_empty_one_is_on_no_device) {
    DeviceWorker w;
    std::vector<uint8_t> heap(20 * 20 * 20);
    const Box tensor(heap.data(), {20, 20, 20}), empty = tensor.slice(1, 0, 0);
    for (size_t from : {2, 6})
        w.submit(Task(CHIP, {on_device(tensor.cube(from, 8).as(DIST_INOUT)), on_device(empty.as(DIST_IN))}, [](Call call) {
            each_offset(call->args[0], [&](size_t at) { TestDevice::arg<uint8_t>(call)[at]++; });
            CHECK(call->args[1].bytes == 0 && call->args[1].flags == DIST_ARG_BOX);
        }));
    CHECK_OK(w.drain());
    CHECK_EQ(std::count(heap.begin(), heap.end(), 2), 64);
    CHECK_EQ(std::count(heap.begin(), heap.end(), 1), 2 * (512 - 64));
    CHECK_MOVED(w, 2 * 512 - 64, 2 * 512 - 64);
}
