// Random programs of streams, events and models give what a plain loop over their tasks gives.
#include <functional>
#include <vector>

#include "cpu.hpp"

namespace {

constexpr int CELLS = 16;
/// What the serial model does for some tasks.
using Effect = std::function<void(Word *)>;

struct Program {
    Word state, expected[CELLS] = {};
    volatile Word *cells = words(CELLS);

    explicit Program(int seed) : state(Word(seed)) { std::snprintf(context, sizeof context, "seed %d", seed); }

    int pick(int count) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        return int((state >> 33) % Word(count));
    }

    /// Adds a task that updates the cell `to`, perhaps from the cell `from`.
    Effect add_task(rtStream_t stream, int to, int from) {
        const int kind = pick(8), salt = pick(256);
        if (kind == 0) {
            RT(rtMemcpyAsync(raw(cells + to), 8, raw(cells + from), 8, RT_MEMCPY_DEVICE_TO_DEVICE, stream));
            return [=](Word *all) { all[to] = all[from]; };
        }
        if (kind == 1) {
            RT(rtMemsetAsync(raw(cells + to), 1, uint32_t(salt), 1, stream));
            return [=](Word *all) { std::memset(all + to, salt, 1); };
        }
        Slot args[] = {cells + to, cells + from, salt};
        void *block = kind == 2 ? std::memcpy(raw(words(3)), args, sizeof args) : args;
        RT(rtKernelLaunch(kernel("mix"), 1, block, sizeof args, nullptr, stream));
        return [=](Word *all) { all[to] = (all[to] * 31 + all[from] + Word(salt)) * 0x9e3779b97f4a7c15u; };
    }

    void check() const {
        for (int i = 0; i < CELLS; i++) CHECK_EQ(cells[i], expected[i]);
    }
};

/// A model of nested branches, loops and forks.
struct Structured : Program, Model {
    using Program::Program;

    rtStream_t spare() { return bind(pick(2) ? RT_INVALID_FLAG : 1, pick(2) * RT_STREAM_FORCE_COPY); }

    /// Records tasks on `count` cells from `first`. Control leaves on the stream that `at` is then.
    Effect sequence(rtStream_t &at, int first, int count, int depth) {
        std::vector<Effect> parts;
        for (int left = 1 + pick(4); left--;) {
            switch (depth < 3 ? pick(8) : 7) {
            case 0: parts.push_back(branch(at, first, count, depth + 1)); break;
            case 1: parts.push_back(loop(at, first, count, depth + 1)); break;
            case 2: parts.push_back(label_loop(at, first, count, depth + 1)); break;
            case 3: parts.push_back(fork(at, first, count, depth + 1)); break;
            default: parts.push_back(add_task(at, first + pick(count), first + pick(count)));
            }
        }
        return [parts](Word *all) {
            for (const Effect &part : parts) part(all);
        };
    }

    Effect branch(rtStream_t &at, int first, int count, int depth) {
        const int a = first + pick(count), b = first + pick(count), condition = pick(6), is_wide = pick(2);
        rtStream_t taken = spare(), join = spare();
        RT(rtStreamSwitchEx(raw(cells + a), uint32_t(condition), raw(cells + b), taken, at, uint32_t(is_wide)));
        const Effect otherwise = sequence(at, first, count, depth), then = sequence(taken, first, count, depth);
        rtLabel_t label = new_label(join);
        RT(rtStreamActive(join, at)), RT(rtLabelGotoEx(label, taken)), RT(rtLabelSet(label, join));
        at = join;
        return [=](Word *all) {
            const int64_t x = is_wide ? int64_t(all[a]) : int32_t(all[a]), y = is_wide ? int64_t(all[b]) : int32_t(all[b]);
            const bool holds[] = {x == y, x != y, x > y, x >= y, x < y, x <= y};
            (holds[condition] ? then : otherwise)(all);
        };
    }

    static Effect repeat(Word times, const Effect &body) {
        return [=](Word *all) {
            for (Word i = 0; i < times; i++) body(all);
        };
    }

    Effect loop(rtStream_t &at, int first, int count, int depth) {
        volatile Word *counter = words(2);
        counter[1] = Word(pick(4));
        rtStream_t test = spare(), exit = spare();
        launch(at, "store", {counter, 0});
        RT(rtStreamActive(test, at));
        RT(rtStreamSwitchEx(raw(counter), RT_GREATER_OR_EQUAL, raw(counter + 1), exit, at = test, RT_SWITCH_INT64));
        const Effect body = sequence(at, first, count, depth);
        launch(at, "increment", {counter});
        RT(rtStreamActive(test, at));
        at = exit;
        return repeat(counter[1], body);
    }

