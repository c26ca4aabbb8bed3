"""Models' expert layers with quantised weights, beside the same values in bf16."""

from collections.abc import Iterator

import torch
from torch import Tensor

import raddle
from bench.codes import encode, encode_experts
from bench.mixtures import MODELS, Mixture

FP8_BLOCK = 128


class CodedMixture(Mixture):
    def __init__(self, model: str, format: str, block: tuple[int, int]) -> None:
        super().__init__(model)
        self.coded_in = encode_experts(self.w_in.mT, format, block)
        self.coded_out = encode_experts(self.w_out.mT, format, block)
        self._views = self.coded_in.view().mT, self.coded_out.view().mT

    def from_codes(self, x: Tensor, logits: Tensor, quantize: str | None = None) -> Tensor:
        chosen = raddle.moe_route(logits, self.top, normalize=False)
        return raddle.moe(x, *self._views, *chosen, quantize=quantize)

    def expert(self, e: int, rows: Tensor, quantize: str | None = None) -> Tensor:
        def product(rows: Tensor, w: Tensor) -> Tensor:
            return (encode(rows, quantize, (1, FP8_BLOCK)).values() if quantize else rows) @ w.T

        gate, up = product(rows, self.coded_in.at(e).values()).chunk(2, -1)
        return product(torch.nn.functional.silu(gate) * up, self.coded_out.at(e).values())

    def live_bytes(self, logits: Tensor) -> int:
        """The codes and scales of the experts that some token chooses."""
        live = len(logits.topk(self.top).indices.unique())
        return live * (self.coded_in.size + self.coded_out.size) // self.experts


def fp8_mixtures() -> Iterator[CodedMixture]:
    """The models whose sizes are whole blocks."""
    for model, (hidden, inner, _, _) in MODELS.items():
        if hidden % FP8_BLOCK == inner % FP8_BLOCK == 0:
            yield CodedMixture(model, "e4m3", (FP8_BLOCK, FP8_BLOCK))
