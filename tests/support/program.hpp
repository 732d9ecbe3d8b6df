// Random programs for the property tests: plain data, made from a seed. runner.hpp runs one on a
// worker, and model.hpp says what should have come of it.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "boxes.hpp"

namespace test {

inline uint64_t scramble(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

struct Random {
    uint64_t state;
    uint64_t next() { return scramble(state += 0x9e3779b97f4a7c15); }
    uint32_t below(size_t bound) { return uint32_t(next() % bound); }
    uint32_t between(uint32_t low, uint32_t high) { return low + below(high - low + 1); }
    bool percent(uint32_t chance) { return below(100) < chance; }
};

struct Buffer {
    /// `Fresh` comes from a DIST_OUT argument, `Late` from an allocation in mid-program. The
    /// caller never sees a `Temporary` of a graph, or the `Example` that stands for an argument of one.
    enum Origin { Arena, Heap, Fresh, Late, Temporary, Example } origin;
    uint32_t bytes;
    /// The row length when it is used as a matrix.
    uint32_t width;
};

/// How a use with DIST_INOUT updates its bytes without an order: it adds to them with DIST_COMMUTE, or is
/// reduced with one of two built-in operations or with a registered one.
enum class Update { None, Commute, Sum, Max, Xor };

/// What a task does to the condition of a branch or a loop: it sets it from what it has read, or lowers it.
enum class Control { None, Decides, CountsDown };

struct Use {
    uint32_t buffer, offset, bytes, rows, stride;
    DistAccess access;
    /// The argument asks for the buffer.
    bool creates = false;
    /// In a nested task: the argument of the parent that this one is part of.
    uint32_t parent_arg = 0;
    /// In a launch: the argument of the graph that this one is part of, if any.
    int32_t graph_arg = -1;
    /// With any dimensions it is a box, of elements of `bytes`.
    DistShape shape = {};
    Update update = Update::None;
    /// In a loop: the bytes from one index to the next. They are whole rows of a tile, or layers of a box
    /// along its first dimension.
    uint32_t step = 0;
    Control control = Control::None;

    /// It points to this use's shape.
    DistArg at(void *first) const {
        return {first, bytes, uint32_t(access), rows, stride, shape.num_dims ? uint32_t(DIST_ARG_BOX) : 0, {}, &shape};
    }

    bool commutes() const { return update == Update::Commute; }
    bool is_reduced() const { return update > Update::Commute; }

    /// Of `arg`, which is this use for `count` indices, the slice of the one with this `offset`. The
    /// shape of a box goes in `room`.
    DistArg slice(DistArg arg, uint32_t offset, uint32_t count, DistShape &room) const {
        if (!step) return arg;
        arg.ptr = static_cast<char *>(arg.ptr) + offset * step;
        if (shape.num_dims) room = *arg.shape, room.extents[0] -= (count - 1) * step / room.strides[0], arg.shape = &room;
        else if (rows > 1) arg.rows -= (count - 1) * step / stride;
        else arg.bytes -= (count - 1) * step;
        return arg;
    }

    template <class Visit>
    void each_byte(Visit visit) const {
        each_offset(at(nullptr), [&](size_t byte) { visit(uint32_t(offset + byte)); });
    }
};

/// The size of each argument of a graph. No buffer is smaller.
constexpr uint32_t BOUND_BYTES = 128;

struct Op {
    enum Kind { Plain, Event, Launch, Conditional } kind = Plain;
    DistWorkerType type = THREAD;
    std::vector<Use> uses;
    std::vector<uint32_t> after;
    uint64_t salt = 0;
    int32_t pin = -1, priority = 0;
    uint32_t members = 1, retries = 0, spin_us = 0;
    bool split = false;
    /// How many attempts go wrong, and whether by ending the process instead of by failing.
    uint32_t bad_attempts = 0;
    bool crashes = false;
    /// The ops nested in a task, or in a launch or a conditional at any depth. They follow it in `Program::ops`.
    uint32_t inner = 0;
    bool waits_for_inner = false;
    /// For a launch: the launch whose inner ops were captured. Its own differ from those by salts.
    uint32_t captured = 0;
    /// For a launch of a re-entrant graph: its buffers, which the uses of its inner ops lie in.
    bool is_reentrant = false;
    std::vector<Use> bound;
    /// For the launch that is captured: the graph is a captured launch of another, which has the ops.
    bool is_wrapped = false;
    /// Not 0 for a loop. Each index is like a member of a group, but on its own slices.
    uint32_t indices = 0, grain = 0;
    /// For a conditional, whose one use is its condition: its kind, and the number of ops in each body.
    DistConditionalType conditional = DIST_CONDITIONAL_IF;
    std::vector<uint32_t> bodies;

    bool has(bool (Use::*is)() const) const {
        for (const Use &use : uses)
            if ((use.*is)()) return true;
        return false;
    }
};

struct Step {
    enum Kind { Submit, Capture, Wait, Alloc, Free, ScopeBegin, ScopeEnd, Drain } kind;
    /// An op or a buffer.
    uint32_t subject = 0;
    /// For Wait and Drain: with a time limit, so that the caller runs no task.
    bool timed = false;
    /// For ScopeEnd: the buffers that end with it.
    std::vector<uint32_t> ended = {};
};

struct Recipe {
    uint32_t steps = 200;
    bool children = true, failures = false, crashes = false, launches = false;
    /// Some arguments commute or are reduced, and some tasks are loops.
    bool updates = false;
    /// Children are killed from outside while it runs.
    bool kills = false;
    /// From 4 on, the program runs on this many hosts: ranks if there is a `board`, which gives
    /// zeroed memory that they all share.
    int32_t level = 3;
    uint32_t hosts = 1;
    void *(*board)(size_t bytes) = nullptr;
    /// This many threads each run a program of their own on one worker. Some of them use a job.
    uint32_t clients = 1;
    /// One more worker of each type is busy throughout, and groups that need it wait. A program then
    /// ends only if no ready task waits behind those while another worker is idle.
    bool has_long_tasks = false;
};

struct Machine {
    int32_t level = 3;
    uint32_t threads = 1, subs = 0, chips = 0, window = 0;
    bool helping = true;

    uint32_t workers(DistWorkerType type) const { return type == THREAD ? threads : type == SUB ? subs : chips; }
    bool is_child(DistWorkerType type) const { return level >= 3 && type != THREAD; }
};

struct Program : Machine {
    Recipe recipe;
    std::vector<Buffer> buffers;
    std::vector<Op> ops;
    std::vector<Step> steps;
};

class Generator {
  public:
    /// It is for the same worker as `beside`, if that is given.
    static Program make(uint64_t seed, const Recipe &recipe, const Machine *beside = nullptr) { return Generator(seed, recipe, beside).program; }

  private:
    Random random;
    Program program;
    /// The buffers that last the whole program come first, in `program.buffers` and in `live`.
    uint32_t lasting = 0;
    std::vector<uint32_t> live, unscoped, submitted, captures;
    std::vector<std::vector<uint32_t>> scopes;
    /// Each program has a character of its own, so that some are all chains and some all tiles.
    uint32_t tile_percent, box_percent, read_percent, fancy_percent, sticky_percent, conditional_percent;
    DistWorkerType last_type = THREAD;
    /// The buffer that has the shape of a graph's argument; 0 until one is needed.
    uint32_t example = 0;
    /// The latest updates of lasting buffers. Later tasks repeat them, and so form sets.
    std::vector<Use> updates;

    Generator(uint64_t seed, const Recipe &recipe, const Machine *beside) : random{scramble(seed)} {
        program.recipe = recipe;
        if (beside) static_cast<Machine &>(program) = *beside;
        else choose_machine();
        tile_percent = 45 * random.below(3);
        box_percent = 45 * random.below(3);
        read_percent = 30 + 20 * random.below(3);
        fancy_percent = 8 * random.below(3);
        sticky_percent = 45 * random.below(3);
        conditional_percent = recipe.launches ? 8 * random.below(3) : 0;
        lasting = random.between(1, 5);
        for (uint32_t i = 0; i < lasting; i++) add_buffer(random.percent(60) ? Buffer::Arena : Buffer::Heap);
        while (program.steps.size() < recipe.steps) add_step();
        while (!scopes.empty()) end_scope();
        program.steps.push_back({Step::Drain, 0, random.percent(50)});
    }

    void choose_machine() {
        const uint32_t windows[] = {0, 0, 0, 1, 2, 7, 32};
        program.threads = random.between(1, 4);
        program.window = windows[random.below(7)];
        program.helping = random.percent(75);
        program.level = program.recipe.level;
        if (program.recipe.children) {
            program.subs = random.below(4);
            program.chips = random.between(program.subs ? 0 : 1, 2);
        } else if (program.level == 3 && random.percent(40)) {
            program.level = 2;
            program.chips = 1;
        }
    }

    uint32_t add_buffer(Buffer::Origin origin) {
        uint32_t width = 16 * random.between(2, 4);
        program.buffers.push_back({origin, width * 4 * random.between(1, origin <= Buffer::Heap ? 8 : 2), width});
        live.push_back(uint32_t(program.buffers.size() - 1));
        return live.back();
    }

    void forget(uint32_t buffer) {
        for (uint32_t &entry : live)
            if (entry == buffer) entry = live.back();
        live.pop_back();
    }

    void end_scope() {
        for (uint32_t buffer : scopes.back()) forget(buffer);
        program.steps.push_back({Step::ScopeEnd, 0, false, scopes.back()});
        scopes.pop_back();
    }

    void add_step() {
        uint32_t roll = random.below(100);
        if (roll < 3 && !submitted.empty()) {
            program.steps.push_back({Step::Wait, recent(), random.percent(50)});
        } else if (roll == 3 && (program.recipe.failures || program.recipe.kills || random.percent(40))) {
            program.steps.push_back({Step::Drain, 0, random.percent(50)});
        } else if (roll == 4) {
            unscoped.push_back(add_buffer(Buffer::Late));
            program.steps.push_back({Step::Alloc, unscoped.back()});
        } else if (roll > 4 && roll < 9 && !unscoped.empty()) {
            uint32_t &slot = unscoped[random.below(unscoped.size())];
            program.steps.push_back({Step::Free, slot});
            forget(slot);
            slot = unscoped.back();
            unscoped.pop_back();
        } else if (roll == 9 || roll == 10) {
            scopes.emplace_back();
            program.steps.push_back({Step::ScopeBegin});
        } else if (roll > 10 && roll < 15 && !scopes.empty()) {
            end_scope();
        } else {
            uint32_t index = uint32_t(program.ops.size());
            if (program.recipe.launches && random.percent(15)) add_launch();
            else if (random.percent(fancy_percent / 2)) add_event();
            else add_task();
            while (!submitted.empty() && random.percent(fancy_percent)) program.ops[index].after.push_back(recent());
            submitted.push_back(index);
            program.steps.push_back({Step::Submit, index});
        }
    }

    uint32_t recent() {
        size_t reach = random.percent(80) && submitted.size() > 8 ? 8 : submitted.size();
        return submitted[submitted.size() - 1 - random.below(reach)];
    }

    Use make_use(size_t among) { return use_of(live[random.below(among)]); }

    Use use_of(uint32_t index) {
        const Buffer &buffer = program.buffers[index];
        Use use{index, 0, buffer.bytes, 0, 0, random.percent(read_percent) ? DIST_IN : random.percent(50) ? DIST_OUT : DIST_INOUT};
        uint32_t height = buffer.bytes / buffer.width, roll = random.below(100);
        if (!random.percent(tile_percent)) {
            if (roll < 45) {
                use.bytes = 32;
                use.offset = 32 * random.below(buffer.bytes / 32);
            } else if (roll < 92) {
                use.bytes = random.below(97);
                use.offset = random.below(buffer.bytes - use.bytes);
            }
        } else if (random.percent(box_percent)) {
            make_box(use, buffer);
        } else if (roll < 50) {
            use = {index, 16 * random.below(buffer.width / 16) + 4 * buffer.width * random.below(height / 4), 16, 4, buffer.width, use.access};
        } else {
            use.stride = roll < 75 ? buffer.width : random.between(1, 100);
            use.bytes = random.between(1, use.stride);
            use.offset = random.below(buffer.bytes - use.bytes + 1);
            use.rows = random.between(1, 1 + (buffer.bytes - use.bytes - use.offset) / use.stride);
        }
        return use;
    }

    /// A slice of the buffer as a tensor: mostly of the one that has its rows, and else of any.
    void make_box(Use &use, const Buffer &buffer) {
        std::vector<size_t> tensor = {buffer.bytes / buffer.width / 4, 4, buffer.width / 8, 8};
        if (random.percent(25)) {
            tensor.clear();
            for (size_t room = buffer.bytes; room > 1 && tensor.size() < DIST_MAX_DIMS; room /= tensor.back())
                tensor.push_back(random.between(2, uint32_t(room < 5 ? room : 5)));
        }
        DistShape &shape = use.shape = Box(nullptr, tensor).shape;
        use.bytes = 1;
        for (size_t dim = 0; dim < shape.num_dims; dim++) {
            if (random.percent(25)) continue;
            uint32_t first = random.below(tensor[dim]), step = random.percent(80) ? 1 : random.between(2, 3);
            use.offset += uint32_t(first * shape.strides[dim]);
            shape.extents[dim] = random.percent(1) ? 0 : random.between(1, uint32_t(tensor[dim] - first - 1) / step + 1);
            shape.strides[dim] *= step;
        }
        size_t last = shape.num_dims - 1, other = random.below(shape.num_dims);
        if (random.percent(50) && shape.strides[last] == 1) {
            use.bytes = uint32_t(shape.extents[last]);
            shape.extents[last] = 1;
        }
        std::swap(shape.extents[last], shape.extents[other]);
        std::swap(shape.strides[last], shape.strides[other]);
    }

    /// A task with no arguments yet.
    Op make_task() {
        Op op;
        op.salt = random.next();
        if (!random.percent(sticky_percent)) {
            const DistWorkerType types[] = {THREAD, SUB, CHIP};
            do last_type = types[random.below(3)];
            while (program.workers(last_type) == 0);
        }
        op.type = last_type;
        uint32_t workers = program.workers(op.type);
        if (random.percent(fancy_percent)) op.members = random.between(1, workers);
        if (random.percent(fancy_percent)) op.pin = int32_t(random.below(workers - op.members + 1));
        if (random.percent(fancy_percent)) op.priority = int32_t(random.below(7)) - 3;
        if (random.percent(program.recipe.kills ? 60 : 15)) op.spin_us = random.below(200);
        // Long enough for a host's backlog to be recalled.
        if (program.recipe.level > 3 && op.salt % 41 == 0) op.spin_us = 7000;
        if (program.recipe.failures && random.percent(2)) {
            op.bad_attempts = random.between(1, 2);
            op.crashes = program.recipe.crashes && program.is_child(op.type) && random.percent(50);
        }
        return op;
    }

    void add_uses(Op &op, size_t among) {
        op.split = op.members > 1 && random.percent(50);
        uint32_t count = op.split ? op.members * random.between(1, 2) : random.below(5);
        while (op.uses.size() < count) op.uses.push_back(make_use(among));
        if (program.recipe.updates) add_updates(op);
        if (program.recipe.updates && op.members == 1 && op.pin < 0 && random.percent(25)) return make_loop(op);
        if (op.members == 1 && random.percent(op.bad_attempts || program.recipe.kills ? 60 : 5) && !reads_what_it_writes(op))
            op.retries = random.between(1, 3);
    }

    /// Turns some uses into updates. A reduced one gets its buffer to itself.
    void add_updates(Op &op) {
        if (!op.split && op.uses.size() > 1 && random.percent(60)) op.uses.resize(1 + random.below(2));
        for (Use &use : op.uses) {
            if (random.percent(35)) continue;
            if (updates.size() < 2 || random.percent(8)) {
                Use fresh = make_use(lasting);
                fresh.access = DIST_INOUT;
                fresh.update = random.percent(50) ? Update::Commute : Update(2 + random.below(3));
                updates.push_back(fresh);
            }
            use = updates[updates.size() - 1 - random.below(std::min<size_t>(updates.size(), 2))];
        }
        for (Use &use : op.uses)
            if (use.is_reduced() && shares_its_buffer(op, use)) use.update = Update::None;
    }

    static bool shares_its_buffer(const Op &op, const Use &use) {
        for (const Use &other : op.uses)
            if (&other != &use && other.buffer == use.buffer) return true;
        return false;
    }

    /// Slices the uses that can be. Those that would make its chunks race are then only read.
    void make_loop(Op &op) {
        op.indices = random.between(1, 16);
        op.grain = random.below(4);
        op.bad_attempts = std::min(op.bad_attempts, 1u);
        op.spin_us /= 8;
        for (Use &use : op.uses) {
            uint32_t &length = use.rows > 1 ? use.rows : use.bytes, each = uint32_t(use.shape.num_dims ? use.shape.extents[0] : length) / op.indices;
            bool is_sliced = each != 0 && random.percent(use.update == Update::None ? 85 : 15);
            if (shares_its_buffer(op, use) || (!is_sliced && use.update == Update::None)) use.access = DIST_IN, use.update = Update::None;
            if (!is_sliced) continue;
            use.step = each * uint32_t(use.shape.num_dims ? use.shape.strides[0] : use.rows > 1 ? use.stride : 1);
            if (use.access != DIST_IN && use.shape.num_dims) use.shape.extents[0] = each * op.indices;
            else if (use.access != DIST_IN) length = each * op.indices;
        }
    }

    bool reads_what_it_writes(const Op &op) const {
        bool found = false;
        for (const Use &read : op.uses) {
            if (read.access == DIST_INOUT) return true;
            if (read.access != DIST_IN) continue;
            std::vector<char> is_read(program.buffers[read.buffer].bytes);
            read.each_byte([&](uint32_t at) { is_read[at] = true; });
            for (const Use &write : op.uses)
                if (write.access != DIST_IN && write.buffer == read.buffer) write.each_byte([&](uint32_t at) { found |= is_read[at]; });
        }
        return found;
    }

    void add_task() {
        Op op = make_task();
        add_uses(op, live.size());
        if (!op.split && !op.indices && random.percent(8)) {
            uint32_t buffer = add_buffer(Buffer::Fresh);
            (scopes.empty() ? unscoped : scopes.back()).push_back(buffer);
            op.uses.push_back({buffer, 0, program.buffers[buffer].bytes, 0, 0, DIST_OUT, true});
        }
        if (op.type == THREAD && op.members == 1 && !op.indices && !op.bad_attempts && !op.retries && random.percent(2 * fancy_percent)) {
            op.inner = random.between(1, 4);
            op.waits_for_inner = random.percent(50);
        }
        program.ops.push_back(op);
        for (uint32_t i = 0; i < op.inner; i++) add_nested(op);
    }

    void add_nested(const Op &parent) {
        Op op = make_task();
        if (op.type == THREAD && op.members > 1) op.pin = -1;
        for (uint32_t i = 0; i < parent.uses.size(); i++) {
            if (random.percent(30)) continue;
            Use use = parent.uses[i];
            use.creates = false;
            use.parent_arg = i;
            use.bytes -= random.below(use.bytes / 2 + 1);
            // It has to update what its parent does, in the same way.
            if (use.access != DIST_IN && use.update == Update::None) use.access = DistAccess(random.below(3));
            op.uses.push_back(use);
        }
        program.ops.push_back(op);
    }

    /// An event writes nothing, so it must not claim to overwrite.
    void add_event() {
        Op op;
        op.kind = Op::Event;
        op.bad_attempts = program.recipe.failures && random.percent(10);
        for (uint32_t count = random.below(3); count--;) {
            op.uses.push_back(make_use(live.size()));
            if (op.uses.back().access == DIST_OUT) op.uses.back().access = DIST_INOUT;
        }
        program.ops.push_back(op);
    }

    uint32_t add_unseen_buffer(Buffer::Origin origin, uint32_t bytes) {
        program.buffers.push_back({origin, bytes, 32});
        return uint32_t(program.buffers.size() - 1);
    }

    /// What a new captured op may name: those of its own block and of the blocks around that.
    struct Visible {
        std::vector<uint32_t> temporaries, ops;
    };

    /// Makes `use`, whose offset is one within an argument, a part of one of those of `launch`.
    void move_to_argument(Use &use, const Op &launch) {
        use.graph_arg = int32_t(random.below(launch.bound.size()));
        use.buffer = launch.bound[use.graph_arg].buffer;
        use.offset += launch.bound[use.graph_arg].offset;
    }

    /// Moves most uses of a new captured op to the graph's arguments and its latest temporaries.
    void use_graph_buffers(Op &op, const Op &launch, std::vector<uint32_t> &temporaries) {
        if (!example) example = add_unseen_buffer(Buffer::Example, BOUND_BYTES);
        if (op.indices && random.percent(25)) return;
        // Otherwise some launch would make the chunks of a loop race, and be refused.
        if (op.indices && op.uses.size() > 1) op.uses.resize(1);
        for (Use &use : op.uses) {
            Update update = use.update;
            if (!temporaries.empty() && random.percent(45)) {
                use = use_of(temporaries[temporaries.size() - 1 - random.below(std::min<size_t>(temporaries.size(), 2))]);
            } else if (!launch.bound.empty() && random.percent(70)) {
                use = use_of(example);
                move_to_argument(use, launch);
                // Some launch may make it read what it writes.
                op.retries = 0;
            }
            if (update != Update::None) use.access = DIST_INOUT, use.update = update;
        }
        if (op.indices) {
            if (!temporaries.empty()) op.uses.push_back(use_of(temporaries.back()));
            for (Use &use : op.uses) use.step = 0;
            return make_loop(op);
        }
        // Some launch may make it overlap another.
        for (Use &use : op.uses)
            if (use.is_reduced() && op.uses.size() > 1) use.update = Update::Commute;
        if (reads_what_it_writes(op)) op.retries = 0;
        if (!op.split && random.percent(50)) {
            temporaries.push_back(add_unseen_buffer(Buffer::Temporary, 128 * random.between(1, 3)));
            op.uses.push_back({temporaries.back(), 0, program.buffers.back().bytes, 0, 0, DIST_OUT});
        }
    }

    void add_captured(Op op, Visible &visible) {
        if (!visible.ops.empty() && random.percent(fancy_percent)) op.after.push_back(visible.ops[random.below(visible.ops.size())]);
        visible.ops.push_back(uint32_t(program.ops.size()));
        program.ops.push_back(op);
    }

    Op make_captured_task(const Op &launch, Visible &visible) {
        Op op = make_task();
        add_uses(op, lasting);
        if (launch.is_reentrant) use_graph_buffers(op, launch, visible.temporaries);
        return op;
    }

    /// Adds up to `most` tasks and conditionals to a new graph, within `depth` conditionals.
    void add_block(const Op &launch, Visible &visible, uint32_t most, uint32_t depth) {
        for (uint32_t count = random.between(0, most); count--;) {
            if (depth < 2 && random.percent(conditional_percent)) add_conditional(launch, visible, depth);
            else add_captured(make_captured_task(launch, visible), visible);
        }
    }

    /// Adds a single task that writes `condition`, beside its other uses.
    void add_control(const Op &launch, Visible &visible, Use condition, Control control) {
        Visible attempt;
        Op op;
        do op = make_captured_task(launch, attempt = visible);
        while (op.members > 1 || op.indices || op.has(&Use::is_reduced));
        visible = attempt;
        condition.access = control == Control::Decides ? DIST_OUT : DIST_INOUT;
        condition.control = control;
        op.uses.push_back(condition);
        op.retries = 0;
        add_captured(op, visible);
    }

    /// Adds a branch or a loop, behind the task that decides it.
    void add_conditional(const Op &launch, Visible &visible, uint32_t depth) {
        Op op;
        op.kind = Op::Conditional;
        op.conditional = DistConditionalType(random.below(3));
        const bool is_loop = op.conditional == DIST_CONDITIONAL_WHILE;
        Use condition{0, 0, sizeof(int32_t), 0, 0, DIST_IN};
        // Other tasks may overwrite an argument, and a loop would then go on for too long.
        if (!is_loop && !launch.bound.empty() && random.percent(40)) {
            condition.offset = condition.bytes * random.below(BOUND_BYTES / condition.bytes);
            move_to_argument(condition, launch);
        } else {
            const auto fixed = random.percent(50) ? Buffer::Arena : Buffer::Heap;
            condition.buffer = add_unseen_buffer(launch.is_reentrant && random.percent(70) ? Buffer::Temporary : fixed, condition.bytes);
        }
        add_control(launch, visible, condition, Control::Decides);

        const uint32_t index = uint32_t(program.ops.size());
        op.uses = {condition};
        program.ops.push_back(op);
        for (uint32_t count = is_loop ? 1 : random.between(1, op.conditional == DIST_CONDITIONAL_IF ? 2 : 4); count--;) {
            Visible in_body = visible;
            add_block(launch, in_body, 3, depth + 1);
            if (is_loop) add_control(launch, in_body, condition, Control::CountsDown);
            op.bodies.push_back(uint32_t(program.ops.size()) - (index + 1 + op.inner));
            op.inner += op.bodies.back();
        }
        program.ops[index] = op;
        visible.ops.push_back(index);
    }

    void add_launch() {
        uint32_t index = uint32_t(program.ops.size());
        bool is_new = captures.empty() || random.percent(25);
        Op launch;
        launch.kind = Op::Launch;
        launch.captured = is_new ? index : captures[random.below(captures.size())];
        launch.is_reentrant = is_new ? random.percent(65) : program.ops[launch.captured].is_reentrant;
        launch.is_wrapped = is_new && random.percent(20);
        if (random.percent(fancy_percent)) launch.priority = int32_t(random.below(7)) - 3;
        // They overlap each other and the graph's fixed bytes as chance has it.
        for (size_t count = !is_new ? program.ops[launch.captured].bound.size() : launch.is_reentrant ? random.below(4) : 0; count--;) {
            uint32_t buffer = live[random.below(live.size())];
            uint32_t offset = 16 * random.below((program.buffers[buffer].bytes - BOUND_BYTES) / 16 + 1);
            launch.bound.push_back({buffer, offset, BOUND_BYTES, 0, 0, DIST_INOUT});
        }
        program.ops.push_back(launch);
        if (is_new) {
            Visible visible;
            add_block(launch, visible, 11, 0);
            captures.push_back(index);
            program.steps.push_back({Step::Capture, index});
        } else {
            copy_captured_ops(launch);
        }
        program.ops[index].inner = uint32_t(program.ops.size()) - (index + 1);
    }

    /// Adds the ops of the graph of `launch` again, on its buffers.
    void copy_captured_ops(const Op &launch) {
        const Op captured = program.ops[launch.captured];
        for (uint32_t i = 1; i <= captured.inner; i++) {
            Op op = program.ops[launch.captured + i];
            for (Use &use : op.uses) {
                if (use.graph_arg < 0) continue;
                use.buffer = launch.bound[use.graph_arg].buffer;
                use.offset += launch.bound[use.graph_arg].offset - captured.bound[use.graph_arg].offset;
            }
            if (op.kind == Op::Plain && random.percent(20)) op.salt = random.next();
            program.ops.push_back(op);
        }
    }
};

/// What every task of a program does: it digests all that it reads, then writes bytes that depend
/// on the digest. Writes go argument by argument, so the result shows whether overlaps alias.
inline uint64_t compute(const DistArg *args, size_t count, uint64_t salt, const Use *uses = nullptr) {
    auto update = [uses](size_t i) { return uses ? uses[i].update : Update::None; };
    auto each_byte = [](const DistArg &arg, auto visit) {
        each_offset(arg, [&](size_t at) { visit(static_cast<uint8_t *>(arg.ptr)[at]); });
    };
    uint64_t digest = salt;
    for (size_t i = 0; i < count; i++)
        if (args[i].access != DIST_OUT && update(i) == Update::None) each_byte(args[i], [&](uint8_t byte) { digest = (digest ^ byte) * 0x100000001b3; });
    Random stream{digest};
    for (size_t i = 0; i < count; i++) {
        uint8_t kept = args[i].access == DIST_INOUT ? 31 : 0;
        auto write = [&](uint8_t &byte) {
            uint8_t part = uint8_t(stream.next());
            // A part is seldom large, so that a maximum takes long to reach 255.
            if (update(i) == Update::Max) byte = std::max(byte, uint8_t(part >> stream.below(8)));
            else if (update(i) == Update::Xor) byte ^= part;
            else byte = uint8_t((update(i) != Update::None ? byte : kept ? byte * kept : 0) + part);
        };
        if (uses && uses[i].control != Control::None) {
            int32_t condition = int32_t(stream.below(4));
            if (uses[i].control == Control::CountsDown) std::memcpy(&condition, args[i].ptr, sizeof condition), condition--;
            std::memcpy(args[i].ptr, &condition, sizeof condition);
        } else if (args[i].access != DIST_IN) {
            each_byte(args[i], write);
        }
    }
    return digest;
}

/// What a chunk of the loop `op` does. The digests of its indices add up, so any division gives one sum.
inline uint64_t compute_chunk(const Op &op, const DistArg *args, uint32_t begin, uint32_t end, uint64_t salt) {
    uint64_t digest = 0;
    for (uint32_t index = begin; index < end; index++) {
        std::vector<DistArg> slices;
        std::vector<DistShape> shapes(op.uses.size());
        for (size_t i = 0; i < op.uses.size(); i++) slices.push_back(op.uses[i].slice(args[i], index - begin, end - begin, shapes[i]));
        digest += compute(slices.data(), slices.size(), salt + index, op.uses.data());
    }
    return digest;
}

}  // namespace test