    Effect label_loop(rtStream_t &at, int first, int count, int depth) {
        volatile Word *counter = words(2), *table = words(5);
        const int times = 1 + pick(3);
        rtStream_t exit = spare();
        rtLabel_t labels[] = {new_label(at), new_label(exit)};
        launch(at, "store", {counter, 0});
        RT(rtLabelSet(labels[0], at));
        const Effect body = sequence(at, first, count, depth);
        launch(at, "step", {counter, times, counter + 1});
        RT(rtLabelListCpy(labels, 2, raw(table), pick(2) ? 12 : 40));
        RT(rtLabelSwitchByIndex(raw(counter + 1), 2, raw(table), at));
        launch(at, "crash"), launch(exit, "crash");
        RT(rtLabelSet(labels[1], at = exit));
        return repeat(Word(times), body);
    }

    Effect fork(rtStream_t &at, int first, int count, int depth) {
        rtStream_t side = spare();
        rtEvent_t event = new_event();
        RT(rtStreamActive(side, at));
        const Effect left = sequence(at, first, count / 2, depth);
        RT(rtStreamWaitEvent(at, event)), RT(rtEventReset(event, at));
        const Effect right = sequence(side, first + count / 2, count / 2, depth);
        RT(rtEventRecord(event, side));
        return [=](Word *all) { left(all), right(all); };
    }
};

void check_model(int seed) {
    Structured program(seed);
    rtStream_t heads[] = {program.head(), program.head()};
    const Effect left = program.sequence(heads[0], 0, CELLS / 2, 0), right = program.sequence(heads[1], CELLS / 2, CELLS / 2, 0);
    program.load();
    for (int run = 0; run < 3; run++) {
        program.start();
        left(program.expected), right(program.expected);
        program.add_task(program.runner, program.pick(CELLS), program.pick(CELLS))(program.expected);
    }
    RT(sync(program.runner));
    program.check();
}

/// Tasks on several streams, with one of five kinds of edge wherever two of them share a cell.
void check_streams(int seed) {
    Program program(seed);
    constexpr int STREAMS = 4;
    rtStream_t streams[STREAMS] = {nullptr, new_stream(), new_stream(), new_stream()};
    rtEvent_t events[] = {new_event(), new_event()};
    int user[CELLS] = {};
    bool has_failed[STREAMS] = {};
    const auto finish = [&](int stream) {
        CHECK_EQ(sync(streams[stream]), has_failed[stream] ? ACL_ERROR_RT_AICORE_TRAP_EXCEPTION : 0);
        has_failed[stream] = false;
    };
    const auto order = [&](int before, int after) {
        rtStream_t first = streams[before], second = streams[after];
        rtEvent_t event = events[program.pick(2)];
        switch (program.pick(12)) {
        case 0: return finish(before);
        case 1: return RT(rtEventRecord(event, first)), RT(rtEventSynchronize(event));
        case 2: return event = new_event(RT_EVENT_WITH_FLAG), RT(rtStreamWaitEvent(second, event)), RT(rtEventRecord(event, first));
        case 3: return RT(rtNotifyCreate(0, &event)), RT(rtNotifyWait(event, second)), RT(rtNotifyRecord(event, first));
        default: return RT(rtEventRecord(event, first)), RT(rtStreamWaitEvent(second, event));
        }
    };
    for (int task = 0; task < 150; task++) {
        const int stream = program.pick(STREAMS), to = program.pick(CELLS), from = program.pick(CELLS);
        for (int cell : {to, from}) {
            if (user[cell] != stream) order(user[cell], stream);
            user[cell] = stream;
        }
        program.add_task(streams[stream], to, from)(program.expected);
        if (program.pick(60) == 0) launch(streams[stream], program.pick(8) ? "refuse" : "trap"), has_failed[stream] = true;
    }
    for (int stream = 0; stream < STREAMS; stream++) finish(stream);
    program.check();
}

void check_seeds(void (*check)(int), int first, int end) {
    for (int seed = first; seed < end; seed++) RT(rtSetDevice(0)), check(seed), RT(rtDeviceReset(0));
}

}  // namespace

CASE(streams) { check_seeds(check_streams, 0, 40); }
CASE(models) { check_seeds(check_model, 0, 60); }
FULL_CASE(many_streams) { check_seeds(check_streams, 40, 1000); }
FULL_CASE(many_models) { check_seeds(check_model, 60, 1500); }
