// One client of a worker: it runs a random program, and holds what happens against the model.
#pragma once

#include <poll.h>
#include <pthread.h>
#include <signal.h>

#include <cstddef>
#include <map>
#include <optional>
#include <set>

#include "graphs.hpp"
#include "model.hpp"

namespace test {

constexpr uint32_t MOST_CHILDREN = 4;

/// Room on a rank for a few tasks, so that some programs evict all the time.
inline size_t copy_bytes(const Program &program) { return program.level > 3 && program.ops.size() % 2 ? 4 << 16 : 0; }

/// Zeroed memory that all of the worker's processes share.
template <class T> T *share(Handle worker, const Recipe &recipe, size_t count) {
    return recipe.board ? static_cast<T *>(recipe.board(sizeof(T) * count)) : worker.alloc<T>(count);
}

inline uint32_t access_of(const Use &use) {
    static const uint32_t exclusive_or = [] {
        DistReduction reduction{sizeof reduction, 1, nullptr, nullptr, nullptr};
        reduction.combine = [](void *, void *into, const void *from, size_t bytes) {
            for (size_t i = 0; i < bytes; i++) static_cast<uint8_t *>(into)[i] ^= static_cast<const uint8_t *>(from)[i];
            return 0;
        };
        uint32_t access;
        CHECK_OK(dist_reduction_register(&reduction, &access));
        return access;
    }();
    const uint32_t all[] = {use.access, DIST_COMMUTE, DIST_ACCESS_REDUCE(DIST_UINT8, DIST_OP_SUM), DIST_ACCESS_REDUCE(DIST_UINT8, DIST_OP_MAX), exclusive_or};
    return all[size_t(use.update)];
}

class Client {
  public:
    /// Children that it has killed from outside.
    uint32_t kills = 0;
    uint32_t killed_ops() const { return model.killed; }

    /// It is made before `init`. `victims` has a place for each child.
    Client(Handle worker, uint64_t seed, const Program &made, bool uses_job, std::atomic<int> *victims)
        : program(made), random{seed}, worker(worker), uses_job(uses_job),
          records(share<Record>(worker, program.recipe, program.ops.size() + 1)), victims(victims),
          model(program, records), ids(program.ops.size()), graphs(program.ops.size()), address(program.buffers.size()),
          last_writer(program.buffers.size()), heap(program.buffers.size()) {
        callable = worker.add("op", [](Call call) { return static_cast<Client *>(call->user)->execute(call); }, this);
    }

    void run() {
        if (uses_job) CHECK_OK(dist_job_create(worker, nullptr, &job));
        // From now on another thread's drain does not speak for this one.
        else if (is_shared()) CHECK_OK(worker.run(nop(THREAD)));
        for (uint32_t i = 0; i < program.buffers.size(); i++) {
            if (program.buffers[i].origin == Buffer::Heap) heap[i].resize(program.buffers[i].bytes);
            if (program.buffers[i].origin == Buffer::Heap) address[i] = heap[i].data();
            if (program.buffers[i].origin == Buffer::Arena) address[i] = worker.alloc<uint8_t>(program.buffers[i].bytes);
            last_writer[i].assign(program.buffers[i].bytes, NOBODY);
        }
        pthread_t outsider;
        CHECK_EQ(pipe(events), 0);
        CHECK_EQ(pthread_create(&outsider, nullptr, [](void *self) { return static_cast<Client *>(self)->act_from_outside(); }, this), 0);
        for (const Step &step : program.steps) {
            perform(step);
            progress++;
        }
        close(events[1]);
        pthread_join(outsider, nullptr);
        close(events[0]);

        dist_job_destroy(job);
        for (DistGraph *graph : graphs) dist_graph_destroy(graph);
        for (uint32_t i = 0; i < program.buffers.size(); i++)
            if (program.buffers[i].origin != Buffer::Heap) CHECK_OK(dist_worker_free(worker, address[i]));
    }

  private:
    static constexpr uint32_t NOBODY = ~0u;

