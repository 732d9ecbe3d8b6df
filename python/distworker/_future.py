"""A `concurrent.futures.Future` that costs nothing until it is used as one.

The task's state is in the native `Task`. The base class's lock, state and lists are made only when
something asks for them: a callback, `wait` or `as_completed`. From then on the future is *watched*:
the worker's notifier thread *publishes* its end, and runs its callbacks.
"""

import logging
import threading
from collections.abc import Callable, Generator
from concurrent import futures
from concurrent.futures._base import CANCELLED_AND_NOTIFIED, FINISHED, PENDING
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self, TypeVar

from . import _native
from ._code import IMMUTABLE
from ._errors import from_status
from ._lending import Lending
from ._raising import load_error, summarize

T = TypeVar("T")


def _resolve(kind: str, payload: Any) -> tuple[Any, BaseException | None]:
    """The result and the exception, from `Task._outcome`."""
    if kind == "value":
        return payload, None
    if kind == "report":
        try:
            return None, load_error(payload)
        except Exception as error:  # noqa: BLE001 - unpickling runs any code, and its error is the task's
            return None, error
    if kind == "status":
        return None, from_status(*payload)
    return None, payload or RuntimeError("the task has no result, since it was only captured")


class _BaseField:
    """Makes the base class's fields at the first use of one. `__getattr__` would slow every method."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, future: Any, owner: type | None = None) -> Any:
        if future is None:
            return self
        future._start_watching()
        return vars(future)[self._name]


class Future(_native.Task, futures.Future[T]):
    """The future of a task or a launch. It works wherever a `concurrent.futures.Future` does.

    It can be awaited, and as an argument of a task it stands for its result.
    """

    _is_watched = False

    if TYPE_CHECKING:

        def result(self, timeout: float | None = None) -> T: ...

    def _value_or_raise(self, is_done: bool) -> Any:
        """The rest of `result`, after its wait."""
        value, error = self._reveal(is_done)
        if error is not None:
            raise error
        lending = vars(self).get("_lending")
        return lending.reveal(value) if lending else value

    def _is_revealed(self) -> bool:
        """Whether the caller has its value, or could not change that."""
        if not self._has_value():
            return False
        lending = vars(self).get("_lending")
        if lending.revealed if lending else self._was_asked():
            return True
        return type(self._outcome()[1]) in IMMUTABLE

    def _lend(self) -> Lending:
        """Notes that a task takes its value."""
        self._note_lent()
        lending: Lending = vars(self).get("_lending") or vars(self).setdefault(
            "_lending", Lending()
        )
        return lending

    def _lent_value(self) -> Any:
        """The value for a task, which is not the caller's asking for it."""
        value, error = self._reveal(self._wait(None))
        if error is not None:
            raise error
        return value

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = self._reveal(self._wait(timeout))[1]
        if error is not None and self.cancelled():
            raise error
        return error

    def done(self) -> bool:
        is_done = self._wait(0)
        if is_done and self._is_watched:
            self._publish()
        return is_done

    def running(self) -> bool:
        return self._has_started()

    def cancelled(self) -> bool:
        """Also true for a task that needed the output of one that failed."""
        return self._wait(0) and self._is_cancelled()

    def cancel(self) -> bool:
        """Cancels a task that has not started. `Worker.cancel` also stops one that has."""
        if self._withdraw() and self._is_watched:
            self._announce()
        return self.cancelled()

    def set_result(self, result: T) -> None:
        raise futures.InvalidStateError("only its task can end this future")

    def set_exception(self, exception: BaseException | None) -> None:
        raise futures.InvalidStateError("only its task can end this future")

    def __await__(self) -> Generator[Any, None, T]:
        """Unlike `asyncio.wrap_future`, it does not cancel the coroutine if the task was cancelled."""
        if not self.done():
            import asyncio

            loop = asyncio.get_running_loop()
            ended = asyncio.Event()

            def wake(_: object) -> None:
                with suppress(RuntimeError):  # The loop has been closed.
                    loop.call_soon_threadsafe(ended.set)

            self.add_done_callback(wake)
            try:
                yield from ended.wait().__await__()
            except asyncio.CancelledError:
                self.cancel()
                raise
        return self.result()

    def __repr__(self) -> str:
        ended = "cancelled" if self.cancelled() else "finished"
        state = ended if self.done() else "running" if self.running() else "pending"
        return f"<distworker.{type(self).__name__} of task {self.task_id}: {state}>"

    def _resolved(self) -> tuple[Any, BaseException | None]:
        known = vars(self).get("_resolution")
        return known or vars(self).setdefault("_resolution", _resolve(*self._outcome()))

    def _reveal(self, is_done: bool) -> tuple[Any, BaseException | None]:
        if not is_done:
            raise TimeoutError(f"task {self.task_id} has not ended")
        self._report()
        if self._is_watched:
            self._publish()
        return self._resolved()

    if not TYPE_CHECKING:
        _condition, _state, _waiters, _done_callbacks = (_BaseField() for _ in range(4))

    def _start_watching(self) -> None:
        # Threads may race to here, and the first one's fields stand.
        for name, value in vars(futures.Future()).items():
            vars(self).setdefault(name, value)
        self._is_watched = True
        core = self._watch()
        if self._wait(0):
            self._announce()
        if core is not None and core not in _notifiers:
            notifier = _Notifier(core)
            if _notifiers.setdefault(core, notifier) is notifier:
                notifier.start()

    def _publish(self) -> None:
        """Gives the base class the outcome of a task that has ended, and wakes its waiters."""
        is_cancelled = self._is_cancelled()
        # A value is unpickled only when somebody asks for it, by `result`.
        error = self._resolved()[1] if self._has_failed() else None
        with self._condition:
            if self._state != PENDING:
                return
            self._exception = error
            self._state = CANCELLED_AND_NOTIFIED if is_cancelled else FINISHED
            for waiter in self._waiters:
                if is_cancelled:
                    waiter.add_cancelled(self)
                elif error is not None:
                    waiter.add_exception(self)
                else:
                    waiter.add_result(self)

    def _announce(self) -> None:
        self._publish()
        self._run_callbacks("_done_callbacks")

    def _run_callbacks(self, name: str) -> None:
        with self._condition:
            callbacks, vars(self)[name] = vars(self).get(name, []), []
        for callback in callbacks:
            try:
                callback(self)
            except BaseException:
                # Even `SystemExit`: other futures depend on this thread.
                logging.getLogger("concurrent.futures").exception("a callback of %r raised", self)


