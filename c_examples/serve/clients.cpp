#include "clients.hpp"

#include <algorithm>
#include <atomic>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <future>
#include <random>
#include <stdexcept>

#include "memory.hpp"

namespace {

using Clock = std::chrono::steady_clock;

/// More than there are clients, so requests that are in flight together have different logits.
constexpr int num_images = 7;

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

int parse_count(const std::string& option, const std::string& text, int least) {
    constexpr int most = 10'000'000;
    int count = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
    if (error == std::errc() && *end == '\0' && count >= least && count <= most) return count;
    throw std::invalid_argument(option + " takes a number from " + std::to_string(least) + " to " +
                                std::to_string(most) + ", not '" + text + "'");
}

Request::Kind kind_of(int request, int period) {
    if (period != 0 && request % period == period - 1) return Request::faulty;
    if (period != 0 && request % period == period / 2) return Request::impatient;
    return Request::ordinary;
}

/// An impatient client may be served in time. Any other request has only one right outcome.
bool is_right(const Request& request, const Reply& reply, const std::vector<float>& logits) {
    if (request.kind == Request::faulty) return reply.outcome == Reply::crashed;
    if (request.kind == Request::impatient && reply.outcome == Reply::cancelled) return true;
    return reply.outcome == Reply::served && reply.logits == logits;
}

/// Calls `send(0)` to `send(count - 1)` from the client threads, and gives the peak memory meanwhile.
size_t send_all(int count, const std::function<void(int)>& send) {
    std::atomic<int> next{0};
    std::vector<std::future<void>> clients;
    for (int client = 0; client < num_clients; client++) {
        clients.push_back(std::async(std::launch::async, [&] {
            for (int request = next++; request < count; request = next++) send(request);
        }));
    }
    // A sample takes several milliseconds of a core, so they are rare.
    size_t peak = 0;
    for (auto& client : clients) {
        while (client.wait_for(std::chrono::seconds(1)) != std::future_status::ready) {
            peak = std::max(peak, memory_with_children());
        }
        client.get();
    }
    return peak;
}

}  // namespace

Settings::Settings(int argc, char** argv) {
    for (int i = 1; i < argc; i += 2) {
        const std::string option = argv[i], value = i + 1 < argc ? argv[i + 1] : "";
        if (option == "--weights") {
            weights = read_safetensors(value);
        } else if (option == "--requests") {
            requests = parse_count(option, value, 1);
        } else if (option == "--fault-period") {
            fault_period = value == "0" ? 0 : parse_count(option, value, 3);
        } else {
            throw std::invalid_argument("unknown option '" + option + "'");
        }
    }
}

Clients::Clients(const Model& model) {
    PlainLoop loop(model);
    std::minstd_rand random;
    std::normal_distribution<float> normal;
    for (int i = 0; i < num_images; i++) {
        for (float& pixel : images_.emplace_back(image_shape.size())) pixel = normal(random);
        for (float logit : logits_.emplace_back(loop.run(images_[i]))) {
            if (!std::isfinite(logit)) throw std::runtime_error("the weights give logits that are not finite");
        }
    }
}

void Clients::run(const Settings& settings, const std::function<Reply(const Request&)>& server) const {
    const auto send = [&](int number, Request::Kind kind) {
        const Request request{kind, images_[number % num_images]};
        const Reply reply = server(request);
        if (!is_right(request, reply, logits_[number % num_images])) {
            throw std::runtime_error("request " + std::to_string(number) + " got a wrong reply");
        }
        return reply.outcome;
    };
    send_all(num_clients, [&](int number) { send(number, Request::ordinary); });  // To warm up.

    std::vector<Reply::Outcome> outcomes(settings.requests);
    std::vector<double> times(settings.requests);
    const auto start = Clock::now();
    const size_t peak = send_all(settings.requests, [&](int number) {
        const auto sent = Clock::now();
        outcomes[number] = send(number, kind_of(number, settings.fault_period));
        times[number] = seconds_since(sent);
    });
    const double seconds = seconds_since(start);

    std::vector<double> latencies;
    for (int i = 0; i < settings.requests; i++) {
        if (outcomes[i] == Reply::served) latencies.push_back(1e3 * times[i]);
    }
    std::sort(latencies.begin(), latencies.end());
    const auto percentile = [&](size_t percent) { return latencies[(latencies.size() * percent + 99) / 100 - 1]; };
    const auto count = [&](Reply::Outcome outcome) { return std::count(outcomes.begin(), outcomes.end(), outcome); };
    std::printf("requests: %zu served with the plain loop's logits, %td crashed, %td cancelled\n", latencies.size(),
                count(Reply::crashed), count(Reply::cancelled));
    std::printf("requests per second: %.2f\n", latencies.size() / seconds);
    std::printf("median latency: %.1f ms\n", percentile(50));
    std::printf("99th-percentile latency: %.1f ms\n", percentile(99));
    std::printf("peak memory: %zu MiB\n", std::max(peak, memory_with_children()) >> 20);
}
