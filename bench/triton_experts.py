"""An expert layer in vLLM's Triton kernels, launched as its engine does."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from bench import vllm_ops
from bench.coded_mixtures import FP8_BLOCK, CodedMixture
from bench.mixtures import Mixture
from bench.peers import Call, fastest

BLOCK = [FP8_BLOCK, FP8_BLOCK]
FIELDS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")
# More tiles to try, by whether the weights are in FP8, and the mean expert has over 16 rows.
TILES = {
    (False, False): [
        (16, 64, 256, 1, 4, 3),
        (16, 128, 128, 1, 4, 4),
        (32, 128, 128, 1, 4, 4),
        (16, 64, 64, 1, 4, 5),
    ],
    (False, True): [
        (128, 256, 64, 16, 8, 4),
        (128, 128, 64, 16, 8, 4),
        (64, 128, 64, 16, 4, 4),
        (64, 256, 64, 16, 8, 4),
    ],
    (True, False): [(16, 128, 128, 1, 4, 4)],
    (True, True): [(64, 128, 128, 16, 4, 4), (128, 128, 128, 16, 8, 4)],
}
Tile = dict[str, int]
Scaled = tuple[Tensor, Tensor | None]
"""Values, or codes and their scales."""


def _tiles(vllm: ModuleType, layer: Mixture, tokens: int, fp8: bool) -> Iterator[Tile]:
    """Its default tile, those that it ships for Hopper, and a few more."""
    sizes = layer.experts, layer.inner, layer.hidden, layer.top
    yield vllm.get_default_config(tokens, *sizes, *(("fp8_w8a8", BLOCK) if fp8 else (None, None)))
    suffix = f",dtype=fp8_w8a8,block_shape=[{FP8_BLOCK},{FP8_BLOCK}]" if fp8 else ""
    for card in ("H100_80GB_HBM3", "H200"):
        name = f"E={layer.experts},N={layer.inner},device_name=NVIDIA_{card}{suffix}.json"
        if (path := Path(str(vllm.__file__)).parent / "configs" / name).exists():
            tuned = json.loads(path.read_text())
            yield tuned[min(filter(str.isdigit, tuned), key=lambda m: abs(int(m) - tokens))]
    for tile in TILES[fp8, tokens * layer.top > 16 * layer.experts]:
        yield dict(zip(FIELDS, tile, strict=True))


def _activated(both: Tensor, fp8: bool) -> Scaled:
    rows, inner = len(both), both.shape[1] // 2
    if fp8:
        codes, scales = vllm_ops.empty_fp8(rows, inner)
        torch.ops._C.silu_and_mul_per_block_quant(codes, both, scales, FP8_BLOCK, None, False)
        return codes, scales
    active = both.new_empty(rows, inner)
    torch.ops._C.silu_and_mul(active, both)
    return active, None


def _fastest_call(
    vllm: ModuleType, layer: Mixture, x: Tensor, logits: Tensor, w_in: Scaled, w_out: Scaled
) -> Call:
    vllm_ops.load()
    tokens, logits, fp8 = len(x), logits.float(), w_in[1] is not None

    def run(tile: Tile) -> Tensor:
        shares, ids = vllm_ops.route(logits, layer.top)
        rows = vllm_ops.in_fp8(x) if fp8 else (x, None)
        order = vllm._prepare_expert_assignment(ids, tile, tokens, layer.top, layer.experts, None)

        def product(a: Scaled, w: Scaled, top: int, weighs: bool) -> Tensor:
            out = x.new_empty(tokens, layer.top, w[0].shape[1])
            arrays = a[0], w[0], out, a[1], w[1], shares, *order
            types = vllm.tl.bfloat16, fp8, False, False, False, False, BLOCK if fp8 else None
            vllm.invoke_fused_moe_triton_kernel(*arrays, weighs, top, tile, *types)
            return out

        both = product(rows, w_in, layer.top, False).flatten(0, 1)
        return vllm_ops.summed(product(_activated(both, fp8), w_out, 1, True))

    tiles = _tiles(vllm, layer, tokens, fp8)
    return fastest((functools.partial(run, tile) for tile in tiles), cold=True)


def layer_call(vllm: ModuleType, layer: Mixture, x: Tensor, logits: Tensor) -> Call:
    """`vllm` is its module `fused_moe`."""
    return _fastest_call(vllm, layer, x, logits, (layer.w_in.mT, None), (layer.w_out.mT, None))


def fp8_layer_call(vllm: ModuleType, layer: CodedMixture, x: Tensor, logits: Tensor) -> Call:
    w_in, w_out = ((w.codes, w.scales) for w in (layer.coded_in, layer.coded_out))
    return _fastest_call(vllm, layer, x, logits, w_in, w_out)
