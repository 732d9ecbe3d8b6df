// Seeded collectives and their serial results. Every rank can work out the input of every other.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "common.hpp"

using Bytes = std::vector<unsigned char>;

constexpr int DTYPES = 13;
constexpr size_t SIZES[DTYPES] = {4, 2, 4, 2, 1, 1, 2, 8, 8, 2, 4, 8, 16};

struct Random {
    uint64_t state;
    uint64_t next() {
        uint64_t bits = state += 0x9E3779B97F4A7C15;
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9, bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
        return bits ^ bits >> 31;
    }
    uint64_t below(uint64_t limit) { return next() % limit; }
};

template <class To, class From> To bits_of(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

template <class T> T load(const unsigned char *at) {
    T value;
    std::memcpy(&value, at, sizeof value);
    return value;
}

/// `Wide` is `T`, or for an integer a type without a sign in which it wraps.
template <class T, class Wide> T combine(int op, T a, T b) {
    if (op == DIST_OP_SUM) return T(Wide(a) + Wide(b));
    if (op == DIST_OP_PRODUCT) return T(Wide(a) * Wide(b));
    return b != b || (op == DIST_OP_MAX ? b > a : b < a) ? b : a;
}

template <class T, class Wide = unsigned __int128>
void fold(int op, const std::vector<const unsigned char *> &from, size_t at, unsigned char *to) {
    T total = load<T>(from[0] + at);
    for (size_t rank = 1; rank < from.size(); rank++) total = combine<T, Wide>(op, total, load<T>(from[rank] + at));
    if (total != total) total = T(std::nan(""));
    std::memcpy(to + at, &total, sizeof total);
}

/// A half type with so many bits of fraction, by its definition.
inline double half_value(uint16_t bits, int fraction) {
    int top = 0x7FFF >> fraction, exponent = (bits & 0x7FFF) >> fraction, low = bits & ((1 << fraction) - 1);
    double value = std::ldexp(low + (exponent ? 1 << fraction : 0), std::max(exponent, 1) - top / 2 - fraction);
    if (exponent == top) value = low ? NAN : INFINITY;
    return bits >> 15 ? -value : value;
}

inline uint16_t nearest_half(double value, int fraction) {
    int top = 0x7FFF >> fraction, infinity = top << fraction, sign = std::signbit(value) << 15;
    if (value != value) return infinity | 1 << (fraction - 1);
    if (value == 0 || std::isinf(value)) return sign | (value == 0 ? 0 : infinity);
    int exponent = std::max(std::ilogb(value) + top / 2, 1);
    int units = int(std::nearbyint(std::ldexp(std::fabs(value), top / 2 + fraction - exponent)));
    return sign | std::min(((exponent - 1) << fraction) + units, infinity);
}

template <int FRACTION>
void fold_halves(int op, const std::vector<const unsigned char *> &from, size_t at, unsigned char *to) {
    auto value = [&](size_t rank) { return float(half_value(load<uint16_t>(from[rank] + at), FRACTION)); };
    float total = value(0);
    for (size_t rank = 1; rank < from.size(); rank++) total = combine<float, float>(op, total, value(rank));
    uint16_t bits = nearest_half(total, FRACTION);
    std::memcpy(to + at, &bits, 2);
}

inline void (*const FOLDS[DTYPES])(int, const std::vector<const unsigned char *> &, size_t, unsigned char *) = {
    fold<float, float>, fold_halves<10>, fold<int32_t>,  fold<int16_t>,  fold<int8_t>,         fold<uint8_t>, fold_halves<7>,
    fold<int64_t>,      fold<uint64_t>,  fold<uint16_t>, fold<uint32_t>, fold<double, double>, fold<__int128>};

/// One collective of `ranks` ranks.
struct Trial {
    int pattern, dtype, op;
    uint32_t ranks, root = 0;
    uint64_t count = 0, seed = 0;
    bool in_place = false, uneven = false;
    /// Empty, or the host of each rank.
    std::vector<uint32_t> hosts = {};

    bool reduces() const { return pattern <= DIST_REDUCE_SCATTER; }
    bool scatters() const { return pattern == DIST_REDUCE_SCATTER || pattern == DIST_SCATTER || pattern == DIST_ALL_TO_ALL; }
    bool gathers() const { return pattern == DIST_ALL_GATHER || pattern == DIST_ALL_TO_ALL; }
    bool gives(uint32_t rank) const { return rank == root || (pattern != DIST_BROADCAST && pattern != DIST_SCATTER); }
    bool gets(uint32_t rank) const { return rank == root || pattern != DIST_REDUCE; }
    size_t part() const { return count * SIZES[dtype]; }
    size_t send_bytes() const { return part() * (scatters() ? ranks : 1); }
    size_t recv_bytes() const { return part() * (gathers() ? ranks : 1); }

    /// The elements that `from` gives to `to`. Uneven parts begin where even ones would.
    uint64_t flow(uint32_t from, uint32_t to) const {
        return uneven ? Random{seed + (gathers() ? from : 0) * 8 + (scatters() ? to : 0)}.below(count + 1) : count;
    }

    Bytes input(uint32_t rank) const {
        Bytes bytes(send_bytes() + 8);
        Random random{seed * 8 + rank};
        for (size_t at = 0; at + 8 <= bytes.size(); at += 8) {
            uint64_t word = random.next();
            // Floats of like size, so that the order of a sum shows.
            if (seed % 2) word = (word & 0x81FF81FF81FF81FF) | 0x3E003E003E003E00;
            std::memcpy(&bytes[at], &word, 8);
        }
        return bytes.resize(send_bytes()), bytes;
    }

    /// Reduces `count` elements of `parts`: those of each host, and then the hosts by their first ranks.
    void reduce(const std::vector<const unsigned char *> &parts, uint64_t count, unsigned char *to) const {
        auto fold_all = [&](const std::vector<const unsigned char *> &from, unsigned char *to) {
            if (from.size() == 1) std::copy_n(from[0], count * SIZES[dtype], to);
            else for (size_t at = 0; at < count; at++) FOLDS[dtype](op, from, at * SIZES[dtype], to);
        };
        std::vector<Bytes> totals(ranks, Bytes(hosts.empty() ? 0 : part()));
        std::vector<const unsigned char *> firsts;
        for (auto first = hosts.begin(); first != hosts.end(); ++first) {
            if (std::find(hosts.begin(), first, *first) != first) continue;
            std::vector<const unsigned char *> own;
            for (uint32_t rank = 0; rank < ranks; rank++)
                if (hosts[rank] == *first) own.push_back(parts[rank]);
            unsigned char *total = totals[firsts.size()].data();
            fold_all(own, total), firsts.push_back(total);
        }
        fold_all(hosts.empty() ? parts : firsts, to);
    }

    /// What the receive buffer of `rank`, which held `result`, must come to hold.
    Bytes expected(uint32_t rank, Bytes result) const {
        if (!gets(rank) || count == 0) return result;
        std::vector<Bytes> inputs(ranks);
        std::vector<const unsigned char *> parts;
        for (uint32_t from = 0; from < ranks; from++) {
            if (!gives(from)) continue;
            inputs[from] = input(from);
            parts.push_back(inputs[from].data() + (scatters() ? rank * part() : 0));
            std::memcpy(&result[gathers() ? from * part() : 0], parts.back(), flow(from, rank) * SIZES[dtype]);
        }
        if (reduces()) reduce(parts, flow(0, rank), result.data());
        return result;
    }
};

/// The room that a rank needs for any trial.
constexpr size_t ROOM = 4 << 20;

/// The buffers of one rank in a trial, at any alignment.
struct Side {
    const Trial &trial;
    uint32_t rank;
    unsigned char *send, *recv;
    Bytes wanted;

    Side(const Trial &trial, uint32_t rank, unsigned char *room) : trial(trial), rank(rank) {
        Random random{trial.seed + rank};
        send = room + ROOM / 4 + random.below(64), recv = room + ROOM / 2 + random.below(64);
        if (trial.in_place) send = recv + (int(trial.gathers()) - int(trial.scatters())) * ptrdiff_t(rank * trial.part());
        std::memset(recv, 0xA5, trial.recv_bytes() + 16);
        if (trial.count) std::memcpy(send, trial.input(rank).data(), trial.send_bytes());
        wanted = trial.expected(rank, Bytes(recv, recv + trial.recv_bytes() + 16));
    }

    DistCollective call() const {
        DistCollective call = collective(trial.pattern, trial.dtype, trial.count);
        return call.op = trial.op, call.root = trial.root, call;
    }

    void check() const {
        if (std::memcmp(recv, wanted.data(), wanted.size()))
            FAIL("rank %u of %u: pattern %d, type %d, op %d, count %lu, in place %d, uneven %d, seed %lu", rank,
                 trial.ranks, trial.pattern, trial.dtype, trial.op, trial.count, trial.in_place, trial.uneven, trial.seed);
    }
};

/// Every pattern, type and operation, with counts on both sides of each size at which the method changes.
inline std::vector<Trial> trials(uint32_t ranks, uint64_t seed) {
    std::vector<Trial> all;
    Random random{seed * 8 + ranks};
    for (int pattern = 0; pattern < DIST_BARRIER; pattern++)
        for (int dtype = 0; dtype < DTYPES; dtype++)
            for (int op = 0; op < (pattern <= DIST_REDUCE_SCATTER ? 4 : 1); op++) {
                Trial trial{pattern, dtype, op, ranks, uint32_t(random.below(ranks))};
                const uint64_t limits[] = {2 * SIZES[dtype], 100, 2048, 6000};
                bool is_large = (dtype + op * DTYPES) % (trial.reduces() ? 26 : 7) == int((seed + ranks) % 7);
                trial.count = (is_large ? 132000 + random.below(60000) : random.below(limits[random.below(4)])) / SIZES[dtype];
                trial.seed = random.next() >> 8, trial.in_place = random.below(2);
                trial.uneven = pattern != DIST_SCATTER && (trial.scatters() || trial.gathers()) && random.below(3) == 0;
                all.push_back(trial);
            }
    return all;
}
