#include "model.hpp"

#include <algorithm>
#include <cmath>

namespace {

/// Each method appends a node, and gives the number of its output.
struct Builder {
    const Weights& weights;
    Model model;

    Shape shape(size_t value) const { return value == 0 ? image_shape : model[value - 1].op.out; }

    size_t append(Node node) {
        model.push_back(std::move(node));
        return model.size();
    }

    Op windowed(Op::Kind kind, size_t x, int channels, int window, int stride) const {
        const Shape in = shape(x);
        return {kind, in, {channels, (in.height - 1) / stride + 1, (in.width - 1) / stride + 1}, window, stride};
    }

    /// A convolution, with the batch norm that follows it folded into its filters and biases.
    size_t convolution(size_t x, const std::string& name, const std::string& norm, int channels, int window,
                       int stride, bool relu) {
        const size_t outputs = channels, inputs = shape(x).channels, side = window, depth = inputs * side * side;
        std::vector<float> folded = weights(name + ".weight", {outputs, inputs, side, side});
        const auto gain = weights(norm + ".weight", {outputs}), bias = weights(norm + ".bias", {outputs});
        const auto mean = weights(norm + ".running_mean", {outputs}), variance = weights(norm + ".running_var", {outputs});
        folded.reserve(folded.size() + outputs);
        for (size_t c = 0; c < outputs; c++) {
            const float scale = gain[c] / std::sqrt(variance[c] + 1e-5f);
            for (size_t i = 0; i < depth; i++) folded[c * depth + i] *= scale;
            folded.push_back(bias[c] - mean[c] * scale);
        }
        Op op = windowed(Op::convolution, x, channels, window, stride);
        op.relu = relu;
        return append({op, {x}, std::move(folded)});
    }

    size_t residual_block(size_t x, const std::string& name, int channels, int stride) {
        size_t y = convolution(x, name + ".conv1", name + ".bn1", channels, 3, stride, true);
        y = convolution(y, name + ".conv2", name + ".bn2", channels, 3, 1, false);
        if (stride != 1) x = convolution(x, name + ".downsample.0", name + ".downsample.1", channels, 1, stride, false);
        return append({{Op::add, shape(y), shape(y), 1, 1, true}, {x, y}, {}});
    }

    /// A linear layer is the convolution of a single pixel.
    size_t linear(size_t x, const std::string& name, int outputs) {
        std::vector<float> all = weights(name + ".weight", {size_t(outputs), shape(x).size()});
        for (float bias : weights(name + ".bias", {size_t(outputs)})) all.push_back(bias);
        return append({windowed(Op::convolution, x, outputs, 1, 1), {x}, std::move(all)});
    }
};

}  // namespace

Model resnet18(const Weights& weights) {
    Builder net{weights, {}};
    size_t x = net.convolution(0, "conv1", "bn1", 64, 7, 2, true);
    x = net.append({net.windowed(Op::max_pool, x, 64, 3, 2), {x}, {}});
    for (int layer = 1; layer <= 4; layer++) {
        const std::string name = "layer" + std::to_string(layer);
        x = net.residual_block(x, name + ".0", 32 << layer, layer == 1 ? 1 : 2);
        x = net.residual_block(x, name + ".1", 32 << layer, 1);
    }
    x = net.append({{Op::average_pool, net.shape(x), {512, 1, 1}}, {x}, {}});
    net.linear(x, "fc", num_classes);
    return std::move(net.model);
}

PlainLoop::PlainLoop(const Model& model) : model_(model) {
    std::vector<size_t> last_reader(model.size() + 1), busy_until;
    for (size_t i = 0; i < model.size(); i++) {
        for (size_t value : model[i].inputs) last_reader[value] = i;
    }
    for (size_t i = 0; i < model.size(); i++) {
        size_t buffer = 0;
        while (buffer < busy_until.size() && busy_until[buffer] >= i) buffer++;
        if (buffer == busy_until.size()) busy_until.emplace_back(), buffers_.emplace_back();
        busy_until[buffer] = last_reader[i + 1];
        buffers_[buffer].resize(std::max(buffers_[buffer].size(), model[i].op.out.size()));
        buffer_of_.push_back(buffer);
    }
}

std::vector<float> PlainLoop::run(const std::vector<float>& image, const std::function<bool(size_t)>& should_stop) {
    float* out = nullptr;
    for (size_t i = 0; i < model_.size(); i++) {
        if (should_stop && should_stop(i)) return {};
        std::vector<const float*> inputs;
        for (size_t value : model_[i].inputs) {
            inputs.push_back(value == 0 ? image.data() : buffers_[buffer_of_[value - 1]].data());
        }
        out = buffers_[buffer_of_[i]].data();
        compute(model_[i].op, model_[i].weights.data(), inputs, out);
    }
    return {out, out + model_.back().op.out.size()};
}
