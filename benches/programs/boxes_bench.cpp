// What boxes of tensors cost beside tiles, and what tiles of many strides cost.
#include <cmath>
#include <utility>

#include "worker.hpp"

namespace {

constexpr char USAGE[] =
    "boxes_bench blocks threads|children [dims=3] [extent=64] [halo=0] [tasks=N] [samples=N]\n"
    "boxes_bench strides threads|children [strides=100] [rows=100000] [samples=N]\n";

uint8_t *byte_of(const DistCall *call, size_t arg) {
    return static_cast<uint8_t *>(call->args[arg].ptr);
}

/// The first cell of the block that it writes becomes that of the block that it reads, plus one. The
/// parameter is the distance from the corner of the halo to that cell.
int32_t relax(const DistCall *call) {
    *byte_of(call, 1) = uint8_t(byte_of(call, 0)[*static_cast<const size_t *>(call->params)] + 1);
    return 0;
}

int32_t increment(const DistCall *call) {
    ++*byte_of(call, 0);
    return 0;
}

/// A cube of `extent` bytes a side in a tensor of `side` bytes a side. In two dimensions it is a tile.
struct Cube {
    DistShape shape{};

    Cube(size_t dims, size_t extent, size_t side) {
        shape.num_dims = dims;
        for (size_t dim = dims, stride = 1; dim--; stride *= side) {
            shape.extents[dim] = extent;
            shape.strides[dim] = stride;
        }
    }

    DistArg arg(DistAccess access) const {
        DistArg arg = make_arg(nullptr, 1, access);
        if (shape.num_dims == 2) {
            arg.bytes = arg.rows = shape.extents[0];
            arg.stride = shape.strides[0];
        } else {
            arg.flags = DIST_ARG_BOX;
            arg.shape = &shape;
        }
        return arg;
    }
};

/// Sweeps back and forth between two tensors of about 512 blocks each.
void blocks(Options &options, const Pool &pool) {
    const size_t dims = options.count("dims", 3, 2), extent = options.count("extent", 64, 2);
    const size_t halo = options.count("halo", 0, 0), wanted = options.count("tasks", 400'000);
    std::vector<double> times(options.count("samples", 3));
    options.refuse_unread();
    if (dims > DIST_MAX_DIMS || halo > 1) options.refuse("`dims` is at most 8, and `halo` 0 or 1");

    const size_t across = size_t(std::lround(std::pow(512, 1.0 / double(dims))));
    const size_t side = across * extent + 2;
    const Cube block(dims, extent, side), read(dims, extent + 2 * halo, side);
    std::vector<size_t> firsts{0};
    size_t to_first = 0;
    for (size_t dim = 0; dim < dims; dim++) {
        const size_t stride = block.shape.strides[dim];
        for (size_t first : std::exchange(firsts, {}))
            for (size_t at = 0; at < across; at++) firsts.push_back(first + (1 + at * extent) * stride);
        to_first += halo * stride;
    }

    Worker worker(pool, {relax});
    const size_t bytes = side * block.shape.strides[0], sweeps = wanted / firsts.size() + 1;
    uint8_t *from = worker.allocate<uint8_t>(bytes), *to = worker.allocate<uint8_t>(bytes);
    DistArg args[] = {read.arg(DIST_IN), block.arg(DIST_OUT)};
    DistTask task = worker.task(0, args, 2);
    task.params = &to_first;
    task.params_bytes = sizeof to_first;
    for (double &time : times) {
        const uint64_t start = now_ns();
        for (size_t sweep = 0; sweep < sweeps; sweep++, std::swap(from, to))
            for (size_t first : firsts) {
                args[0].ptr = from + first - to_first;
                args[1].ptr = to + first;
                worker.submit(task);
            }
        worker.drain();
        time = double(now_ns() - start) / double(sweeps * firsts.size());
    }
    for (size_t first : firsts)
        if (from[first] != uint8_t(times.size() * sweeps)) fail("a block has missed a sweep");
    report("ns_per_task", median(times));
}

/// Tiles of 8 bytes a row that all begin at one address, each with its own stride. An event holds
/// them back until the last is submitted.
void strides(Options &options, const Pool &pool) {
    const size_t count = options.count("strides", 100), rows = options.count("rows", 100'000);
    std::vector<double> times(options.count("samples", 3));
    options.refuse_unread();

    Worker worker(pool, {increment});
    const size_t bytes = rows * 8 * (count + 1);
    uint8_t *buffer = worker.allocate<uint8_t>(bytes);
    DistArg whole = make_arg(buffer, bytes, DIST_INOUT), tile = make_arg(buffer, 8, DIST_INOUT);
    tile.rows = rows;
    DistTask event{};
    event.size = sizeof event;
    event.args = &whole;
    event.num_args = 1;
    for (double &time : times) {
        const uint64_t start = now_ns();
        DistTaskId gate;
        check(dist_worker_submit_event(worker, &event, &gate));
        for (tile.stride = 16; tile.stride < 8 * (count + 2); tile.stride += 8)
            worker.submit(worker.task(0, &tile, 1));
        check(dist_worker_complete_event(worker, gate, nullptr));
        worker.drain();
        time = double(now_ns() - start) / double(count);
    }
    if (*buffer != uint8_t(times.size() * count)) fail("a task has not run");
    report("ns_per_task", median(times));
    report("peak_rss_mib", peak_rss_mib());
}

}  // namespace

int main(int argc, char **argv) {
    Options options(argc, argv, USAGE);
    const Pool pool(options, options.mode.empty() ? "threads" : options.mode);
    if (options.name == "blocks") blocks(options, pool);
    else if (options.name == "strides") strides(options, pool);
    else options.refuse("no case is called " + options.name);
}
