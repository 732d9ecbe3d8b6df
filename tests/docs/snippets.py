"""snippets.py [--full] PAGE...: compiles or runs each fenced block of the pages.

The blocks of a page are taken in turn, in one new directory that has `hello.c`. The environment has
PREFIX (an installed tree), TARGET (Cargo's directory) and CHECKOUT.

| language | what is done with a block                                                           |
|----------|-------------------------------------------------------------------------------------|
| c, cpp   | built and run; without a `main`, compiled after the library's header                |
| python   | run; a comment after a `print` has to be in the output                              |
| cmake    | configured and built, and its program `hello` is run                                |
| rust     | left to `cargo test --doc`, if the crate includes the page                          |
| text     | nothing: it is not code                                                             |
| sh       | run, but only if it has a recipe, as commands can do anything                       |

Any other block fails. recipes.toml completes the blocks that do not stand alone. With --full, only
those that it calls slow are run.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import textwrap
import tomllib
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
FENCE = re.compile(r"(?ms)^( *)(```+|~~~+) *(\S*)[^\n]*\n(.*?)^\1\2 *$")
ADVICE = "tests/docs/recipes.toml says how to complete a block"


@dataclass
class Recipe:
    """Described in recipes.toml."""

    page: str = ""
    has: str = ""
    before: str = ""
    after: str = ""
    first: str = ""
    then: str = ""
    file: str = ""
    options: str = ""
    prints: str = ""
    slow: bool = False
    not_run: str = ""


class Failure(Exception):
    pass


def require(condition, complaint):
    if not condition:
        raise Failure(complaint)


def shell(commands, *options):
    done = subprocess.run(
        ["bash", "-eu", "-o", "pipefail", *options, "-c", commands],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    require(done.returncode == 0, f"status {done.returncode}\n{done.stdout}{done.stderr}")
    return done.stdout


def run_compiled(compiler, header, file, options):
    command = f'{compiler} -Wall -Wextra -Werror -I"$PREFIX/include" {file}'
    if not re.search(r"\bmain\(", Path(file).read_text()):
        return shell(f"{command} -include distworker/{header} -fsyntax-only {options}")
    libraries = '-Wl,--as-needed -L"$PREFIX/lib" -ldistworker -ldl -lm -pthread'
    shell(f"{command} {options} {libraries} -o program")
    return shell('LD_LIBRARY_PATH="$PREFIX/lib" ./program')


def run(page, language, text, recipe):
    """Gives the output."""
    language = {"c++": "cpp", "bash": "sh"}.get(language, language)
    names = {"python": "snippet.py", "cmake": "CMakeLists.txt"}
    file = recipe.file or names.get(language, f"snippet.{language}")
    Path(file).write_text(recipe.before + text + recipe.after)
    match language:
        case "c":
            return run_compiled("cc -std=c99", "distworker.h", file, recipe.options)
        case "cpp":
            return run_compiled("c++ -std=c++17", "distworker.hpp", file, recipe.options)
        case "python":
            output = shell(f"python {file}")
            for expected in re.findall(r"print\(.*\) +# (.*)", text):
                require(expected in output, f"it printed {output!r}, not {expected!r}")
            return output
        case "cmake":
            configure = f'cmake -B build -DCMAKE_PREFIX_PATH="$PREFIX" {recipe.options}'
            shell(f"rm -rf build; {configure}; cmake --build build")
            return shell("build/hello")
        case "rust":
            included = f'include_str!("../{page.relative_to(CHECKOUT)}")'
            require(included in (CHECKOUT / "src/lib.rs").read_text(), f"lib.rs lacks {included}")
        case "sh":
            require(recipe.page, "commands need a recipe, even an empty one")
            return shell(f"source ./{file}")
        case _:
            require(language == "text" or recipe.then, f"nothing checks the language {language!r}")
    return ""


def look_over(language, text):
    """What can be checked without running it."""
    if language == "python":
        compile(text, "snippet", "exec")
    if language != "sh":
        return
    shell(text, "-n")
    for line in text.replace("\\\n", "").splitlines():
        program, *words = shlex.split(line, comments=True) or [""]
        if "/" in program and program.partition("/")[0] in os.listdir(CHECKOUT):
            require(os.access(CHECKOUT / program, os.X_OK), f"there is no program {program}")
            for option in (word for word in words if word.startswith("--")):
                usage = shell(f'cd "$CHECKOUT"; {program} --help')
                require(option.partition("=")[0] in usage, f"{program} has no {option}")


def check_block(page, language, text, recipe, is_full):
    if recipe.not_run or recipe.slow != is_full:
        look_over(language, text)
        return f"not run: {recipe.not_run or 'the other set of tests has it'}"
    shell(recipe.first)
    output = run(page, language, text, recipe) + shell(recipe.then)
    require(re.search(recipe.prints, output), f"it printed {output!r}, not {recipe.prints!r}")
    return "ok"


def check_page(page, recipes, is_full):
    """Gives the number of failures."""
    source, failures = page.read_text(), 0
    unused = list(recipes)
    shutil.copy(CHECKOUT / "c_examples/hello.c", ".")
    for block in FENCE.finditer(source):
        language, text = block[3], textwrap.dedent(block[4])
        recipe = next((it for it in recipes if it.has in text), Recipe())
        unused = [it for it in unused if it is not recipe]
        try:
            verdict = check_block(page, language, text, recipe, is_full)
        except (Failure, SyntaxError) as why:
            verdict, failures = f"FAILED: {why}\n({ADVICE})", failures + 1
        line = source.count("\n", 0, block.start()) + 1
        print(f"{page.name}:{line}: {language}: {verdict}", flush=True)
    for recipe in unused:
        print(f"{page.name}: FAILED: no block has {recipe.has!r}, as tests/docs/recipes.toml says")
    return failures + len(unused)


def main():
    is_full = "--full" in sys.argv
    pages = [Path(word).resolve() for word in sys.argv[1:] if word != "--full"]
    listed = tomllib.loads(Path(__file__).with_name("recipes.toml").read_text())
    recipes = [Recipe(**fields) for fields in listed["block"]]
    os.environ["CHECKOUT"] = str(CHECKOUT)
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    failures = 0
    for page in pages:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["XDG_CACHE_HOME"] = f"{scratch}/cache"
            os.mkdir(f"{scratch}/page")
            os.chdir(f"{scratch}/page")
            failures += check_page(page, [it for it in recipes if it.page == page.name], is_full)
            os.chdir("/")
    return failures != 0


if __name__ == "__main__":
    sys.exit(main())
