"""A program that makes one call into the user's PyPTO. Its argument is the request, as JSON.

PyPTO's modules have generic names and state of their own, so they stay out of the runner's process.
"""

import json
import logging
import runpy
import sys
from pathlib import Path
from typing import Any


def compile_source(root: Path, request: dict[str, Any]) -> None:
    from kernel_compiler import KernelCompiler

    platform, runtime, source = request["platform"], request["runtime"], request["source"]
    compiler = KernelCompiler(platform)
    if request["core_type"] is None:
        binary = compiler.compile_orchestration(runtime, source)
    else:
        home = root / "src" / platform.removesuffix("sim") / "runtime" / runtime
        config = runpy.run_path(str(home / "build_config.py"))["BUILD_CONFIG"]
        includes = [home / it for it in config.get("aicore", {}).get("include_dirs", [])]
        includes.append(root / "src/common/task_interface")
        extra = list(map(str, includes))
        binary = compiler.compile_incore(source, request["core_type"], request["isa"], extra)
        if not platform.endswith("sim"):
            from elf_parser import extract_text_section

            binary = extract_text_section(binary)
    Path(request["output"]).write_bytes(binary)


def build_runtime(_: Path, request: dict[str, Any]) -> None:
    from runtime_builder import RuntimeBuilder

    RuntimeBuilder(request["platform"]).get_binaries(request["runtime"], build=True)


def clone_isa(_: Path, request: dict[str, Any]) -> None:
    from distworker.pypto import install

    install()
    from code_runner import _ensure_pto_isa_root

    # Only its log says why it failed.
    logging.disable(logging.NOTSET)
    if not _ensure_pto_isa_root(True, request["commit"], request["protocol"]):
        sys.exit(1)


def main() -> None:
    request = json.loads(sys.argv[1])
    root = Path(request["root"])
    sys.path[:0] = [str(root / "python"), str(root / "examples/scripts")]
    # Its exceptions repeat what it logs.
    logging.disable()
    jobs = {"compile": compile_source, "build": build_runtime, "clone": clone_isa}
    try:
        jobs[request["job"]](root, request)
    except Exception as error:  # noqa: BLE001 - the runner shows the text
        sys.exit(str(error) or repr(error))


if __name__ == "__main__":
    main()
