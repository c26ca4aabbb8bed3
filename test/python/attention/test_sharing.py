"""Threads, streams and processes that share modules and the disk cache."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import raddle
from support import python

CALL = """
import os, sys, numpy as np, raddle
x = np.ones((4, 1, 200, 8), np.float32)
assert raddle.attention(x, x, x).min() > 0.99
"""


def counts(folder, code=CALL, **environment):
    """The compiles and the cache hits of a new process."""
    return python(
        code + "print(*raddle.stats()[:2])", RADDLE_CACHE_DIR=folder, **environment
    ).strip()


def test_threads_share_one_compilation():
    q, k = np.random.default_rng(0).standard_normal((2, 1, 2, 200, 56), np.float32)
    before = raddle.stats().compiles
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda _: raddle.attention(q, k, k), range(24)))
    assert raddle.stats().compiles == before + 1
    assert all(np.array_equal(result, results[0]) for result in results)


def test_a_forked_child_can_call():
    fork = "pid = os.fork()\nraddle.attention(x, x, x)\nprint(os.wait()[1]) if pid else os._exit(0)"
    assert python(CALL + fork, PYTHONWARNINGS="ignore").strip() == "0"


def test_a_fork_while_another_thread_compiles():
    fork = """
import signal, threading, time
threading.Thread(target=raddle.attention, args=[x[..., :5]] * 3).start()
time.sleep(0.05)
if os.fork() == 0:
    signal.alarm(60)
    raddle.attention(*[x[..., :6]] * 3)
    os._exit(0)
print(os.wait()[1])"""
    assert python(CALL + fork, PYTHONWARNINGS="ignore").strip() == "0"


@pytest.mark.gpu
def test_threads_on_streams_of_their_own():
    import torch

    given = torch.randn(6, 2, 4, 3000, 64, device="cuda").half()
    expected = [raddle.attention(x[:, :, :1], x, x).clone() for x in given]
    torch.cuda.synchronize()

    def work(i):
        with torch.cuda.stream(torch.cuda.Stream()):
            outs = [raddle.attention(given[i][:, :, :1], given[i], given[i]) for _ in range(50)]
            return all(torch.equal(out, expected[i]) for out in outs)

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(6)))


def test_a_damaged_entry_and_a_folder_that_cannot_be_written(tmp_path):
    assert [counts(tmp_path), counts(tmp_path)] == ["1 0", "0 1"]
    (entry,) = tmp_path.iterdir()
    whole = entry.read_bytes()
    for damaged in (whole[:-100], b"", whole[:999] + bytes([whole[999] ^ 1]) + whole[1000:]):
        entry.write_bytes(damaged)
        assert [counts(tmp_path), counts(tmp_path)] == ["1 0", "0 1"]
    assert [counts(entry / "under a file"), counts("/proc/self")] == ["1 0", "1 0"]


def test_each_target_has_its_own_entries(tmp_path):
    assert [counts(tmp_path), counts(tmp_path, RADDLE_PLAN_FOR="sm_80")] == ["1 0", "1 0"]


def test_a_process_that_is_killed_while_it_writes(tmp_path):
    # A write past this limit ends the process in the middle of the file.
    limit = """
import resource, signal, raddle
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"""
    environment = os.environ | {"RADDLE_CACHE_DIR": str(tmp_path)}
    killed = subprocess.run([sys.executable, "-B", "-c", limit + CALL], env=environment)
    assert killed.returncode == -signal.SIGXFSZ
    (part,) = tmp_path.iterdir()
    assert part.stat().st_size == 1000
    os.utime(part, (0, 0))
    assert [counts(tmp_path), counts(tmp_path)] == ["1 0", "0 1"]
    assert not part.exists()


def test_eight_processes_compile_one_variant(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        assert "1 0" in list(pool.map(counts, [tmp_path] * 8))
    assert len(list(tmp_path.iterdir())) == 1
    assert counts(tmp_path) == "0 1"


def test_the_cache_drops_what_was_used_least_lately(tmp_path):
    first, second, third = (CALL.replace("8)", f"{dim})") for dim in (8, 6, 4))
    assert [counts(tmp_path, code) for code in (first, second, first)] == ["1 0", "1 0", "0 1"]
    room = sum(entry.stat().st_size for entry in tmp_path.iterdir()) * 5 // 4
    (tmp_path / "notes.txt").write_bytes(bytes(room))
    assert counts(tmp_path, third, RADDLE_CACHE_BYTES=room) == "1 0"
    assert [counts(tmp_path, code) for code in (first, third, second)] == ["0 1", "0 1", "1 0"]
    assert (tmp_path / "notes.txt").exists()
