"""The golden runner: compiles a directory of kernels, runs it, and compares with a golden file."""

from ._results import CaseResult, Failure
from ._runner import case_names, run

__all__ = ["CaseResult", "Failure", "case_names", "run"]
