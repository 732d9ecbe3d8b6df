// The specification as an oracle: a program's tasks run one by one on private bytes, with a poison
// mark per byte. Where the contract leaves a choice (a kill from outside), it follows what happened.
#pragma once

#include <atomic>
#include <map>
#include <numeric>

#include "program.hpp"
#include "worker.hpp"

namespace test {

/// What an op really did. It lives in the arena, and the tasks write it without declaring it.
struct Record {
    /// Calls of its function, by all members and attempts.
    std::atomic<uint32_t> runs;
    /// The calls of a group's members that have succeeded, which says whose turn it is.
    std::atomic<uint32_t> turn;
    /// Of what its members read, so that a stale read shows even if its output is overwritten.
    std::atomic<uint64_t> digest;
};

class Model {
  public:
    std::vector<std::vector<uint8_t>> bytes, poison;
    /// Ops that only a kill from outside can have ended.
    uint32_t killed = 0;

    Model(const Program &program, const Record *records) : program(program), records(records), failed(program.ops.size()) {
        for (const Buffer &buffer : program.buffers) bytes.emplace_back(buffer.bytes);
        poison = bytes;
    }

    /// Checks the status and the record of the next op in submit order, and takes on its effect.
    void advance(uint32_t index, DistStatus status) {
        const Op &op = program.ops[index];
        Run run{bytes, {}, {}};
        play(index, 1 + op.inner, run);
        if (const uint32_t statuses = allowed(index, run.order); !(statuses & bit(status)))
            FAIL("op %u gave %s; the statuses allowed are, as bits, %#x", index, dist_status_name(status), statuses);
        killed += status == DIST_WORKER_DIED && !crashes(run.order);
        for (uint32_t i = index; i <= index + op.inner; i++) {
            check_runs(i, uint32_t(std::count(run.order.begin(), run.order.end(), i)), status, op.inner, op.has(&Use::is_reduced));
            if (status != DIST_OK) mark_written(i, true);
            else if (run.digests[i] != records[i].digest) FAIL("op %u did not read the bytes that a serial run gives it", i);
        }
        if (status == DIST_OK) {
            bytes = std::move(run.bytes);
            for (uint32_t i : run.order)
                if (program.ops[i].kind == Op::Plain) mark_written(i, false);
        }
        failed[index] = status != DIST_OK;
        if (first_failure == DIST_OK) first_failure = status;
    }

    /// What a drain must return. Poison is the caller's to clear, as it settles those bytes.
    DistStatus drain() {
        DistStatus status = first_failure;
        first_failure = DIST_OK;
        return status;
    }

  private:
    const Program &program;
    const Record *records;
    std::vector<char> failed;
    DistStatus first_failure = DIST_OK;

    /// The marks in `poison`. A task that commutes may have run before one that left the second.
    enum : uint8_t { POISONED = 1, POISONED_BY_COMMUTING = 2 };

    /// Ops as they run one after another. A conditional may leave some out, or repeat them.
    using Order = std::vector<uint32_t>;

    /// What comes of an op, with those inside it, if none fails.
    struct Run {
        std::vector<std::vector<uint8_t>> bytes;
        Order order;
        std::map<uint32_t, uint64_t> digests;
    };

    static uint32_t bit(DistStatus status) { return 1u << status; }

    bool crashes(const Order &order) const {
        for (uint32_t i : order)
            if (program.ops[i].crashes) return true;
        return false;
    }

    static bool reads_poison(const Op &op, const std::vector<std::vector<uint8_t>> &marks, bool may_commute = false) {
        bool found = false;
        for (const Use &use : op.uses) {
            uint8_t fatal = may_commute && use.commutes() ? POISONED : POISONED | POISONED_BY_COMMUTING;
            if (use.access != DIST_OUT) use.each_byte([&](uint32_t at) { found |= marks[use.buffer][at] & fatal; });
        }
        return found;
    }

    /// Whether a conditional of the launch `index` has a body that uses poison. The launch may then be
    /// cancelled, since what runs is not known beforehand.
    bool may_branch_into_poison(uint32_t index) const {
        bool found = false;
        for (uint32_t i = index + 1; i <= index + program.ops[index].inner; i += 1 + program.ops[i].inner)
            for (uint32_t in_body = i + 1; in_body <= i + program.ops[i].inner; in_body++)
                for (const Use &use : program.ops[in_body].uses)
                    if (program.buffers[use.buffer].origin != Buffer::Temporary) use.each_byte([&](uint32_t at) { found |= poison[use.buffer][at]; });
        return found;
    }

    /// The statuses that an op, with those inside it, can have once it has started.
    uint32_t own_statuses(const Order &order) const {
        uint32_t certain = 0, possible = 0;
        for (uint32_t i : order) {
            const Op &part = program.ops[i];
            uint32_t own = bit(part.crashes ? DIST_WORKER_DIED : DIST_TASK_FAILED);
            if (part.bad_attempts > part.retries) certain |= own;
            if (killable(part)) possible |= bit(DIST_WORKER_DIED) | (part.bad_attempts ? own : 0);
        }
        return possible | (certain ? certain : bit(DIST_OK));
    }

