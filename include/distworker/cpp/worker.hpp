// Worker and Scope.
// SPDX-License-Identifier: Apache-2.0

#ifndef DISTWORKER_CPP_WORKER_HPP
#define DISTWORKER_CPP_WORKER_HPP

#include <chrono>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "closure.hpp"
#include "future.hpp"
#include "graph.hpp"
#include "handles.hpp"
#include "job.hpp"
#include "loop.hpp"
#include "site.hpp"

namespace distworker {
inline namespace DIST_CPP_VERSION {

/// A registered function with the parameters `P`, such as `Callable<Span<double>, double>`.
template <class... P>
class Callable {
 public:
  Callable() noexcept = default;
  /// For the C API; -1 if this names no function.
  std::int32_t id() const noexcept { return id_; }

 private:
  friend class Worker;
  DistWorker* worker_ = nullptr;
  std::int32_t id_ = -1;
  /// Whether it is an object in the host's memory, which a spawned child does not have.
  bool is_object_ = false;
};

namespace detail {

template <class T>
inline constexpr bool is_callable_handle = false;
template <class... P>
inline constexpr bool is_callable_handle<Callable<P...>> = true;

template <class F>
inline constexpr bool is_function = !is_callable_handle<std::decay_t<F>> && !std::is_convertible_v<F, OptionsAt>;
template <class F>
using IfFunction = std::enable_if_t<is_function<F>>;
template <class... A>
using IfMemory = std::enable_if_t<((is_a<Arg, A> || has_list<ParamFor<A>>) && ...)>;
/// A call that has no options, and cannot learn its source line or has no need of it.
template <class F, class... A>
using IfUnnamed = std::enable_if_t<is_callable_handle<std::decay_t<F>> ||
                                   (is_function<F> && sizeof...(A) > optional_parameters)>;

}  // namespace detail

/// A task graph, with the threads, processes and memory that run it. Construct it, `define` what
/// children will run, call `init`, then submit. Any thread may call it, and so may its own thread
/// tasks, whose submits are nested. Every failure is an `Error`.
class Worker {
  using None = detail::None;

 public:
  explicit Worker(const Config& config = {}) : state_(std::make_unique<State>(config.get())) {
    distworker::check(dist_worker_register(get(), "lambda", &detail::trampoline, nullptr, &state_->trampoline));
  }
  Worker(Worker&&) noexcept = default;
  Worker& operator=(Worker&& other) noexcept {
    if (this != &other) {
      close();
      state_ = std::move(other.state_);
    }
    return *this;
  }
  /// Finishes what has been submitted, and reports nothing: `drain` first. Only if an exception is
  /// unwinding, or all that is left waits for events, does it cancel that after the configured grace.
  /// Declare a worker after the variables that its tasks use, so that it ends before them.
  ~Worker() { close(); }

  /// The C handle, which this object still owns; null after a move.
  DistWorker* get() const noexcept { return state_ ? state_->handle : nullptr; }

  /// Registers a function or a lambda, under a name that errors and traces show. Its parameters are
  /// `Span`s, `Tile`s and references for memory, and trivially copyable values. Calls on threads
  /// may overlap. Forked children can run what was defined before `init`, and each has its own
  /// copy of the captures, and of all that they point to, as it was then.
  template <class F>
  [[nodiscard]] auto define(const std::string& name, F function) {
    auto owned = std::make_shared<F>(std::move(function));
    auto callable = make_callable(detail::params_of<F>());
    callable.is_object_ = true;
    const std::lock_guard<std::mutex> lock(state().mutex);
    auto& functions = *state_->functions;
    functions.push_back(owned);
    const DistStatus status = dist_worker_register(
        get(), name.c_str(), &detail::start_registered<F>, owned.get(), &callable.id_);
    if (status != DIST_OK) functions.pop_back();
    distworker::check(status);
    return callable;
  }

  /// Registers the `DistTaskFn` that a shared library exports, which spawned children can run too.
  /// `P` are the parameters that it takes; see `invoke`.
  template <class... P>
  [[nodiscard]] Callable<P...> define_symbol(const std::string& library,
                                             const std::string& symbol) {
    auto callable = make_callable(detail::List<P...>());
    distworker::check(dist_worker_register_symbol(get(), library.c_str(), symbol.c_str(), &callable.id_));
    return callable;
  }

  /// What each child runs before its first task and after its last. Either may be `{}`.
  void set_child_hooks(const Callable<>& start, const Callable<>& stop = {}) {
    if (start.id_ >= 0) require_usable(start, state().has_children);
    if (stop.id_ >= 0) require_usable(stop, state().has_children);
    distworker::check(dist_worker_set_child_hooks(get(), start.id_, stop.id_));
  }

  /// Says how the chips reach the memory of their devices, for `Arg::on_device`.
  void set_device_memory(DistDeviceMemory memory) {
    memory.size = sizeof memory;
    distworker::check(dist_worker_set_device_memory(get(), &memory));
  }

  void set_affinity(DistWorkerType type, std::uint32_t index,
                    const std::vector<std::uint32_t>& cpus) {
    distworker::check(dist_worker_set_affinity(get(), type, index, cpus.data(), cpus.size()));
  }

  /// Starts the children and the threads. On an MPI rank other than the first it serves until that
  /// is done, and then throws `DIST_SERVED`.
  void init() { distworker::check(dist_worker_init(get())); }
  /// The same, but false on a rank that has served.
  [[nodiscard]] bool init_or_serve() {
    const DistStatus status = dist_worker_init(get());
    if (status != DIST_SERVED) distworker::check(status);
    return status == DIST_OK;
  }

  /// `count` zeroed elements in the arena.
  template <class T>
  [[nodiscard]] Buffer<T> alloc(std::size_t count) {
    static_assert(detail::is_plain_data<T> && alignof(T) <= 64,
                  "the arena holds trivially copyable types aligned to at most 64");
    void* memory = nullptr;
    if (count > 0) distworker::check(dist_worker_alloc(get(), detail::bytes_of<T>(count), &memory));
    return {state().link, {static_cast<T*>(memory), count}};
  }

  /// Submits a registered function. Each argument is `in(x)`, `out(x)`, `inout(x)` or
  /// `out_new(x, count)` for memory, a list such as `in_each(x)`, or a value, which is copied.
  template <class... P, class... A>
  TaskId submit(const Options& options, const Callable<P...>& callable, const A&... arguments) {
    static_assert(sizeof...(P) == sizeof...(A), "the task takes another number of arguments");
    DistTask task = options.get();
    require_usable(callable, is_in_child(task));
    task.callable_id = callable.id_;
    detail::Packed<0, P...> packed(arguments...);
    return send(task, options, packed, nullptr, arguments...);
  }

  /// Submits a one-off lambda or function, with `Options` and arguments as above. Errors, dumps and
  /// traces name it by the source line of this call.
  ///
  /// One that is trivially copyable is carried in the task's parameters, and the wrapper allocates
  /// nothing. It can run in a forked child, if it captures by value and its code was loaded before
  /// `init`; a pointer in it must lead to the arena, or to memory as it was at `init`. With several
  /// hosts, that goes for thread tasks too; if they are MPI ranks, it has to name `host(0)`.
  ///
  /// Any other runs on threads only. It is moved to the heap, and destroyed when the task has
  /// ended, even if it never ran, before a wait for it returns.
  template <class F, class... A, class = detail::IfFunction<F>,
            std::enable_if_t<!detail::has_future<A...>, int> = 0>
  TaskId submit(detail::OptionsAt at, F&& function, const A&... arguments) {
    using Function = std::decay_t<F>;
    using Closure = detail::Closure<Function, detail::ParamFor<A>...>;
    require_outputs_kept<Function, detail::ParamFor<A>...>();

    const Options& options = at.options;
    DistTask task = options.get();
    if (is_remote(task)) require_portable<Closure>(task, function);
    task.callable_id = at.site.name(get(), state().trampoline);
    typename Closure::Arguments packed(arguments...);
    if constexpr (Closure::is_inline) {
      Closure::attach(packed, function);
      return send(task, options, packed, nullptr, arguments...);
    } else {
      detail::require(detail::accepts<const Function, detail::ParamFor<A>...> ||
                          (task.group_size <= 1 && task.max_retries == 0 && !options.loop_ &&
                           !recording()),
                      "a mutable lambda that is not trivially copyable runs only once: "
                      "not in a group, in a loop, with retries or in a graph");
      auto owned = std::make_shared<Function>(std::forward<F>(function));
      Closure::attach(packed, owned.get());
      return send(task, options, packed, std::move(owned), arguments...);
    }
  }

  /// The same, with futures among the arguments: see `async`.
  template <class F, class... A, class = detail::IfFunction<F>,
            std::enable_if_t<detail::has_future<A...>, int> = 0>
  TaskId submit(detail::OptionsAt at, F&& function, const A&... arguments) {
    static_assert(std::is_void_v<detail::Returned<F, A...>>, "use async for a task with a result");
    return async(at, std::forward<F>(function), arguments...).id();
  }

  /// Any of those, on any thread. With more than eight arguments, a one-off task is named "lambda".
  template <class F, class A0 = None, class A1 = None, class A2 = None, class A3 = None, class A4 = None,
            class A5 = None, class A6 = None, class A7 = None, class = detail::IfFunction<F>>
  TaskId submit(F&& function, const A0& a0 = {}, const A1& a1 = {}, const A2& a2 = {}, const A3& a3 = {},
                const A4& a4 = {}, const A5& a5 = {}, const A6& a6 = {}, const A7& a7 = {},
                detail::Site site = detail::Site::here()) {
    const auto with = [&](const auto&... arguments) {
      return this->submit(detail::OptionsAt(Options(), site), std::forward<F>(function), arguments...);
    };
    return detail::apply_given(with, a0, a1, a2, a3, a4, a5, a6, a7);
  }
  template <class F, class... A, class = detail::IfUnnamed<F, A...>>
  TaskId submit(F&& function, const A&... arguments) {
    if constexpr (detail::is_function<F>) {
      return submit(detail::OptionsAt(Options(), detail::Site::unknown()), std::forward<F>(function), arguments...);
    } else {
      return submit(Options(), function, arguments...);
    }
  }

  /// Submits one task that calls `function` for chunks of `range`, on many workers at once. The
  /// function and the arguments are those of `submit`; it may take a `Chunk` first. Memory that it
  /// writes must be `sliced(...)`, `reduce(...)` or `commute(...)`.
  template <class F, class... A>
  TaskId parallel_for(detail::OptionsAt at, const Range& range, F&& function, const A&... arguments) {
    Options options = at.options;
    static_assert(!detail::has_future<A...>, "a loop takes no future: follow it with after()");
    const auto steps = detail::steps_of(range.get(), arguments...);
    const detail::Loop loop{range.get(), {steps.data(), steps.size()}};
    options.loop_ = &loop;
    if constexpr (detail::is_function<F>) {
      return submit(detail::OptionsAt(options, at.site), std::forward<F>(function), detail::unsliced(arguments)...);
    } else {
      return submit(options, function, detail::unsliced(arguments)...);
    }
  }
  /// The same on threads.
  template <class F, class... A>
  TaskId parallel_for(const detail::RangeAt& range, F&& function, const A&... arguments) {
    return parallel_for(detail::OptionsAt(Options(), range.site), range, std::forward<F>(function), arguments...);
  }

  /// Submits a one-off lambda or function as `submit` does, and gives the future of what it returns.
  /// Among the arguments, a `Future<T>` makes the task follow that future's, and gives `const T&`.
  /// A value to or from a child process must be trivially copyable, a vector of such, or a string.
  template <class F, class... A, class = detail::IfFunction<F>>
  auto async(detail::OptionsAt at, F&& function, const A&... arguments) {
    Options options = at.options;
    using Function = std::decay_t<F>;
    using T = detail::Returned<F, A...>;
    require_outputs_kept<Function, typename detail::Resolved<A>::type...>();
    detail::require(!recording(), "a captured task runs many times, so it has no future");
    detail::require(std::is_void_v<T> || options.get().group_size <= 1,
                    "a group cannot return a value: each member would write it");
    detail::require((options.get().flags & DIST_TASK_LEAVE_DATA) == 0,
                    "a future cannot have leave_data(): its value has to come home");
    const bool remote = is_remote(options.get());
    require_inherited(options.get(), function);
    auto result = std::make_shared<detail::FutureState<T>>();
    result->link = state().striped_link.get();
    if (remote && !std::is_void_v<T>) {
      detail::require_crosses<T>();
      options.raw_.results = &result->result;
    }
    // `hold` also makes the task follow each future.
    if constexpr (detail::has_future<A...>) {
      auto inputs = std::tuple_cat(hold(arguments, options)...);
      options.on_complete([inputs = std::move(inputs), next = options.callback()](TaskId task, const Error* error) {
        static_cast<void>(inputs);
        if (next) next(task, error);
      });
    }
    std::shared_ptr<detail::Observer> observer = result;
    options.observer_ = &observer;
    using Returning = detail::Returning<Function, T, typename detail::Resolved<A>::type...>;
    [[maybe_unused]] std::vector<Shared> shared;
    const TaskId task =
        submit(detail::OptionsAt(options, at.site), Returning{std::forward<F>(function), remote},
               detail::future_argument<T>(result.get()), pass(arguments, remote, shared)...);
    return Future<T>(std::move(result), task);
  }

  /// The same, on any thread.
  template <class F, class A0 = None, class A1 = None, class A2 = None, class A3 = None, class A4 = None,
            class A5 = None, class A6 = None, class A7 = None, class = detail::IfFunction<F>>
  auto async(F&& function, const A0& a0 = {}, const A1& a1 = {}, const A2& a2 = {}, const A3& a3 = {},
             const A4& a4 = {}, const A5& a5 = {}, const A6& a6 = {}, const A7& a7 = {},
             detail::Site site = detail::Site::here()) {
    const auto with = [&](const auto&... arguments) {
      return this->async(detail::OptionsAt(Options(), site), std::forward<F>(function), arguments...);
    };
    return detail::apply_given(with, a0, a1, a2, a3, a4, a5, a6, a7);
  }
  template <class F, class... A, class = detail::IfUnnamed<F, A...>>
  auto async(F&& function, const A&... arguments) {
    return async(detail::OptionsAt(Options(), detail::Site::unknown()), std::forward<F>(function), arguments...);
  }

  /// Adds an event, which stands for work done elsewhere on the memory in `arguments`. Of the
  /// options, `after`, `job`, `timeout`, `notify` and `on_complete` apply. The type of worker is
  /// ignored, and any other is refused.
  template <class... A, class = detail::IfMemory<A...>>
  [[nodiscard]] Event event(const Options& options, const A&... arguments) {
    auto args = detail::Packed<0, detail::ParamFor<A>...>(arguments...).args;
    DistTask task = options.get();
    task.args = args.data();
    task.num_args = args.size();
    const auto submit_event = [this](const DistTask* ready, TaskId* id) {
      return dist_worker_submit_event(get(), ready, id);
    };
    const auto stop = std::make_shared<std::function<void()>>();
    return {state().link, detail::submit_with(task, options.callback(), stop, submit_event), stop};
  }
  template <class... A, class = detail::IfMemory<A...>>
  [[nodiscard]] Event event(const A&... arguments) {
    return event(Options(), arguments...);
  }

  /// A new job. Its errors begin with `name`, if it has one.
  [[nodiscard]] Job job(const std::string& name = {}) {
    const DistJobConfig config{sizeof config, name.empty() ? nullptr : name.c_str()};
    DistJob* job = nullptr;
    distworker::check(dist_job_create(get(), &config, &job));
    return Job(job);
  }

  /// Calls `body`, and records the tasks that it submits from this thread instead of running them.
  /// The launches of the graph run in turn.
  template <class Body>
  [[nodiscard]] Graph capture(Body&& body) {
    distworker::check(dist_worker_capture_begin(get()));
    return Graph(get(), std::forward<Body>(body));
  }

  /// The same for a re-entrant graph. Each launch gives other buffers in the place of `arguments`,
  /// has its own temporaries, and is ordered only by its bytes.
  template <class Body>
  [[nodiscard]] Graph capture(const std::vector<Binding>& arguments, Body&& body) {
    distworker::check(dist_worker_capture_begin_with(get(), detail::raw_args(arguments.data()), arguments.size()));
    return Graph(get(), std::forward<Body>(body));
  }

  /// A temporary of this thread's capture: see `dist_worker_capture_temporary`. The span has no
  /// memory. It and its parts are good only for arguments and conditions in that capture.
  template <class T>
  [[nodiscard]] Span<T> temporary(std::size_t count) {
    Span<T> span;
    DistArg buffer = out_new(span, count).raw;
    distworker::check(dist_worker_capture_temporary(get(), &buffer));
    return {static_cast<T*>(buffer.ptr), count};
  }

  /// In a capture: what `then` submits runs if `condition` is not 0 when its turn comes, and otherwise
  /// what `otherwise` submits, if that is given. Gives the id of the branch, for `after`.
  template <class Then, class... Otherwise>
  TaskId capture_if(Condition condition, Then&& then, Otherwise&&... otherwise) {
    static_assert(sizeof...(Otherwise) <= 1, "an if has at most two bodies");
    return detail::capture_conditional(get(), DIST_CONDITIONAL_IF, condition, then, otherwise...);
  }
  /// The same for the body whose index `condition` is, if there is one.
  template <class... Bodies>
  TaskId capture_switch(Condition condition, Bodies&&... bodies) {
    return detail::capture_conditional(get(), DIST_CONDITIONAL_SWITCH, condition, bodies...);
  }
  /// The same for as long as `condition` is not 0. A task of `body` has to write it.
  template <class Body>
  TaskId capture_while(Condition condition, Body&& body) {
    return detail::capture_conditional(get(), DIST_CONDITIONAL_WHILE, condition, body);
  }

  /// Waits for a task, and throws its failure.
  void wait(TaskId task) { distworker::check(dist_worker_wait(for_waiting(), task, 0)); }
  /// The same, but false if the time ran out.
  [[nodiscard]] bool wait_for(TaskId task, Duration time) {
    if (time <= Duration::zero()) return poll(task);
    return has_ended(dist_worker_wait(for_waiting(), task, detail::millis(time)));
  }
  /// The same, without waiting.
  [[nodiscard]] bool poll(TaskId task) { return has_ended(dist_worker_poll(get(), task)); }

  /// Waits for all tasks, and throws the first failure in submit order. The worker stays usable.
  void drain() { distworker::check(dist_worker_drain(for_waiting())); }
  /// The same, but false if the time ran out.
  [[nodiscard]] bool drain_for(Duration time) {
    return has_ended(dist_worker_drain_for(for_waiting(), detail::millis(time)));
  }

  void cancel(TaskId task) { distworker::check(dist_worker_cancel(get(), task)); }
  void cancel_all() { distworker::check(dist_worker_cancel_all(get())); }

  /// A descriptor, owned by the worker, that is readable while `completions` has something to give.
  int completion_fd() {
    int fd = -1;
    distworker::check(dist_worker_completion_fd(get(), &fd));
    return fd;
  }
  /// Up to `most` unread ends of tasks that had `Options::notify`.
  [[nodiscard]] std::vector<DistCompletion> completions(std::size_t most = 256) {
    std::vector<DistCompletion> result(most);
    std::size_t count = 0;
    distworker::check(dist_worker_completions(get(), result.data(), most, &count));
    result.resize(count);
    return result;
  }

  DistCounters counters() const {
    DistCounters result{};
    result.size = sizeof result;
    distworker::check(dist_worker_counters(get(), &result));
    return result;
  }

  std::int32_t child_pid(DistWorkerType type, std::uint32_t index) const {
    std::int32_t pid = 0;
    distworker::check(dist_worker_child_pid(get(), type, index, &pid));
    return pid;
  }

  /// 1 below level 4.
  std::uint32_t num_hosts() const {
    std::uint32_t count = 0;
    distworker::check(dist_worker_num_hosts(get(), &count));
    return count;
  }

  /// Whether the hosts are MPI ranks.
  bool has_ranks() const {
    bool result = false;
    distworker::check(dist_worker_has_ranks(get(), &result));
    return result;
  }

  DistHostInfo host_info(std::uint32_t host) const {
    DistHostInfo result{};
    result.size = sizeof result;
    distworker::check(dist_worker_host_info(for_waiting(), host, &result));
    return result;
  }

  /// Says what this program does between tasks with a `Buffer`, a `Span` or another contiguous
  /// container. Memory outside the arena has to be `DIST_RESIDENCE_HOME` again before it is freed.
  template <class Range>
  void set_residence(const Range& elements, DistResidence residence) {
    const std::size_t bytes = std::size(elements) * sizeof *std::data(elements);
    distworker::check(dist_worker_set_residence(for_waiting(), std::data(elements), bytes, residence));
  }

  /// What is running, and what each waiting task waits for.
  std::string dump() const {
    struct Sink {
      std::string text;
      std::exception_ptr failure;
    } sink;
    const auto take = [](void* user, const char* text, std::size_t bytes) noexcept {
      try {
        static_cast<Sink*>(user)->text.assign(text, bytes);
      } catch (...) {
        static_cast<Sink*>(user)->failure = std::current_exception();
      }
    };
    distworker::check(dist_worker_dump(get(), take, &sink));
    if (sink.failure) std::rethrow_exception(sink.failure);
    return std::move(sink.text);
  }

  void trace_start(std::size_t max_events = 0) {
    distworker::check(dist_worker_trace_start(get(), max_events));
  }
  void trace_stop() { distworker::check(dist_worker_trace_stop(get())); }
  void trace_write(DistTraceFormat format, const std::string& path) {
    distworker::check(dist_worker_trace_write(get(), format, path.c_str()));
  }

 private:
  friend class Scope;

  struct State {
    explicit State(const DistWorkerConfig& config)
        : chips_are_remote(config.level != 2),
          has_children(config.num_sub_workers > 0 || (chips_are_remote && config.num_devices > 0)),
          has_hosts(config.level >= 4),
          spawns((config.flags & DIST_CONFIG_SPAWN) != 0),
          grace(config.grace_ms == 0 ? 2000.0 : double(config.grace_ms)) {
      distworker::check(dist_worker_create(&config, &handle));
      link->store(handle);
    }
    ~State() { destroy(); }

    void destroy() noexcept {
      if (handle == nullptr) return;
      if (std::uncaught_exceptions() <= exceptions) dist_worker_finish(handle, 0);
      const auto start = std::chrono::steady_clock::now();
      dist_worker_destroy(handle);
      link->store(handle = nullptr);
      // Only a destroy that took a whole grace can have left a thread task running. That task may
      // be inside a registered function, so these are then leaked, as the arena is.
      if (std::chrono::steady_clock::now() - start >= grace && !functions->empty()) {
        static_cast<void>(functions.release());
      }
    }

    const bool chips_are_remote, has_children, has_hosts, spawns;
    const Duration grace;
    const int exceptions = std::uncaught_exceptions();
    DistWorker* handle = nullptr;
    std::int32_t trampoline = -1;
    /// Tells it from other workers, even from an earlier one at the same address.
    const std::uint64_t key = std::uint64_t(std::chrono::steady_clock::now().time_since_epoch().count()) *
                                  0x9e3779b97f4a7c15 + reinterpret_cast<std::uintptr_t>(this);
    const detail::Link link = std::make_shared<std::atomic<DistWorker*>>(nullptr);
    const detail::StripedLink striped_link{link};
    std::mutex mutex;  // guards `functions`
    std::unique_ptr<std::vector<std::shared_ptr<void>>> functions =
        std::make_unique<std::vector<std::shared_ptr<void>>>();
  };

  State& state() const {
    detail::require(state_ != nullptr, "the worker has been moved from");
    return *state_;
  }

  /// Ends the engine while `state_` is still whole: tasks may use this object meanwhile.
  void close() noexcept {
    if (state_) state_->destroy();
  }

  bool is_in_child(const DistTask& task) const {
    return task.worker_type == DIST_WORKER_CHIP ? state().chips_are_remote
                                                : task.worker_type == DIST_WORKER_SUB;
  }

  /// Whether it may run in another process, or on a copy of its arguments. Inside a task, the hosts
  /// are those of the worker that runs that.
  bool is_remote(const DistTask& task) const {
    return is_in_child(task) || (state().has_hosts && num_hosts() > 1);
  }

  detail::Recording* recording() const noexcept { return detail::recording_on(get()); }

  /// A wait may run tasks on this thread, and what they submit must not be taken for captured.
  DistWorker* for_waiting() const {
    detail::require(!recording(), "cannot wait during a capture: its tasks run when launched");
    return get();
  }

  static bool has_ended(DistStatus status) {
    if (status != DIST_NOT_READY) distworker::check(status);
    return status == DIST_OK;
  }

  template <class... P>
  Callable<P...> make_callable(detail::List<P...>) const noexcept {
    Callable<P...> callable;
    callable.worker_ = get();
    return callable;
  }

  void require_no_spawn() const {
    detail::require(!state().spawns,
                    "a spawned child cannot run a function of this program: "
                    "export it from a shared library, and use define_symbol");
  }

  template <class... P>
  void require_usable(const Callable<P...>& callable, bool in_child) const {
    detail::require(callable.worker_ == state().handle, "this worker did not define the callable");
    if (in_child && callable.is_object_) require_no_spawn();
  }

  template <class Function, class... P>
  static void require_outputs_kept() noexcept {
    using Declared = typename detail::Signature<Function>::type;
    static_assert(!detail::drops_output(static_cast<Declared*>(nullptr), detail::List<P...>()),
                  "take an out() or inout() object by reference, or the task writes to a copy");
  }

  /// What a task must keep alive of an argument.
  template <class A>
  std::tuple<> hold(const A&, Options&) const noexcept {
    return {};
  }
  template <class T>
  std::tuple<std::shared_ptr<void>> hold(const Future<T>& future, Options& options) const {
    detail::require(future.state().link == state().link, "the future is another worker's");
    options.after(future);
    return {future.state_};
  }

  struct Release {
    void operator()(DistResult* result) const noexcept { dist_result_release(result); }
  };
  using Shared = std::unique_ptr<DistResult, Release>;

  /// An argument as it travels. `shared` keeps what it needs until the task has been submitted.
  template <class A>
  static const A& pass(const A& argument, bool, std::vector<Shared>&) noexcept {
    return argument;
  }
  template <class T>
  auto pass(const Future<T>& future, bool remote, [[maybe_unused]] std::vector<Shared>& shared) {
    auto& from = *future.state_;
    if (!remote) return detail::future_argument<T>(&from);
    detail::require_crosses<T>();
    if constexpr (detail::is_sequence<T>) {
      DistResult* const result = from.result ? from.result : shared.emplace_back(share(future)).get();
      return detail::future_argument<T>(result, 0, DIST_ARG_RESULT);
    } else {
      return detail::future_argument<T>(&from.slot, sizeof from.slot);
    }
  }

  /// Submits a task that puts the elements of a sequence of this process in shared memory.
  template <class T>
  Shared share(const Future<T>& future) {
    Options options;
    detail::require(!is_remote(options.get()), "a value of one host cannot go to another");
    DistResult* result = nullptr;
    options.raw_.results = &result;
    const auto copy = [state = future.state_](const Call& call) {
      detail::return_sequence(call, *state->slot.value);
    };
    submit(options.after(future), copy);
    return Shared(result);
  }

  /// Whether it may run in a process that was forked at `init`. The first MPI rank is not one.
  bool is_forked(const DistTask& task) const { return is_in_child(task) || (is_remote(task) && !has_ranks()); }

  /// Refuses those of the `values` that point to functions which the task's process may not have.
  template <class... T>
  void require_inherited([[maybe_unused]] const DistTask& task, [[maybe_unused]] const T&... values) const {
    if constexpr ((detail::is_function_pointer<T> || ...)) {
      if (is_forked(task)) (detail::require_inherited(get(), values), ...);
    }
  }

  template <class Closure, class F>
  void require_portable(const DistTask& task, const F& function) const {
    const bool is_placed = (task.flags & (DIST_TASK_ON_HOST | DIST_TASK_PINNED)) != 0;
    detail::require(!state().has_hosts || (is_placed && task.host == 0) || !has_ranks() ||
                        num_hosts() == 1,
                    "a lambda goes by its address, which means nothing on another MPI rank: "
                    "define() it before init(), or submit it with host(0)");
    if (is_in_child(task)) require_no_spawn();
    detail::require(Closure::fits,
                    "the lambda's captures are larger than DIST_MAX_PARAMS_BYTES: pass them by in()");
    detail::require(Closure::is_inline,
                    "a lambda for a child process must be trivially copyable: "
                    "pass the data by in(), or define() the lambda before init()");
    detail::require(!Closure::may_hold_references,
                    "a lambda for a child process cannot capture by reference, or a type without "
                    "standard layout: capture plain values, and pass the rest as arguments");
    if (is_forked(task)) Closure::require_inherited(get(), state().key);
    require_inherited(task, function);
  }

  template <class Packed, class... A>
  TaskId send(DistTask& task, const Options& options, Packed& packed, std::shared_ptr<void> closure,
              const A&... arguments) {
    detail::require(packed.is_portable || !is_remote(task),
                    "an argument for a child process must be of a trivially copyable type");
    require_inherited(task, arguments...);
    task.args = packed.args.data();
    task.num_args = packed.args.size();
    task.params = packed.params.data();
    task.params_bytes = packed.params.size();

    // A captured task can have no callback to free its closure, so the graph keeps it.
    detail::Recording* const capturing = recording();
    if (capturing && closure) capturing->closures.push_back(std::exchange(closure, nullptr));
    const TaskId submitted = detail::submit_with(
        task, options.callback(), std::move(closure),
        [this, loop = options.loop_](const DistTask* ready, TaskId* id) {
          return loop ? loop->submit(get(), ready, id) : dist_worker_submit(get(), ready, id);
        },
        options.observer_ ? std::move(*options.observer_) : nullptr);
    if (capturing && Packed::value_bytes > 0) {
      capturing->value_shapes[submitted] = Packed::value_shape;
    }
    packed.deliver(arguments...);
    return submitted;
  }

  std::unique_ptr<State> state_;
};

/// Owns the buffers that this thread asks for with `out_new` while it lives. Its end does not
/// wait: they are released after the tasks that use them.
class Scope {
 public:
  explicit Scope(Worker& worker) : link_(worker.state().link) {
    distworker::check(dist_worker_scope_begin(worker.get()));
  }
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope() {
    if (DistWorker* worker = detail::follow(link_)) dist_worker_scope_end(worker);
  }

 private:
  detail::Link link_;
};

}  // namespace DIST_CPP_VERSION
}  // namespace distworker

#endif
