"""An expert layer in FP8 in vLLM's Triton kernels, launched as its engine does."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from bench import vllm_ops
from bench.coded_mixtures import FP8_BLOCK, CodedMixture
from bench.codes import Coded
from bench.peers import Call, fastest

BLOCK = [FP8_BLOCK, FP8_BLOCK]
FIELDS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")
# More tiles to try, where the mean expert has at most 16 rows and where it has more.
FEW_ROWS = [(16, 128, 128, 1, 4, 4)]
MANY_ROWS = [(64, 128, 128, 16, 4, 4), (128, 128, 128, 16, 8, 4)]


def _tiles(vllm: ModuleType, layer: CodedMixture, tokens: int) -> Iterator[dict[str, int]]:
    """Its default tile, those that it ships for Hopper, and a few more."""
    sizes = layer.experts, layer.inner, layer.hidden, layer.top
    yield vllm.get_default_config(tokens, *sizes, "fp8_w8a8", BLOCK)
    for card in ("H100_80GB_HBM3", "H200"):
        name = f"E={layer.experts},N={layer.inner},device_name=NVIDIA_{card},dtype=fp8_w8a8"
        name += f",block_shape=[{FP8_BLOCK},{FP8_BLOCK}].json"
        if (path := Path(str(vllm.__file__)).parent / "configs" / name).exists():
            tuned = json.loads(path.read_text())
            yield tuned[min(filter(str.isdigit, tuned), key=lambda m: abs(int(m) - tokens))]
    for tile in FEW_ROWS if tokens * layer.top <= 16 * layer.experts else MANY_ROWS:
        yield dict(zip(FIELDS, tile, strict=True))


def layer_call(vllm: ModuleType, layer: CodedMixture, x: Tensor, logits: Tensor) -> Call:
    """`vllm` is its module `fused_moe`."""
    vllm_ops.load()
    tokens, logits = len(x), logits.float()

    def run(tile: dict[str, int]) -> Tensor:
        shares, ids = vllm_ops.route(logits, layer.top)
        coded = vllm_ops.in_fp8(x)
        order = vllm._prepare_expert_assignment(ids, tile, tokens, layer.top, layer.experts, None)

        def product(a: tuple[Tensor, Tensor], w: Coded, top: int, weighs: bool) -> Tensor:
            out = x.new_empty(tokens, layer.top, w.codes.shape[1])
            arrays = a[0], w.codes, out, a[1], w.scales, shares, *order
            types = vllm.tl.bfloat16, True, False, False, False, False
            vllm.invoke_fused_moe_triton_kernel(*arrays, weighs, top, tile, *types, BLOCK)
            return out

        both = product(coded, layer.coded_in, layer.top, False).flatten(0, 1)
        codes, scales = vllm_ops.empty_fp8(len(both), layer.inner)
        torch.ops._C.silu_and_mul_per_block_quant(codes, both, scales, FP8_BLOCK, None, False)
        return vllm_ops.summed(product((codes, scales), layer.coded_out, 1, True))

    tiles = _tiles(vllm, layer, tokens)
    return fastest((functools.partial(run, tile) for tile in tiles), cold=True)
