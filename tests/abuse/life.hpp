// One whole life of a worker on a system that may refuse it anything.
#pragma once

#include "abuse.hpp"

struct Life {
    Config config = Config(2, 1, 1);
    /// Must be in the words of every refusal by the system.
    const char *cause = "";
    /// Whether the system refuses only once, so that each step must succeed when tried again.
    bool passing = false;
    /// Brings the hardship on, and takes it away for the checks that follow destroy.
    void (*begin)() = [] {}, (*end)() = [] {};

    /// Starts a worker, grows it (staging, a descriptor, threads, a replacement) and destroys it, in
    /// a host of its own. Each step gives the right result or a listed error, and nothing is left.
    /// Returns whether every step succeeded.
    bool run() const { return finish(start()); }

    Host start() const;
    static bool finish(const Host &host);
};
