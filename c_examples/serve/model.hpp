// A network as a list of operators, ResNet-18 in that form, and the plain loop that runs one.
#pragma once

#include <vector>

#include "kernels.hpp"
#include "weights.hpp"

/// One operator. Value 0 is the image, and value i + 1 is the output of node i.
struct Node {
    Op op;
    std::vector<size_t> inputs;
    std::vector<float> weights;
};

/// Each node comes after its inputs, and the last one gives the logits.
using Model = std::vector<Node>;

constexpr Shape image_shape{3, 224, 224};
constexpr int num_classes = 1000;

/// Its parameters have the names that torchvision and timm give them.
Model resnet18(const Weights& weights);

/// Runs a model's nodes in order on the calling thread. It reuses a value's memory after its last use.
class PlainLoop {
public:
    explicit PlainLoop(const Model& model);

    /// Gives the logits, or nothing if `should_stop(index)` is true before some node.
    std::vector<float> run(const std::vector<float>& image, const std::function<bool(size_t)>& should_stop = {});

private:
    const Model& model_;
    std::vector<std::vector<float>> buffers_;
    /// For each node, the buffer that it writes.
    std::vector<size_t> buffer_of_;
};