    /// Whether a later op that commutes on the same bytes may fail first.
    bool may_be_overtaken_by_a_failure(uint32_t index) const {
        for (uint32_t later = index + 1 + program.ops[index].inner; later < program.ops.size(); later += 1 + program.ops[later].inner) {
            Order order(1 + program.ops[later].inner);
            std::iota(order.begin(), order.end(), later);
            for (const Use &own : program.ops[index].uses)
                for (const Use &its : program.ops[later].uses)
                    if (own.commutes() && its.commutes() && own.buffer == its.buffer && own.offset == its.offset && own_statuses(order) != bit(DIST_OK)) return true;
        }
        return false;
    }

    uint32_t allowed(uint32_t index, const Order &order) const {
        const Op &op = program.ops[index];
        bool cancelled = reads_poison(op, poison, true);
        for (uint32_t earlier : op.after) cancelled |= failed[earlier];
        if (op.kind == Op::Launch) {
            // A launch is cancelled if one of its tasks would be.
            auto left = poison;
            for (uint32_t i : order) {
                cancelled |= reads_poison(program.ops[i], left);
                for (const Use &use : program.ops[i].uses)
                    if (use.access == DIST_OUT) use.each_byte([&](uint32_t at) { left[use.buffer][at] = false; });
            }
        }
        // An event may be given its own failure before it learns of another.
        // A reducing task may have run, and failed, before the one that cancels it.
        if (cancelled && op.has(&Use::is_reduced)) return bit(DIST_CANCELLED) | (own_statuses(order) & ~bit(DIST_OK));
        if (cancelled) return bit(DIST_CANCELLED) | (op.kind == Op::Event && op.bad_attempts ? bit(DIST_TASK_FAILED) : 0);
        bool may_be_cancelled = op.has(&Use::commutes) && (reads_poison(op, poison) || may_be_overtaken_by_a_failure(index));
        may_be_cancelled |= op.kind == Op::Launch && may_branch_into_poison(index);
        return own_statuses(order) | (may_be_cancelled ? bit(DIST_CANCELLED) : 0);
    }

    bool killable(const Op &op) const { return program.recipe.kills && program.is_child(op.type); }

    /// The op is run this many `times`, if nothing fails.
    void check_runs(uint32_t index, uint32_t times, DistStatus status, bool in_composite, bool is_reducing) const {
        const Op &op = program.ops[index];
        uint32_t runs = records[index].runs, most = times * op.members * (1 + op.retries), least = 0;
        if (op.indices) most = times * op.indices;
        if (op.kind != Op::Plain || status == DIST_CANCELLED) {
            if (op.kind != Op::Plain || !is_reducing) most = 0;
        } else if (op.indices) {
            least = status == DIST_OK ? most : 0;
        } else if (status == DIST_OK) {
            least = times ? times * op.members + op.bad_attempts : 0;
            if (!killable(op)) most = least;
        } else if (!killable(op) && !in_composite) {
            least = 1 + op.retries;
        }
        if (runs < least || runs > most)
            FAIL("op %u (%s) ran %u times, not %u to %u", index, dist_status_name(status), runs, least, most);
    }

    void mark_written(uint32_t index, bool poisoned) {
        for (const Use &use : program.ops[index].uses)
            if (use.access != DIST_IN) use.each_byte([&](uint32_t at) {
                uint8_t &mark = poison[use.buffer][at];
                mark = use.commutes() ? mark | (poisoned ? POISONED_BY_COMMUTING : 0) : poisoned;
            });
    }

    /// Adds `count` ops to `run`.
    void play(uint32_t first, uint32_t count, Run &run) const {
        for (uint32_t i = first; i < first + count; i++) {
            const Op &op = program.ops[i];
            run.order.push_back(i);
            if (op.kind == Op::Plain) play_task(i, run);
            if (op.kind == Op::Conditional) play_conditional(i, run), i += op.inner;
        }
    }

    void play_conditional(uint32_t index, Run &run) const {
        const Op &op = program.ops[index];
        const auto condition = [&] {
            uint32_t value;
            std::memcpy(&value, &run.bytes[op.uses[0].buffer][op.uses[0].offset], sizeof value);
            return value;
        };
        if (op.conditional == DIST_CONDITIONAL_WHILE) {
            while (condition()) play(index + 1, op.inner, run);
        } else if (const uint32_t body = op.conditional == DIST_CONDITIONAL_IF ? !condition() : condition(); body < op.bodies.size()) {
            play(std::accumulate(op.bodies.begin(), op.bodies.begin() + body, index + 1), op.bodies[body], run);
        }
    }

    void play_task(uint32_t index, Run &run) const {
        const Op &op = program.ops[index];
        std::vector<DistArg> args;
        for (const Use &use : op.uses) args.push_back(use.at(run.bytes[use.buffer].data() + use.offset));
        size_t each = op.split ? args.size() / op.members : args.size();
        uint64_t digest = 0;
        if (op.indices) digest = compute_chunk(op, args.data(), 0, op.indices, op.salt);
        for (uint32_t rank = 0; rank < op.members && !op.indices; rank++)
            digest = scramble(digest) + compute(args.data() + (op.split ? rank * each : 0), each, op.salt + rank, op.uses.data() + (op.split ? rank * each : 0));
        // A record has the sum over all chunks of a loop, and the last run of any other task.
        run.digests[index] = (op.indices ? run.digests[index] : 0) + digest;
    }
};

}  // namespace test
