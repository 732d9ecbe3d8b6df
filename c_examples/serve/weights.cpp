#include "weights.hpp"

#include <cmath>
#include <cstdint>
#include <fstream>
#include <memory>
#include <nlohmann/json.hpp>
#include <numeric>
#include <random>
#include <stdexcept>

namespace {

size_t size_of(const std::vector<size_t>& shape) {
    return std::accumulate(shape.begin(), shape.end(), size_t(1), std::multiplies());
}

/// The format is little-endian: the length of a header in 8 bytes, that header in JSON, and the data.
class Safetensors {
public:
    explicit Safetensors(const std::string& path) : path_(path), file_(path, std::ios::binary) {
        require(file_.is_open(), "the file cannot be opened");
        uint64_t length = 0;
        require(read(0, &length, sizeof length) && length <= longest_header, "this is not a safetensors file");
        std::string text(length, ' ');
        require(read(sizeof length, text.data(), length), "the file ends inside its header");
        header_ = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
        require(header_.is_object(), "the header is not a JSON object");
        data_ = sizeof length + length;
    }

    std::vector<float> tensor(const std::string& name, const std::vector<size_t>& shape) {
        require(header_[name].is_object(), "there is no tensor " + name);
        nlohmann::json &entry = header_[name], &offsets = entry["data_offsets"];
        const nlohmann::json wanted = shape;
        require(entry["dtype"] == "F32", name + " has the type " + entry["dtype"].dump() + ", not \"F32\"");
        require(entry["shape"] == wanted, name + " has the shape " + entry["shape"].dump() + ", not " + wanted.dump());

        std::vector<float> values(size_of(shape));
        const size_t bytes = values.size() * sizeof(float);
        require(offsets.is_array() && offsets[0].is_number_unsigned(), name + " has no data_offsets");
        const uint64_t begin = offsets[0];
        require(begin < INT64_MAX && offsets[1] == begin + bytes, "the data_offsets of " + name + " do not fit its shape");
        require(read(data_ + begin, values.data(), bytes), "the file ends inside " + name);
        return values;
    }

private:
    /// The format's own limit.
    static constexpr uint64_t longest_header = 100'000'000;

    bool read(uint64_t offset, void* to, size_t bytes) {
        return bool(file_.seekg(offset).read(static_cast<char*>(to), bytes));
    }
    void require(bool condition, const std::string& otherwise) const {
        if (!condition) throw std::runtime_error(path_ + ": " + otherwise);
    }

    std::string path_;
    std::ifstream file_;
    nlohmann::json header_;
    uint64_t data_ = 0;
};

}  // namespace

Weights read_safetensors(const std::string& path) {
    return [file = std::make_shared<Safetensors>(path)](const auto& name, const auto& shape) {
        return file->tensor(name, shape);
    };
}

Weights generate_weights() {
    return [](const std::string& name, const std::vector<size_t>& shape) {
        std::vector<float> values(size_of(shape));
        // A filter keeps the variance of its input. A batch norm's factors are near 1, and the rest near 0.
        const bool is_filter = shape.size() > 1;
        const std::string role = name.substr(name.rfind('.') + 1);
        const float mean = !is_filter && (role == "weight" || role == "running_var") ? 1 : 0;
        const float spread = is_filter ? std::sqrt(3.0f * shape[0] / values.size()) : 0.1f;
        std::minstd_rand random(std::hash<std::string>()(name));
        std::uniform_real_distribution<float> uniform(mean - spread, mean + spread);
        for (float& value : values) value = uniform(random);
        return values;
    };
}
