"""Keys and experts that are sharded across two processes."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import raddle
from support import run


def test_two_ranks_match_one_process(tmp_path):
    def rank(number):
        script = Path(__file__).parents[1] / "programs/sharded.py"
        return run(sys.executable, script, number, tmp_path / "store", GLOO_SOCKET_IFNAME="lo")

    with ThreadPoolExecutor(2) as pool:
        assert all("the same" in printed for printed in pool.map(rank, range(2)))


def test_a_mask_that_needs_more_than_distances_is_refused():
    with pytest.raises(raddle.Error, match="sharded keys take only causal, window and band"):
        raddle.distributed.attention(None, None, None, mask=raddle.mask.chunked(4))


def test_listed_keys_are_refused():
    mask = raddle.mask.causal() & raddle.mask.select(np.zeros((1, 1, 1, 4), np.int32))
    with pytest.raises(raddle.Error, match=r"select\(\.\.\.\)\), but sharded keys take only"):
        raddle.distributed.attention(None, None, None, mask=mask)
