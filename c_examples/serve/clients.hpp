// The clients that send requests to a server, check its answers, and print what they have measured.
#pragma once

#include <chrono>
#include <functional>
#include <vector>

#include "model.hpp"

constexpr int num_clients = 4, num_chips = 2;

/// The node in which a faulty request crashes, and how long an impatient client waits.
constexpr size_t faulty_node = 12;
constexpr std::chrono::milliseconds patience(5);

struct Request {
    enum Kind { ordinary, faulty, impatient };
    Kind kind;
    const std::vector<float>& image;
};

struct Reply {
    enum Outcome { served, crashed, cancelled };
    Outcome outcome;
    std::vector<float> logits = {};
};

/// What the command line asks for.
struct Settings {
    /// Throws at an argument that it does not understand.
    Settings(int argc, char** argv);

    Weights weights = generate_weights();
    int requests = 400;
    /// Of this many requests, one is faulty and one impatient. 0 means none.
    int fault_period = 50;
};

class Clients {
public:
    /// Makes a few images, and finds their logits with the plain loop.
    explicit Clients(const Model& model);

    /// Calls `server` from `num_clients` threads, and prints the figures. Throws if a reply is wrong.
    void run(const Settings& settings, const std::function<Reply(const Request&)>& server) const;

private:
    std::vector<std::vector<float>> images_, logits_;
};