    /// The op is `base + index`: a launch moves `base` to its own copies of the captured ops.
    struct Params {
        uint64_t base, index, salt;
    };
    struct PendingEvent {
        DistTaskId id;
        uint64_t fails;
    };
    /// A byte that the caller read after a wait.
    struct Seen {
        uint32_t buffer, at;
        uint8_t value;
    };
    /// Something that has happened since the last drain, which the model has yet to judge.
    struct Entry {
        uint32_t op;
        bool is_wait;
        DistStatus status;
        std::vector<Seen> seen;
    };

    const Program program;
    Random random;
    Handle worker;
    const bool uses_job;
    DistJob *job = nullptr;
    Record *records;
    /// The process of each child, once it has run a task. Killing only those keeps clear of the
    /// library's guard against children that die at every start.
    std::atomic<int> *victims;
    Model model;
    int32_t callable;
    std::vector<DistTaskId> ids;
    std::vector<DistGraph *> graphs;
    /// Null for a buffer that is not live.
    std::vector<uint8_t *> address;
    std::vector<std::vector<uint32_t>> last_writer;
    std::vector<std::vector<uint8_t>> heap;
    std::vector<Entry> journal;
    /// The ids that captured ops were given.
    std::vector<DistTaskId> captured_ids = ids;
    /// What stands for the arguments and the temporaries of a graph while it is captured.
    alignas(int32_t) mutable uint8_t examples[3][BOUND_BYTES];
    std::map<uint32_t, uint8_t *> placeholders;
    int events[2];
    std::atomic<uint32_t> progress{0};

    bool is_shared() const { return program.recipe.clients > 1; }
    bool may_fail() const { return program.recipe.failures || program.recipe.kills; }

    template <class Locate>
    Task build(uint32_t index, uint32_t base, Locate locate) const {
        const Op &op = program.ops[index];
        Task task(op.type, callable);
        for (const Use &use : op.uses) task.args.push_back(use.at(locate(use)));
        for (size_t i = 0; i < op.uses.size(); i++) task.args[i].access = access_of(op.uses[i]);
        task.params(Params{base, index - base, op.salt}).group(op.members).priority(op.priority).retries(op.retries);
        if (op.pin >= 0) task.pin(uint32_t(op.pin));
        if (op.split) task.split();
        return task;
    }

    /// Whether it stays within `copy_bytes` wherever its buffers lie: each may reach into two blocks.
    bool fits_any_host(const Op &op) const {
        std::set<uint32_t> buffers;
        for (const Use &use : op.uses) buffers.insert(use.graph_arg < 0 ? use.buffer : ~uint32_t(use.graph_arg));
        return !copy_bytes(program) || buffers.size() <= 2;
    }

    /// On hosts, some tasks name theirs, and some thread tasks become orchestrations.
    Task build(uint32_t index, uint32_t base = 0) const {
        const Op &op = program.ops[index];
        Task task = build(index, base, [&](const Use &use) {
            if (use.graph_arg >= 0) return examples[use.graph_arg] + (use.offset - program.ops[base].bound[use.graph_arg].offset);
            if (program.buffers[use.buffer].origin == Buffer::Temporary) return placeholders.at(use.buffer) + use.offset;
            return use.creates ? nullptr : address[use.buffer] + use.offset;
        });
        if (program.level < 4 || op.kind != Op::Plain) return task;
        if (scramble(op.salt) % 3 == 0 && fits_any_host(op)) task.on(scramble(op.salt + 1) % program.recipe.hosts);
        if (op.type == THREAD && op.members == 1 && op.pin < 0 && (op.inner || op.salt % 4 == 0) && op.salt % 3) task.raw.worker_type = DIST;
        return task;
    }

