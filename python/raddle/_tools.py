"""The commands `raddle-compile`, `raddle-opt` and `raddle-run`, on this package's compiler."""

import functools
import os
import signal
import sys

from raddle import _native
from raddle._run.compiling import prefer_packaged_ptxas


def _main(name: str) -> int:
    # Python would hold Ctrl-C back until the tool returns, and it ignores a closed pipe.
    for number in (signal.SIGINT, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    prefer_packaged_ptxas()
    return _native.run_tool(*map(os.fsencode, (name, *sys.argv[1:])))


compile = functools.partial(_main, "raddle-compile")
opt = functools.partial(_main, "raddle-opt")
run = functools.partial(_main, "raddle-run")
