"""The golden runner: compiles a directory of kernels, runs it, and compares with a golden file."""

from ._results import CaseResult, RunFailed
from ._runner import case_names, run

__all__ = ["CaseResult", "RunFailed", "case_names", "run"]