    int32_t execute(Call call) const {
        const Params &params = *static_cast<const Params *>(call->params);
        uint32_t index = uint32_t(params.base + params.index);
        const Op &op = program.ops[index];
        Record &record = records[index];
        if (op.indices) return execute_chunk(call, op, record, params.salt);
        uint32_t earlier_runs = record.runs++;
        CHECK_EQ(call->worker_type == DIST ? THREAD : call->worker_type, op.type);
        CHECK_EQ(call->group_size, op.members);
        if (op.pin >= 0) CHECK_EQ(call->worker_index, op.pin + call->rank);
        if (program.is_child(op.type) && call->host == 0) victims[op.type * MOST_CHILDREN + call->worker_index] = getpid();

        // Members take turns from the first to the last, which gives the group one right result.
        while (record.turn % op.members != call->rank) {
            if (dist_call_should_stop(call)) return 0;
            sleep_us(20);
        }
        if (op.spin_us)
            for (double end = now_ms() + op.spin_us / 1e3; now_ms() < end;) {}
        bool goes_wrong = op.members > 1 ? op.bad_attempts && call->rank == op.salt % op.members : earlier_runs < op.bad_attempts;
        uint64_t digest = compute(call->args, call->num_args, params.salt + call->rank + goes_wrong, op.uses.data() + (op.split ? call->rank * call->num_args : 0));
        if (goes_wrong && op.crashes) op.salt & 256 ? _exit(0) : void(raise(SIGKILL));
        if (goes_wrong) return dist_call_fail(call, "as planned");
        record.digest = scramble(call->rank ? record.digest.load() : 0) + digest;
        if (op.members > 1) record.turn++;

        DistTaskId last = 0;
        for (uint32_t i = index + 1; i <= index + op.inner; i++)
            last = worker.submit(build(i, 0, [&](const Use &use) { return call->args[use.parent_arg].ptr; }));
        // A wait that reported a failure would handle it.
        bool has_ended = false;
        if (op.waits_for_inner && !may_fail() && op.salt % 2) CHECK_OK(dist_worker_wait(worker, last, 0));
        else while (op.waits_for_inner && !has_ended) CHECK_OK(dist_worker_has_ended(worker, last, op.salt % 8 < 4 ? 1 : PATIENCE_MS, &has_ended));
        return 0;
    }

    int32_t execute_chunk(Call call, const Op &op, Record &record, uint64_t salt) const {
        uint32_t begin = uint32_t(call->begin), end = uint32_t(call->end), bad = op.salt % op.indices;
        CHECK(begin < end && end <= op.indices && begin % std::max(op.grain, 1u) == 0);
        record.runs += end - begin;
        for (double until = now_ms() + op.spin_us / 1e3; now_ms() < until;) {}
        record.digest += compute_chunk(op, call->args, begin, end, salt);
        if (!op.bad_attempts || bad < begin || bad >= end) return 0;
        if (op.crashes) raise(SIGKILL);
        return dist_call_fail(call, "as planned");
    }

    DistTaskId submit_task_or_loop(const Op &op, const Task &task) const {
        if (!op.indices) return worker.submit(task);
        std::vector<size_t> steps;
        for (const Use &use : op.uses) steps.push_back(use.step);
        DistLoop range{sizeof range, 0, op.indices, op.grain, steps.data()};
        DistTaskId id;
        CHECK_OK(dist_worker_submit_loop(worker, task.get(), &range, &id));
        return id;
    }

    void perform(const Step &step) {
        switch (step.kind) {
        case Step::Submit: return submit(step.subject);
        case Step::Capture: return capture(step.subject);
        case Step::Wait: return wait(step.subject, step.timed);
        case Step::Drain: return drain(step.timed);
        case Step::Alloc: address[step.subject] = worker.alloc<uint8_t>(program.buffers[step.subject].bytes); return;
        case Step::Free:
            CHECK_OK(dist_worker_free(worker, address[step.subject]));
            address[step.subject] = nullptr;
            return;
        case Step::ScopeBegin: return CHECK_OK(dist_worker_scope_begin(worker));
        case Step::ScopeEnd:
            CHECK_OK(dist_worker_scope_end(worker));
            for (uint32_t buffer : step.ended) address[buffer] = nullptr;
            return;
        }
    }

