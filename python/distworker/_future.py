"""A `concurrent.futures.Future` that costs nothing until it is used as one.

The task's state is in the native `Ticket`. The base class's lock, state and lists are made only when
something asks for them: a callback, `wait` or `as_completed`. From then on the future is *watched*:
the worker's notifier thread *publishes* its end, and runs its callbacks.
"""

import logging
import pickle
import threading
from concurrent import futures
from concurrent.futures._base import CANCELLED_AND_NOTIFIED, FINISHED, PENDING
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from . import _native
from ._errors import from_status
from ._raising import load_error

T = TypeVar("T")

# `Form` in `native.h`.
_VALUE, _PICKLE, _ERROR, _PICKLED_ERROR, _GROUP, _STATUS, _NOTHING = range(7)
_DIST_CANCELLED = 6

_notifiers: dict[_native.Core, threading.Thread] = {}


def _decode(form: int, payload: Any) -> Any:
    if form == _GROUP:
        return [_decode(*member) for member in payload]
    if form == _NOTHING:
        raise RuntimeError("the task has no result: it was captured, or its reply was overwritten")
    return pickle.loads(payload) if form == _PICKLE else payload


def _resolve(form: int, payload: Any) -> tuple[Any, BaseException | None]:
    """The result and the exception."""
    try:
        if form == _ERROR:
            return None, payload
        if form == _PICKLED_ERROR:
            return None, load_error(payload)
        if form == _STATUS:
            return None, from_status(*payload)
        return _decode(form, payload), None
    except Exception as error:  # noqa: BLE001 - unpickling runs any code, and its error is the task's
        return None, error


class Future(_native.Ticket, futures.Future[T]):
    """The future of a task or a launch. It works wherever a `concurrent.futures.Future` does."""

    _is_watched = False
    # Whether the caller has been given its exception.
    _is_seen = False

    def result(self, timeout: float | None = None) -> T:
        outcome = self._outcome(timeout)
        if outcome and outcome[0] == _VALUE and not self._is_watched:
            return outcome[1]  # type: ignore[no-any-return]
        value, error = self._reveal(outcome)
        if error is not None:
            raise error
        return value  # type: ignore[no-any-return]

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = self._reveal(self._outcome(timeout))[1]
        if error is not None and self.cancelled():
            raise error
        return error

    def done(self) -> bool:
        is_done = self._outcome(0) is not None
        if is_done and self._is_watched:
            self._publish()
        return is_done

    def running(self) -> bool:
        return self._has_started()

    def cancelled(self) -> bool:
        """Also true for a task that needed the output of one that failed."""
        outcome = self._outcome(0)
        return outcome is not None and outcome[0] == _STATUS and outcome[1][0] == _DIST_CANCELLED

    def cancel(self) -> bool:
        """Cancels a Python task that has not started. `Worker.cancel` also stops one that has."""
        if self._withdraw() and self._is_watched:
            self._announce()
        return self.cancelled()

    def set_result(self, result: object) -> NoReturn:
        raise futures.InvalidStateError("only its task can end this future")

    def set_exception(self, exception: BaseException | None) -> NoReturn:
        self.set_result(exception)

    def __repr__(self) -> str:
        ended = "cancelled" if self.cancelled() else "finished"
        state = ended if self.done() else "running" if self.running() else "pending"
        return f"<distworker.Future of task {self.task_id}: {state}>"

    def _resolved(self, outcome: tuple[int, Any]) -> tuple[Any, BaseException | None]:
        known = vars(self).get("_resolution")
        return known or vars(self).setdefault("_resolution", _resolve(*outcome))

    def _reveal(self, outcome: tuple[int, Any] | None) -> tuple[Any, BaseException | None]:
        if outcome is None:
            raise TimeoutError(f"task {self.task_id} has not ended")
        self._is_seen = True
        if self._is_watched:
            self._publish()
        return self._resolved(outcome)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name not in ("_condition", "_state", "_waiters", "_done_callbacks"):
                raise AttributeError(f"'Future' object has no attribute {name!r}")
            self._start_watching()
            return vars(self)[name]

    def _start_watching(self) -> None:
        # Threads may race to here, and the first one's fields stand.
        for name, value in vars(futures.Future()).items():
            vars(self).setdefault(name, value)
        self._is_watched = True
        core = self._watch()
        if self._outcome(0) is not None:
            self._announce()
        if core is not None and core not in _notifiers:
            thread = threading.Thread(target=_notify, args=(core,), name="dw-notifier", daemon=True)
            if _notifiers.setdefault(core, thread) is thread:
                thread.start()

    def _publish(self) -> None:
        """Gives the base class the outcome of a task that has ended, and wakes its waiters."""
        outcome = self._outcome(0)
        assert outcome is not None
        (value, error), is_cancelled = self._resolved(outcome), self.cancelled()
        with self._condition:
            if self._state != PENDING:
                return
            self._result, self._exception = value, error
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
        with self._condition:
            callbacks, vars(self)["_done_callbacks"] = vars(self)["_done_callbacks"], []
        for callback in callbacks:
            try:
                callback(self)
            except BaseException:
                # Even `SystemExit`: other futures depend on this thread.
                logging.getLogger("concurrent.futures").exception("a callback of %r raised", self)


def _announce_all(due: list[Future[Any]]) -> bool:
    for future in due:
        future._announce()
    return bool(due)


def _notify(core: _native.Core) -> None:
    # No variable here holds a future while it sleeps: a result may be large, or hold the worker.
    while _announce_all(core.next_due()):
        pass
    del _notifiers[core]


def has_callbacks(core: _native.Core) -> bool:
    """Whether `finish_callbacks` may have to wait."""
    return core in _notifiers


def finish_callbacks(core: _native.Core) -> None:
    """Waits for the callbacks of a closed worker."""
    thread = _notifiers.get(core)
    if thread is not None and thread is not threading.current_thread() and thread.is_alive():
        thread.join()
