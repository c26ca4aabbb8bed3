"""An expert layer with four-bit weights in vLLM's Marlin kernels, launched as its engine does."""

import functools
from types import ModuleType

import torch
from torch import Tensor

from bench import vllm_ops
from bench.coded_mixtures import CodedMixture
from bench.codes import Coded
from bench.peers import Call, fastest

# A matmul needs one of its two sizes to be a multiple of this, so the inner size is padded.
UNIT = 128
# The tokens in a tile.
BLOCKS = (8, 16, 32, 48, 64)


def _packed(format: str, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Codes `[E,N,K/2]` and scales `[E,N,groups]`, in the orders that Marlin reads."""
    _, columns, pairs = codes.shape
    unordered = torch.empty(0, dtype=torch.int32, device="cuda")
    words = [
        torch.ops._C.gptq_marlin_repack(own.T.contiguous(), unordered, 2 * pairs, columns, 4, False)
        for own in codes.view(torch.int32)
    ]
    # Each 64 scales are transposed as a square, and in MXFP4 each four of them again.
    turned = scales.mT.reshape(-1, 8, 8).mT
    if format == "e2m1":
        turned = turned.reshape(-1, 2, 2).mT
    turned = turned.reshape(scales.mT.shape)
    return torch.stack(words), turned.view(torch.float8_e8m0fnu) if format == "e2m1" else turned


def _weights(first: Coded, second: Coded, inner: int) -> list[tuple[Tensor, Tensor]]:
    pad, more = torch.nn.functional.pad, inner - first.codes.shape[1] // 2

    def longer_halves(x: Tensor) -> Tensor:
        return pad(torch.unflatten(x, 1, (2, -1)), (0, 0, 0, more)).flatten(1, 2)

    return [
        _packed(first.format, longer_halves(first.codes), longer_halves(first.scales)),
        _packed(
            second.format,
            pad(second.codes, (0, more // 2)),
            pad(second.scales, (0, more // second.block[1])),
        ),
    ]


def layer_call(vllm: ModuleType, layer: CodedMixture, x: Tensor, logits: Tensor) -> Call:
    """`vllm` is its module of scalar types. The weights are repacked ahead."""
    vllm_ops.load()
    ops, types = torch.ops._moe_C, vllm.scalar_types
    kind = types.float4_e2m1f if layer.coded_in.format == "e2m1" else types.uint4b8
    inner, rows = -(-layer.inner // UNIT) * UNIT, len(x) * layer.top
    first, second = _weights(layer.coded_in, layer.coded_out, inner)
    count = torch.cuda.get_device_properties().multi_processor_count
    locks, logits = torch.zeros(4 * count, dtype=torch.int32, device="cuda"), logits.float()

    def run(block: int) -> Tensor:
        shares, ids = vllm_ops.route(logits, layer.top)
        padded = min(rows + layer.experts * (block - 1), rows * block)
        order = [locks.new_empty(n) for n in (padded, -(-padded // block), 1)]
        ops.moe_align_block_size(ids, layer.experts, block, *order, None)

        def product(a: Tensor, w: tuple[Tensor, Tensor], top: int, weighs: bool) -> Tensor:
            out = x.new_empty(rows, w[1].shape[-1])
            arrays = a, out, w[0], None, w[1], *[None] * 5, locks, *order, shares
            sizes = block, top, weighs, kind.id, len(a), out.shape[1], a.shape[1]
            ops.moe_wna16_marlin_gemm(*arrays, *sizes, True, False, True, False, -1, -1, -1)
            return out

        active = x.new_empty(rows, inner)
        torch.ops._C.silu_and_mul(active, product(x, first, layer.top, False))
        return vllm_ops.summed(product(active, second, 1, True).view(len(x), layer.top, -1))

    # The engine takes the first tile that the mean expert fills to under nine tenths.
    usual = next((i for i, n in enumerate(BLOCKS) if rows < 0.9 * n * layer.experts), -1)
    blocks = BLOCKS[usual:][:2]
    return fastest((functools.partial(run, block) for block in blocks), cold=True)
