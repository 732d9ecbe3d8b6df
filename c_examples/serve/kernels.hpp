// The operators of a convolutional network, on one image at a time. Nothing here knows distworker.
#pragma once

#include <cstddef>
#include <vector>

/// A dense tensor of floats, with the channels outermost.
struct Shape {
    int channels, height, width;

    size_t area() const { return size_t(height) * width; }
    size_t size() const { return channels * area(); }
};

/// What an operator computes. It is trivially copyable, so a task can take it by value.
struct Op {
    enum Kind {
        convolution,  // Its weights are the filters, and then one bias for each output channel.
        max_pool,
        average_pool,  // Of each whole channel.
        add,           // Of any number of inputs.
        crash,         // Stands for a faulty kernel: it kills its process.
    };

    Kind kind;
    Shape in, out;
    /// The side of the square window, which is padded by half of that, and its step.
    int window = 1, stride = 1;
    bool relu = false;
};

/// Writes all of `out`.
void compute(const Op& op, const float* weights, const std::vector<const float*>& inputs, float* out);
