"""What an installed tree offers to programs that are already compiled, as a dict of items.

The names come from the headers' text. Every type, size, offset and value comes from the compiler.
"""

import os
import re
import subprocess
import tempfile
from pathlib import Path

LIBRARIES = [
    "lib/libdistworker.so",
    "lib/libdistworker_dfr.so",
    "lib/distworker/cpu/libruntime.so",
    "lib/distworker/cpu/libascendcl.so",
    "lib/distworker/cpu/libhccl.so",
    "lib/distworker/cpu/libacl_rt.so",
    "lib/distworker/cpu/libmsprofiler.so",
]
VENDOR = "lib/distworker/ascend/include"
HEADERS = ["include/distworker/*.h", f"{VENDOR}/*/rt.h", f"{VENDOR}/*/acl.h", f"{VENDOR}/*/hccl.h"]
# Macros that are no constants of the interface.
UNLISTED = re.compile(r"DIST_VERSION\w*|RT_OPTIONAL")

# Exported only so that a spawned child of the same library finds it.
INTERNAL = {"dist_cpu_run_kernel"}

PROBE = r"""
#include <cxxabi.h>
#include <stddef.h>
#include <stdio.h>
#include <typeinfo>
static const char *spell(const std::type_info &type) { return abi::__cxa_demangle(type.name(), 0, 0, 0); }
#define FUNCTION(f) printf("function " #f ": %s\n", spell(typeid(f)));
#define TYPE(T) printf("type " #T ": %s\n", spell(typeid(T)));
#define SIZE(kind, T) printf(#kind " " #T ": %zu bytes, aligned to %zu\n", sizeof(T), alignof(T));
#define FIELD(T, f) \
  printf("field " #T "." #f ": at %zu, %zu bytes, %s\n", offsetof(T, f), sizeof(T::f), spell(typeid(decltype(T::f))));
#define VALUE(kind, v) printf(#kind " " #v ": %lld\n", (long long)(v));
"""


def output(*command, **options):
    environment = os.environ | {"LC_ALL": "C"}
    run = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, env=environment, **options)
    return run.stdout


def libraries(prefix):
    items = {}
    for path in LIBRARIES:
        if (prefix / path).exists():
            found = re.search(r"soname: \[(.*)\]", output("readelf", "-d", prefix / path))
            soname = items[f"soname {path}"] = found[1] if found else "none"
            for line in output("nm", "-D", "--defined-only", prefix / path).splitlines():
                if (symbol := line.split()[-1]) not in INTERNAL:
                    items[f"symbol {soname}:{symbol}"] = "exported"
    return items


def own_text(prefix, includes):
    """The preprocessed text of the tree's own headers, and the names of their constants."""
    lines, macros, is_own = [], [], False
    preprocess = [os.environ.get("CC", "cc"), "-E", "-dD", f"-I{prefix / VENDOR}", "-xc", "-"]
    for line in output(*preprocess, input=includes).splitlines():
        if marker := re.match(r'# \d+ "(.*)"', line):
            is_own = marker[1].startswith(str(prefix))
        elif is_own and not line.startswith("#"):
            lines.append(line)
        elif is_own and (macro := re.match(r"#define (\w+) +\S", line)) and not UNLISTED.fullmatch(macro[1]):
            macros.append(macro[1])
    return " ".join(lines), macros


def declarations(text):
    """Each declaration without its braces, and what they held."""
    start, depth, opened, body = 0, 0, 0, None
    for mark in re.finditer(r"[{};]", text):
        at = mark.start()
        if mark[0] == "{":
            opened, depth = opened if depth else at, depth + 1
        elif mark[0] == "}":
            depth -= 1
            if depth == 0 and text[start:opened].rstrip().endswith(")"):
                start = at + 1  # an inline function, which its callers carry
            elif depth == 0:
                body = (opened, at)
        elif depth == 0:
            if body:
                yield f"{text[start : body[0]]} {text[body[1] + 1 : at]}".strip(), text[body[0] + 1 : body[1]]
            else:
                yield text[start:at].strip(), None
            start, body = at + 1, None


def declared(declaration):
    """The name in `int *x[2]`, `int (*x)(void)` or `int x(void)`."""
    pointer = re.match(r"[^(]*\(\s*\*\s*(\w+)", declaration)
    return pointer[1] if pointer else re.findall(r"\w+", re.split(r"[(\[]", declaration)[0])[-1]


def questions(head, body):
    name, words = declared(head), head.split()
    if body is None:
        if words[0] != "typedef":
            yield f"FUNCTION({name})"
        elif words[1] not in ("struct", "union") or len(words) > 4 or "*" in head:
            yield f"TYPE({name})"
    elif "enum" in words:
        if words[0] == "typedef":
            yield f"SIZE(enum, {name})"
        yield from (f"VALUE(value, {it.split('=')[0].strip()})" for it in body.split(",") if it.strip())
    else:
        members = [it for it in body.split(";") if it.strip()]
        fields = [declared(it) for member in members for it in ([member] if "(" in member else member.split(","))]
        is_sized = name == "HcclCommConfig" or (name.startswith("Dist") and fields[0] == "size")
        yield f"SIZE({'sized' if is_sized else 'struct'}, {name})"
        yield from (f"FIELD({name}, {field})" for field in fields)


def headers(prefix):
    includes = "".join(f'#include "{path}"\n' for pattern in HEADERS for path in sorted(prefix.glob(pattern)))
    text, macros = own_text(prefix, includes)
    asked = [f"VALUE({'limit' if it.startswith('DIST_MAX_') else 'value'}, {it})" for it in macros]
    asked += [question for declaration in declarations(text) for question in questions(*declaration)]
    with tempfile.TemporaryDirectory() as scratch:
        source = includes + PROBE + "int main() {\n" + "\n".join(asked) + "\n}\n"
        output(os.environ.get("CXX", "c++"), f"-I{prefix / VENDOR}", "-xc++", "-", "-o", f"{scratch}/probe", input=source)
        return dict(line.split(": ", 1) for line in output(f"{scratch}/probe").splitlines())


def describe(prefix):
    prefix = Path(prefix).resolve()
    return libraries(prefix) | headers(prefix)