class Event(Future[T]):
    """A future that the program itself ends. `Worker.event` makes one.

    Tasks wait for it as for a task that uses its arrays, and it holds no worker meanwhile.
    """

    def set_result(self, result: T) -> None:
        """Lets the tasks that follow it start, once what it follows has ended."""
        self._end(result, None)

    def set_exception(self, exception: BaseException | None) -> None:
        """Makes it a failure, which cancels the tasks that follow it."""
        if not isinstance(exception, BaseException):
            raise TypeError(f"an event fails with an exception, not a {type(exception).__name__}")
        self._end(exception, summarize(exception).replace("\0", " "))

    def _end(self, value: object, failure: str | None) -> None:
        # Its holder cannot know that a cancel has come first, so that is no error.
        if not self._complete(value, failure):
            raise futures.InvalidStateError("the event has been completed already")

    def should_stop(self) -> bool:
        """Whether it has been cancelled or has timed out, so that its work is no longer wanted."""
        return self._should_stop()

    def on_stop(self, callback: Callable[[Self], object]) -> None:
        """Has `callback(event)` called once `should_stop` is true, to stop the work.

        The event then keeps its arrays, and stays unfinished, until it is completed.
        """
        with self._condition:
            vars(self).setdefault("_stop_callbacks", []).append(callback)
            is_first = not vars(self).get("_hears_stop")
            self._hears_stop = True
        if is_first:
            self._listen_for_stop()
        if self._is_stopped():
            self._run_callbacks("_stop_callbacks")

    def _announce(self) -> None:
        if self._is_stopped():
            self._run_callbacks("_stop_callbacks")
        if self._wait(0):
            super()._announce()


class _Notifier(threading.Thread):
    """Runs the callbacks of one worker's futures."""

    def __init__(self, core: _native.Core) -> None:
        super().__init__(name="dw-notifier", daemon=True)
        self._core = core
        self._progress = threading.Condition()

    def run(self) -> None:
        # No variable here holds a future while it sleeps: a result may be large, or hold the worker.
        while self._announce(self._core.next_due()):
            with self._progress:
                self._core.note_announced()
                self._progress.notify_all()
        del _notifiers[self._core]

    @staticmethod
    def _announce(due: list[Future[Any]]) -> bool:
        for future in due:
            future._announce()
        return bool(due)

    def await_idle(self) -> None:
        with self._progress:
            self._progress.wait_for(lambda: not self._core.has_due())


_notifiers: dict[_native.Core, _Notifier] = {}


def has_callbacks(core: _native.Core) -> bool:
    """Whether `finish_callbacks` may have to wait."""
    return core in _notifiers


def _other_notifier(core: _native.Core) -> _Notifier | None:
    notifier = _notifiers.get(core)
    return (
        notifier
        if notifier and notifier is not threading.current_thread() and notifier.is_alive()
        else None
    )


def await_callbacks(core: _native.Core) -> None:
    """Waits for the callbacks of the tasks that have ended."""
    if notifier := _other_notifier(core):
        notifier.await_idle()


def finish_callbacks(core: _native.Core) -> None:
    """Waits for the callbacks of a closed worker."""
    if notifier := _other_notifier(core):
        notifier.join()
