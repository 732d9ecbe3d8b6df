"""breaks.py PREFIX CASE: the guard fails on each kind of break, and passes what is lawful.

Each case freezes a small tree, made of today's distworker.h and a library with three of its
symbols, and then changes it as a careless commit would.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
PREFIX = Path(sys.argv[1])
CC = os.environ.get("CC", "cc")
SYMBOLS = ["dist_worker_create", "dist_worker_submit", "dist_worker_drain"]
HEADER, LIST = Path("tree/include/distworker/distworker.h"), Path("home/abi.txt")
RELEASES = Path("home/releases.txt")


def run(*command, **options):
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False, **options)


def succeeds(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout


def guard(command):
    return [sys.executable, HERE / "guard", command, "--prefix", "tree", "--home", "home"]


def refuses(command, *parts):
    before, done = LIST.read_text(), run(*guard(command))
    assert done.returncode == 1 and "Traceback" not in done.stdout, done.stdout
    for part in parts:
        assert part in done.stdout, f"{part!r} is not in: {done.stdout}"
    assert LIST.read_text() == before


def link(symbols=SYMBOLS, soname="libdistworker.so.0"):
    source = "".join(f"void {name}(void) {{}}\n" for name in symbols)
    succeeds(CC, "-shared", "-xc", "-", f"-Wl,-soname,{soname}", "-o", "tree/lib/libdistworker.so", input=source)


def edit(path, pattern, replacement):
    text, count = re.subn(pattern, replacement, path.read_text(), count=1, flags=re.DOTALL)
    assert count == 1, f"{path} has no {pattern}"
    path.write_text(text)


def grow(struct, field):
    edit(HEADER, rf"\}} {struct};", f"{field}; }} {struct};")


def swap_fields():
    edit(HEADER, r"(struct DistTask \{.*?)(int32_t worker_type;)(.*?)(int32_t callable_id;)", r"\1\4\3\2")


def case_symbols():
    link(SYMBOLS[:2])
    refuses("add", "symbol libdistworker.so.0:dist_worker_drain is gone")
    link(soname="libdistworker.so.1")
    refuses("check", "soname lib/libdistworker.so was `libdistworker.so.0` and is `libdistworker.so.1`")
    link([*SYMBOLS, "dist_cpu_run_kernel"])
    succeeds(*guard("check"))
    link([*SYMBOLS, "helper"])
    refuses("check", "symbol libdistworker.so.0:helper", "`tests/abi/guard add`")


def case_layouts():
    swap_fields()
    grow("DistArg", "uint64_t extra")
    grow("DistDeviceInfo", "bool in_padding")
    edit(HEADER, r"uint64_t count;(\s*\} DistPart;)", r"double count;\1")
    edit(HEADER, r"uint64_t staging_in_use;", "")
    refuses(
        "add",
        "field DistTask.worker_type was `at 8, 4 bytes, int` and is `at 12, 4 bytes, int`",
        "struct DistArg was `56 bytes, aligned to 8` and is `64 bytes",
        "field DistArg.extra is new, but DistArg has no `size`",
        "field DistDeviceInfo.in_padding is new, but it lies within",
        "field DistPart.count was",
        "field DistCounters.staging_in_use is gone",
        "sized DistCounters was",
    )


def case_growth_leaves_no_padding():
    grow("DistTask", "uint32_t at_the_end")
    grow("DistCommWait", "uint16_t before_a_hole; uint64_t last")
    refuses("add", "sized DistTask has grown by 4 bytes of padding", "sized DistCommWait has grown by 6 bytes")
    grow("DistTask", "uint32_t reserved")
    edit(HEADER, "before_a_hole;", "before_a_hole; uint16_t reserved[3];")
    succeeds(*guard("add"))


def case_values_and_signatures():
    edit(HEADER, "DIST_TIMEOUT = 5", "DIST_TIMEOUT = 50")
    edit(HEADER, "DIST_SUB_MAILBOX_BYTES 256", "DIST_SUB_MAILBOX_BYTES 512")
    edit(HEADER, r"DIST_MAX_ARGS \d+", "DIST_MAX_ARGS 8")
    edit(HEADER, r"(dist_worker_drain_for\([^)]*)uint64_t", r"\1uint32_t")
    edit(HEADER, r"int32_t \(\*DistTaskFn\)", "void (*DistTaskFn)")
    refuses(
        "check",
        "value DIST_TIMEOUT was `5` and is `50`",
        "value DIST_SUB_MAILBOX_BYTES was",
        "limit DIST_MAX_ARGS was",
        "function dist_worker_drain_for was",
        "type DistTaskFn was",
    )


def case_edits_of_the_list():
    frozen = LIST.read_text()
    # With the header changed to match, so that only the list's own integrity can tell.
    edit(HEADER, "DIST_TIMEOUT = 5", "DIST_TIMEOUT = 50")
    for pattern, replacement in [
        ("value DIST_TIMEOUT: 5\n", "value DIST_TIMEOUT: 50\n"),
        ("value DIST_TIMEOUT: 5\n", ""),
        (r"\Z", "value DIST_TIMEOUT: 50\n"),
        (r"seal \w+\n", ""),
        (r".*", ""),
    ]:
        LIST.write_text(frozen)
        edit(LIST, pattern, replacement)
        refuses("check", "the list has been edited")
        refuses("add", "the list has been edited")
    LIST.write_text(frozen)
    shutil.copyfile(HEADER, "home/frozen/distworker/distworker.h")
    refuses("check", "frozen distworker/distworker.h was")


def case_a_lawful_append():
    before = LIST.read_text()
    link([*SYMBOLS, "dist_worker_pause"])
    grow("DistTask", "uint64_t deadline_ms")
    edit(HEADER, r"uint32_t reserved\[1\];", "uint32_t host;")
    edit(HEADER, "DIST_OK = 0,", "DIST_OK = 0, DIST_PAUSED = 99,")
    edit(HEADER, r"DIST_MAX_ARGS \d+", "DIST_MAX_ARGS 1000000")
    edit(HEADER, "void dist_worker_destroy", "void dist_worker_pause(DistWorker *); void dist_worker_destroy")
    refuses("check", "`tests/abi/guard add`", "function dist_worker_pause", "field DistTask.deadline_ms")
    succeeds(*guard("add"))
    succeeds(*guard("check"))
    added = LIST.read_text().removeprefix(before).splitlines()
    assert len(added) == 8 and "field DistArg.host: at 44, 4 bytes, unsigned int" in added, added
    edit(HEADER, "uint64_t deadline_ms;", "")
    refuses("check", "field DistTask.deadline_ms is gone", "sized DistTask was")


def case_a_release_is_final():
    first = LIST.read_text()
    link([*SYMBOLS, "dist_worker_pause"])
    succeeds(*guard("add"))
    RELEASES.write_text(f"0.1.0 abcdef0 {LIST.read_text().split()[-1]}\n")
    refuses("refreeze", "0.1.0 (abcdef0) has been released")
    # Taking back a whole batch leaves the seals intact.
    link()
    LIST.write_text(first)
    refuses("check", "does not begin with the list of 0.1.0")
    edit(HEADER, "DIST_VERSION_MAJOR 0", "DIST_VERSION_MAJOR 1")
    succeeds(*guard("refreeze"))


def case_the_project_s_own_release_is_final():
    shutil.copyfile(HERE / "releases.txt", RELEASES)
    refuses("refreeze", "has been released")


def case_the_old_client_notices():
    swap_fields()
    libraries = [f"-L{PREFIX}/lib", "-ldistworker", f"-Wl,-rpath,{PREFIX}/lib"]
    succeeds(CC, "-Itree/include", HERE / "client.c", *libraries, "-o", "client")
    done = run("./client", "no kernel is reached")
    assert done.returncode == 1 and "dist_worker_submit" in done.stdout, done.stdout


with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    for directory in [HEADER.parent, Path("tree/lib"), LIST.parent]:
        directory.mkdir(parents=True)
    shutil.copyfile(PREFIX / "include/distworker/distworker.h", HEADER)
    RELEASES.touch()
    link()
    succeeds(*guard("refreeze"))
    globals()[f"case_{sys.argv[2]}"]()
