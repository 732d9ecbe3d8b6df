// Where a network's parameters come from.
#pragma once

#include <functional>
#include <string>
#include <vector>

/// Gives the tensor that PyTorch calls `name`. Throws if there is none of that `shape`.
using Weights = std::function<std::vector<float>(const std::string& name, const std::vector<size_t>& shape)>;

/// Reads 32-bit floats from a safetensors file.
Weights read_safetensors(const std::string& path);

/// Makes up parameters that keep the activations finite. They are the same in every run.
Weights generate_weights();