    void submit(uint32_t index) {
        const Op &op = program.ops[index];
        Task task = build(index);
        if (op.kind != Op::Plain) task.params(nullptr, 0).raw = sized<DistTask>();
        for (uint32_t earlier : op.after) task.after(ids[earlier]);
        task.job(job);
        if (op.kind == Op::Launch) {
            launch(index, task);
        } else if (op.kind == Op::Event) {
            PendingEvent event{ids[index] = worker.event(task), op.bad_attempts};
            CHECK_EQ(write(events[1], &event, sizeof event), sizeof event);
        } else {
            ids[index] = submit_task_or_loop(op, task);
        }
        for (size_t i = 0; i < op.uses.size(); i++)
            if (op.uses[i].creates) CHECK(address[op.uses[i].buffer] = static_cast<uint8_t *>(task.args[i].ptr));
        for (uint32_t i = index; i <= index + op.inner; i++)
            for (const Use &use : program.ops[i].uses)
                if (use.access != DIST_IN) use.each_byte([&](uint32_t at) { last_writer[use.buffer][at] = index; });
        // A wait for it says nothing of the others that commute.
        for (const Use &use : op.uses)
            if (use.commutes()) use.each_byte([&](uint32_t at) { last_writer[use.buffer][at] = NOBODY; });
        journal.push_back({index, false, DIST_OK, {}});
    }

    void capture(uint32_t index) {
        const Op &op = program.ops[index];
        std::vector<DistArg> args;
        for (size_t i = 0; i < op.bound.size(); i++) args.push_back(inout(examples[i], BOUND_BYTES));
        const auto begin = [&] {
            CHECK_OK(op.is_reentrant ? dist_worker_capture_begin_with(worker, args.data(), args.size()) : dist_worker_capture_begin(worker));
        };
        begin();
        capture_block(index, index + 1, op.inner);
        CHECK_OK(dist_worker_capture_end(worker, &graphs[index]));
        if (!op.is_wrapped) return;
        begin();
        const DistTaskId child = test::launch(graphs[index]);
        for (uint32_t i = index + 1; i <= index + op.inner; i++) captured_ids[i] += child;
        dist_graph_destroy(graphs[index]);
        CHECK_OK(dist_worker_capture_end(worker, &graphs[index]));
    }

    /// Captures `count` ops of the launch `base`.
    void capture_block(uint32_t base, uint32_t first, uint32_t count) {
        for (uint32_t i = first; i < first + count; i += 1 + program.ops[i].inner) {
            const Op &op = program.ops[i];
            for (const Use &use : op.uses)
                if (program.buffers[use.buffer].origin == Buffer::Temporary && !placeholders.count(use.buffer))
                    placeholders[use.buffer] = temporary<uint8_t>(worker, program.buffers[use.buffer].bytes);
            Task task = build(i, base);
            for (uint32_t earlier : op.after) task.after(captured_ids[earlier]);
            if (op.kind == Op::Plain) {
                captured_ids[i] = submit_task_or_loop(op, task);
                continue;
            }
            CHECK_OK(dist_worker_conditional_begin(worker, op.conditional, static_cast<int32_t *>(task.args[0].ptr)));
            for (uint32_t body = 0, start = i + 1; body < op.bodies.size(); start += op.bodies[body++]) {
                if (body) CHECK_OK(dist_worker_conditional_next(worker));
                capture_block(base, start, op.bodies[body]);
            }
            CHECK_OK(dist_worker_conditional_end(worker, &captured_ids[i]));
        }
    }

    void launch(uint32_t index, Task options) {
        const Op &op = program.ops[index];
        options.priority(op.priority);
        for (const Use &use : op.bound) options.args.push_back(inout(address[use.buffer] + use.offset, use.bytes));
        uint64_t base = index;
        std::vector<DistParamUpdate> updates;
        if (index != op.captured && op.inner) updates.push_back({0, offsetof(Params, base), &base, sizeof base});
        for (uint32_t i = 1; i <= op.inner; i++)
            if (const uint64_t &salt = program.ops[index + i].salt; salt != program.ops[op.captured + i].salt)
                updates.push_back({captured_ids[op.captured + i], offsetof(Params, salt), &salt, sizeof salt});
        CHECK_OK(dist_graph_launch(graphs[op.captured], options.get(), updates.data(), updates.size(), &ids[index]));
    }

