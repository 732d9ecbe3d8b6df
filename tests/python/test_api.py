"""The public names and signatures are those of public_api.txt."""

import inspect
import pickle

import distworker
import public_api
import pytest


def test_nothing_that_was_promised_has_changed():
    assert sorted(public_api.promised() - public_api.current()) == []


def test_nothing_is_public_by_accident():
    new = sorted(public_api.current() - public_api.promised())
    assert new == [], "to keep these for good, run tests/python/public_api.py"
    for module in public_api.modules():
        if module.__name__.count(".") < 2:
            names = {it for it, value in vars(module).items() if not inspect.ismodule(value)}
            assert {it for it in names if it[0] != "_"} - {"Path"} == set(module.__all__)


@pytest.mark.parametrize(
    ("drain", "breaks"),
    [
        (lambda self, timeout=None, more=1, *, other=2: None, False),
        (lambda self, more=1, timeout=None: None, True),
        (lambda self, timeout=None, *, more: None, True),
        (lambda self, seconds=None: None, True),
        (lambda self, *, timeout=None: None, True),
        (lambda self, timeout=0: None, True),
        (None, True),
    ],
)
def test_the_list_tells_a_break_from_growth(monkeypatch, drain, breaks):
    monkeypatch.setattr(distworker.Worker, "drain", drain)
    assert bool(public_api.promised() - public_api.current()) == breaks


def test_a_new_keyword_of_submit_is_a_break(monkeypatch):
    signature = inspect.signature(distworker.Worker.submit)
    *named, others = signature.parameters.values()
    new = inspect.Parameter("deadline", inspect.Parameter.KEYWORD_ONLY, default=None)

    def submit(): ...

    monkeypatch.setattr(distworker.Worker, "submit", submit)
    for added in [], [new]:
        submit.__signature__ = signature.replace(parameters=[*named, *added, others])
        assert bool(public_api.promised() - public_api.current()) == bool(added)


def test_exceptions_go_by_their_public_names():
    for module in public_api.modules():
        for kind in (getattr(module, name) for name in module.__all__):
            if isinstance(kind, type) and issubclass(kind, Exception):
                assert "._" not in kind.__module__ and pickle.loads(pickle.dumps(kind)) is kind
