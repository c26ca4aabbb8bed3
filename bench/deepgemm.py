"""DeepGEMM's grouped matmul alone, and in vLLM's expert layer in FP8."""

import importlib
from types import ModuleType

import torch
from torch import Tensor

from bench import vllm_ops
from bench.caches import integers
from bench.coded_mixtures import CodedMixture
from bench.codes import E4M3, Coded
from bench.peers import Call

# Each expert's rows start at a multiple of this.
ALIGNMENT = 128


def owners_of(counts: list[int]) -> Tensor:
    """The expert of each row after padding, or -1."""
    return integers([o for e, n in enumerate(counts) for o in [e] * n + [-1] * (-n % ALIGNMENT)])


def _padded(rows: Tensor, owners: Tensor) -> Tensor:
    result = rows.new_zeros(len(owners), rows.shape[1])
    result[owners >= 0] = rows
    return result


def matmul_call(deepgemm: ModuleType, x: Tensor, w: Tensor, owners: Tensor) -> Call:
    """w is `[E,N,K]`. The rows are padded ahead, and the result keeps the padding."""
    x, out = _padded(x, owners), x.new_empty(len(owners), w.shape[1])

    def run() -> Tensor:
        deepgemm.m_grouped_bf16_gemm_nt_contiguous(x, w, out, owners)
        return out

    return run


def fp8_matmul_call(deepgemm: ModuleType, x: Coded, w: Coded, owners: Tensor) -> Call:
    """Likewise."""
    codes = _padded(x.codes.view(torch.uint8), owners).view(E4M3)
    scales = deepgemm.get_mn_major_tma_aligned_tensor(_padded(x.scales, owners))
    out = torch.empty(len(owners), w.codes.shape[1], dtype=torch.bfloat16, device="cuda")

    def run() -> Tensor:
        deepgemm.m_grouped_fp8_gemm_nt_contiguous((codes, scales), (w.codes, w.scales), out, owners)
        return out

    return run


def layer_call(vllm: ModuleType, layer: CodedMixture, x: Tensor, logits: Tensor) -> Call:
    """Launched as vLLM's engine does. `vllm` is its module `deep_gemm_utils`."""
    vllm_ops.load()
    deepgemm = importlib.import_module("vllm.third_party.deep_gemm")
    fp8 = importlib.import_module("vllm.model_executor.layers.quantization.utils.fp8_utils")
    logits = logits.float()

    def run() -> Tensor:
        shares, ids = vllm_ops.route(logits, layer.top)
        codes, scales, owners, back, _ = vllm.deepgemm_moe_permute(
            *vllm_ops.in_fp8(x), ids, layer.experts, None, None
        )

        def product(a: tuple[Tensor, Tensor], w: Coded) -> Tensor:
            out = x.new_empty(len(codes), w.codes.shape[1])
            deepgemm.m_grouped_fp8_gemm_nt_contiguous(a, (w.codes, w.scales), out, owners)
            return out

        both, out = product((codes, scales), layer.coded_in), torch.empty_like(x)
        active = fp8.silu_mul_per_token_group_quant_fp8_colmajor(both, use_ue8m0=False)
        rows = product(active, layer.coded_out)
        vllm.deepgemm_unpermute_and_reduce(rows, ids, shares, back, None, out)
        return out

    return run