    void wait(uint32_t index, bool timed) {
        Entry entry{index, true, dist_worker_wait(worker, ids[index], timed ? 10 * PATIENCE_MS : 0), {}};
        for (uint32_t buffer = 0; buffer < address.size() && entry.status == DIST_OK; buffer++)
            for (uint32_t at = 0; address[buffer] && at < program.buffers[buffer].bytes; at++)
                if (last_writer[buffer][at] == index) entry.seen.push_back({buffer, at, address[buffer][at]});
        journal.push_back(entry);
        if (entry.status == DIST_OK || job) return;
        // It has ended some poison outside the arena, and a wait for every other op ends all of that.
        // Any client's drain would then end the rest.
        if (is_shared()) drain(timed, true);
        else judge(timed, Buffer::Heap);
    }

    void drain(bool timed, bool has_been_told = false) {
        uint64_t ms = timed ? 10 * PATIENCE_MS : 0;
        DistStatus drained = job ? dist_job_wait(job, ms) : dist_worker_drain_for(worker, ms);
        if (!may_fail()) CHECK_OK(drained);
        judge(timed, std::nullopt);
        DistStatus own = model.drain();
        // A drain may give the earlier failure of another client instead.
        if (job || !is_shared()) CHECK_STATUS(drained, own);
        else if (own != DIST_OK && !has_been_told) CHECK(drained != DIST_OK);
    }

    /// Waits for the ops in the journal, and holds them and all bytes against the model. It then mends
    /// the poisoned bytes, as a caller would: of all buffers, or of those with this origin.
    void judge(bool timed, std::optional<Buffer::Origin> given_back) {
        for (const Entry &entry : journal) {
            DistStatus status = dist_worker_wait(worker, ids[entry.op], timed ? 10 * PATIENCE_MS : 0);
            if (!entry.is_wait) model.advance(entry.op, status);
            else CHECK_STATUS(entry.status, status);
            for (const Seen &seen : entry.seen)
                if (seen.value != model.bytes[seen.buffer][seen.at])
                    FAIL("after the wait for op %u, byte %u of buffer %u was wrong", entry.op, seen.at, seen.buffer);
        }
        journal.clear();

        for (uint32_t buffer = 0; buffer < address.size(); buffer++)
            for (uint32_t at = 0; address[buffer] && at < program.buffers[buffer].bytes; at++) {
                if (model.poison[buffer][at] && given_back && given_back != program.buffers[buffer].origin) continue;
                if (model.poison[buffer][at]) address[buffer][at] = model.bytes[buffer][at];
                model.poison[buffer][at] = false;
                if (address[buffer][at] != model.bytes[buffer][at])
                    FAIL("byte %u of buffer %u, last written by op %d, is wrong", at, buffer, int(last_writer[buffer][at]));
            }
    }

    /// A second thread completes events, kills children, and turns a hang into a dump and a seed.
    void *act_from_outside() {
        uint32_t last_progress = 0;
        for (double since = now_ms();;) {
            pollfd readable{events[0], POLLIN, 0};
            timespec pause = {program.recipe.kills ? 0 : 1, long(random.below(2000000))};
            if (ppoll(&readable, 1, &pause, nullptr) > 0) {
                PendingEvent event;
                if (read(events[0], &event, sizeof event) == 0) return nullptr;
                if (random.percent(50)) sleep_us(random.below(200));
                DistStatus status = dist_worker_complete_event(worker, event.id, event.fails ? "as planned" : nullptr);
                if (!may_fail() && status != DIST_OK) CHECK_OK(dist_worker_poll(worker, event.id));  // says why
                if (!may_fail() || status != DIST_INVALID_ARGUMENT) CHECK_OK(status);
            } else if (program.recipe.kills) {
                kill_a_child();
            }
            if (last_progress != progress) {
                last_progress = progress;
                since = now_ms();
            } else if (now_ms() > since + PATIENCE_MS) {
                dist_worker_dump(worker, [](void *, const char *text, size_t) { std::fputs(text, stderr); }, nullptr);
                FAIL("step %u hangs", last_progress);
            }
        }
    }

    void kill_a_child() {
        DistWorkerType type = !program.chips || (program.subs && random.percent(50)) ? SUB : CHIP;
        uint32_t index = random.below(program.workers(type));
        int32_t victim = victims[type * MOST_CHILDREN + index].exchange(0), pid = 0;
        if (victim && dist_worker_child_pid(worker, type, index, &pid) == DIST_OK && pid == victim) kills += kill(pid, SIGKILL) == 0;
    }
};

}  // namespace test
