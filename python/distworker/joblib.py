"""Runs joblib's `Parallel`, and so scikit-learn's `n_jobs`, on distworker's children."""

__all__ = ["install"]


def install(*, default: bool = True) -> None:
    """Registers the backend "distworker". It needs joblib 1.5 or later.

    If it is the `default`, it serves every `Parallel` that would use joblib's own processes.
    Otherwise `joblib.parallel_config(backend="distworker")` selects it.
    """
    import joblib

    from ._joblib_backend import Backend

    joblib.register_parallel_backend("distworker", Backend, make_default=default)
