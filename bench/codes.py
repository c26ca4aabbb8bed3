"""Quantises the tables' data with PyTorch alone, so that their checks share no code with Raddle."""

from typing import NamedTuple

import torch
from torch import Tensor

import raddle

E4M3, E4M3_MOST = torch.float8_e4m3fn, 448.0
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def with_one_scale(x: Tensor) -> raddle.Quantized[Tensor]:
    """x in E4M3, with a scale that is a power of two.

    x is rounded in place to the very same values, and `x.to(E4M3)` has them with a scale of 1.
    """
    scale = torch.full((1,), 0.25, device="cuda")
    x.copy_(x.to(E4M3))
    return raddle.Quantized((x / scale).to(E4M3), scale)


class Coded(NamedTuple):
    """A matrix, or a stack of them, with a scale for each `block` of the last two axes."""

    format: str
    codes: Tensor
    scales: Tensor
    block: tuple[int, int]

    @property
    def size(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def view(self) -> raddle.Quantized[Tensor]:
        zeros = 8 if self.format == "uint4" else None
        return raddle.Quantized(
            self.codes, self.scales, format=self.format, block=self.block, zeros=zeros
        )

    def at(self, e: int) -> "Coded":
        return self._replace(codes=self.codes[e], scales=self.scales[e])

    def values(self) -> Tensor:
        """One matrix, in f64."""
        scales = self.scales.double()
        if self.format == "e4m3":
            numbers = self.codes.float()
        else:
            nibbles = torch.stack([self.codes & 15, self.codes >> 4], -1).flatten(-2).int()
            if self.format == "uint4":
                numbers = nibbles - 8
            else:
                numbers = torch.tensor([*_E2M1, *(-x for x in _E2M1)], device="cuda")[nibbles]
                scales = torch.exp2(scales - 127)
        return (_in_blocks(numbers, self.block) * scales[:, None, :, None]).view(numbers.shape)


def _in_blocks(matrix: Tensor, block: tuple[int, int]) -> Tensor:
    return matrix.view(-1, block[0], matrix.shape[1] // block[1], block[1])


def encode(matrix: Tensor, format: str, block: tuple[int, int]) -> Coded:
    """Scales are as checkpoints have them: f32 for E4M3, bf16 for INT4 and E8M0 for E2M1."""
    blocks = _in_blocks(matrix.float(), block)
    most = blocks.abs().amax((1, 3), keepdim=True).clamp_min(1e-4)
    if format == "e4m3":
        # Dividing by a number would multiply by its inverse, which rounds some scales otherwise.
        scales = most / torch.full_like(most, E4M3_MOST)
        codes = (blocks / scales).clamp(-E4M3_MOST, E4M3_MOST).to(E4M3)
        return Coded(format, codes.view(matrix.shape), scales[:, 0, :, 0], block)
    if format == "uint4":
        scales = (most / 7).bfloat16()
        nibbles = (blocks / scales).round().clamp(-8, 7) + 8
    else:
        powers = (most / _E2M1[-1]).log2().ceil()
        sizes = torch.tensor(_E2M1, device="cuda")
        nearest = torch.bucketize(blocks.abs() / powers.exp2(), (sizes[:-1] + sizes[1:]) / 2)
        scales, nibbles = (powers + 127).byte(), nearest + 8 * (blocks < 0)
    low, high = nibbles.byte().view(len(matrix), -1, 2).unbind(-1)
    return Coded(format, low | high << 4, scales[:, 0, :, 0], block)


def fill_normal(codes: Tensor, scales: Tensor) -> None:
    """Draws normal values into the bytes of E4M3 codes, and a power of two for each block of a row.

    It takes a part of the first axis at a time, since a large pool would not fit in f32.
    """
    for part, powers in zip(codes.split(1024), scales.split(1024), strict=True):
        blocks = torch.randn(*powers.shape, codes.shape[-1] // scales.shape[-1], device="cuda")
        powers.copy_((blocks.abs().amax(-1) / E4M3_MOST).log2().ceil().exp2())
        part.copy_((blocks / powers[..., None]).flatten(-2).to(E4M3).view(torch.uint8))


def row_values(codes: Tensor, scales: Tensor) -> Tensor:
    """What the arrays of `fill_normal` stand for, in f64."""
    blocks = torch.unflatten(codes.view(E4M3).float().double(), -1, (scales.shape[-1], -1))
    return (blocks * scales[..., None]).flatten(-2)


def encode_experts(w: Tensor, format: str, block: tuple[int, int]) -> Coded:
    """w is `[E,N,K]`, and is overwritten with the values of the result."""
    each = [encode(matrix, format, block) for matrix in w]
    for matrix, coded in zip(w, each, strict=True):
        matrix.copy_(coded.values())
    codes, scales = torch.stack([x.codes for x in each]), torch.stack([x.scales for x in each])
    return Coded(format, codes, scales, block)
