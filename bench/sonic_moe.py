"""An expert layer in SonicMoE's kernels for inference, after vLLM's top-k.

Each matmul takes the fastest of eight tiles, in the place of its autotuner.
"""

import functools
import importlib
from types import ModuleType

import torch
from torch import Tensor

from bench import vllm_ops
from bench.mixtures import Mixture, interleaved
from bench.peers import Call, fastest

# Rows, columns, whether the consumers take turns, and the blocks of a cluster.
TILES = [
    (128, 256, False, 2),
    (128, 256, False, 1),
    (128, 192, True, 2),
    (128, 192, True, 1),
    (128, 128, True, 1),
    (128, 128, True, 2),
    (256, 128, False, 1),
    (256, 192, False, 1),
]


@functools.cache
def _configs() -> list[object]:
    """QuACK keys its plans by a config's `id`, so each must stay alive."""
    config = importlib.import_module("quack.gemm_config").GemmConfig
    return [
        config(tile_m=m, tile_n=n, pingpong=turns, cluster_m=cluster, is_dynamic_persistent=False)
        for m, n, turns, cluster in TILES
    ]


@functools.cache
def _combiner() -> ModuleType:
    """Its autotuner would try dozens of tiles."""
    module = importlib.import_module("sonicmoe.functional.reduction_over_k_gather")
    tuner, kept = module.token_gather_sum_kernel, ((1024, 1), (1024, 2), (2048, 2))
    tuner.configs = [
        x
        for x in tuner.configs
        if x.num_warps == 4 and (x.kwargs["BLOCK_H"], x.kwargs["BLOCK_K"]) in kept
    ]
    return module


def layer_call(sonic: ModuleType, layer: Mixture, x: Tensor, logits: Tensor) -> Call:
    """`sonic` is its module `triton_kernels`."""
    vllm_ops.load()
    quack = importlib.import_module("quack.gemm_interface")
    rows, logits, w_in = len(x) * layer.top, logits.float(), interleaved(layer.w_in.mT).mT
    sizes = layer.experts, layer.experts + 1, rows, rows, rows
    counts, starts, source, scatter, back = (x.new_empty(n, dtype=torch.int32) for n in sizes)

    def sort() -> Tensor:
        shares, ids = vllm_ops.route(logits, layer.top)
        sonic.TC_topk_router_metadata_triton(
            ids, layer.experts, counts, starts, source, scatter, back
        )
        return shares.view(-1)

    def up(config: object) -> Tensor:
        options = {"activation": "swiglu", "store_preact": False, "config": config}
        active: Tensor = quack.gemm_gated(x, w_in, cu_seqlens_m=starts, A_idx=source, **options)[1]
        return active

    def down(active: Tensor, config: object) -> Tensor:
        y = x.new_empty(rows, layer.hidden)
        quack.gemm_tuned.fn(active, layer.w_out, y, cu_seqlens_m=starts, config=config)
        return y

    sort()
    first = fastest((functools.partial(up, config) for config in _configs()), cold=True)
    active = first()
    downs = {functools.partial(down, active, config): config for config in _configs()}
    second = downs[fastest(downs, cold=True)]

    def run() -> Tensor:
        shares, out = sort(), torch.empty_like(x)
        _combiner().token_gather_and_sum_varlen_K_triton(
            down(first(), second), shares, out, back, None, len(x), layer.top, layer.hidden, False
        )
        return out

    return run
