#include "kernels.hpp"

#include <cblas.h>

#include <algorithm>
#include <cmath>
#include <csignal>
#include <numeric>

namespace {

/// Calls `visit(output index, input value)` wherever the window's element (`dy`, `dx`) lies inside
/// `channel`, and not in its padding.
template <class Visit>
void for_each_window(const Op& op, const float* channel, int dy, int dx, Visit visit) {
    const int top = dy - op.window / 2, left = dx - op.window / 2;
    const auto steps = [&](int distance) { return (std::max(distance, 0) + op.stride - 1) / op.stride; };
    const int y_end = std::min(op.out.height, steps(op.in.height - top));
    const int x_begin = steps(-left), x_end = std::min(op.out.width, steps(op.in.width - left));
    for (int y = steps(-top); y < y_end; y++) {
        const float* row = channel + (y * op.stride + top) * op.in.width;
        for (int x = x_begin; x < x_end; x++) visit(y * op.out.width + x, row[x * op.stride + left]);
    }
}

/// Copies each window into a column of a matrix (im2col), and multiplies the filters by that.
void convolution(const Op& op, const float* weights, const float* in, float* out) {
    const int depth = op.in.channels * op.window * op.window, area = int(op.out.area());
    thread_local std::vector<float> columns;
    columns.assign(size_t(depth) * area, 0);
    float* row = columns.data();
    for (int c = 0; c < op.in.channels; c++) {
        for (int at = 0; at < op.window * op.window; at++, row += area) {
            for_each_window(op, in + c * op.in.area(), at / op.window, at % op.window,
                            [row](int i, float value) { row[i] = value; });
        }
    }
    const float* bias = weights + size_t(op.out.channels) * depth;
    for (int c = 0; c < op.out.channels; c++) std::fill_n(out + c * area, area, bias[c]);
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, op.out.channels, area, depth, 1, weights, depth,
                columns.data(), area, 1, out, area);
}

void max_pool(const Op& op, const float* in, float* out) {
    std::fill_n(out, op.out.size(), -INFINITY);
    for (int c = 0; c < op.in.channels; c++, in += op.in.area(), out += op.out.area()) {
        for (int at = 0; at < op.window * op.window; at++) {
            for_each_window(op, in, at / op.window, at % op.window,
                            [out](int i, float value) { out[i] = std::max(out[i], value); });
        }
    }
}

void average_pool(const Op& op, const float* in, float* out) {
    for (int c = 0; c < op.in.channels; c++, in += op.in.area()) {
        out[c] = std::accumulate(in, in + op.in.area(), 0.0f) / float(op.in.area());
    }
}

void add(const std::vector<const float*>& inputs, float* out, size_t size) {
    std::copy_n(inputs[0], size, out);
    for (size_t k = 1; k < inputs.size(); k++) std::transform(out, out + size, inputs[k], out, std::plus());
}

}  // namespace

void compute(const Op& op, const float* weights, const std::vector<const float*>& inputs, float* out) {
    switch (op.kind) {
    case Op::convolution: convolution(op, weights, inputs[0], out); break;
    case Op::max_pool: max_pool(op, inputs[0], out); break;
    case Op::average_pool: average_pool(op, inputs[0], out); break;
    case Op::add: add(inputs, out, op.out.size()); break;
    case Op::crash: std::raise(SIGKILL); break;  // A segfault would do, but it may leave a core file.
    }
    if (op.relu) std::transform(out, out + op.out.size(), out, [](float x) { return std::max(x, 0.0f); });
}
