// Boxes for the tests of the C API, and a walk over the bytes of any argument.
#pragma once

#include <vector>

#include "cases.hpp"

namespace test {

/// Gives the offset of each byte of `arg` from its `ptr`, with the last index running fastest.
template <class Visit>
void each_offset(const DistArg &arg, Visit visit) {
    const DistShape rows{1, {arg.rows ? arg.rows : 1}, {arg.stride}};
    const DistShape &shape = arg.flags & DIST_ARG_BOX ? *arg.shape : rows;
    auto walk = [&](auto &walk, size_t dim, size_t offset) -> void {
        if (dim == shape.num_dims)
            for (size_t i = 0; i < arg.bytes; i++) visit(offset + i);
        else
            for (size_t i = 0; i < shape.extents[dim]; i++) walk(walk, dim + 1, offset + i * shape.strides[dim]);
    };
    walk(walk, 0, 0);
}

/// A box of bytes. Its arguments point to its shape, so it has to outlive their submit.
struct Box {
    uint8_t *first;
    DistShape shape{};

    /// A dense tensor.
    Box(void *data, const std::vector<size_t> &extents) : first(static_cast<uint8_t *>(data)) {
        shape.num_dims = extents.size();
        for (size_t dim = extents.size(), stride = 1; dim--; stride *= extents[dim])
            shape.extents[dim] = extents[dim], shape.strides[dim] = stride;
    }

    Box slice(size_t dim, size_t from, size_t count, size_t step = 1) const {
        Box part = *this;
        part.first += from * shape.strides[dim];
        part.shape.extents[dim] = count;
        part.shape.strides[dim] *= step;
        return part;
    }

    /// The same slice in every dimension.
    Box cube(size_t from, size_t count) const {
        Box part = *this;
        for (size_t dim = 0; dim < shape.num_dims; dim++) part = part.slice(dim, from, count);
        return part;
    }

    DistArg as(DistAccess access) const {
        DistArg arg{};
        arg.ptr = first;
        arg.bytes = 1;
        arg.access = access;
        arg.flags = DIST_ARG_BOX;
        arg.shape = &shape;
        return arg;
    }
};

/// Adds `amount` to each byte of `arg`.
inline void add_to(const DistArg &arg, int amount) {
    each_offset(arg, [&](size_t at) { static_cast<uint8_t *>(arg.ptr)[at] += uint8_t(amount); });
}

}  // namespace test
