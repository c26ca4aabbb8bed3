"""`python pages.py PAGE` runs a page's snippets in order, and checks what they print.

A `text` block straight after a `python` block is its output, and a `console` block has commands
with theirs. In both, `...` stands for anything.
"""

import contextlib
import doctest
import io
import re
import subprocess
import sys
from pathlib import Path

import givens

SNIPPET = re.compile(r"(?ms)^```(python|console)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?")


def check(source, expected, printed):
    if not doctest.OutputChecker().check_output(expected, printed, doctest.ELLIPSIS):
        print(f"{source}\nshould print\n{expected}\nbut printed\n{printed}")
        return False
    return True


def run_commands(block):
    for command, expected in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", block):
        done = subprocess.run(
            ["bash", "-c", command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        yield check(command, expected, done.stdout) and done.returncode == 0


def run_page(page):
    names = getattr(givens, page.stem, dict)()
    for kind, code, expected in SNIPPET.findall(page.read_text()):
        if kind == "console":
            yield from run_commands(code)
            continue
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(code, page.name, "exec"), names)
        yield check(code, expected, printed.getvalue())


if __name__ == "__main__":
    results = list(run_page(Path(sys.argv[1])))
    sys.exit(not results or not all(results))
