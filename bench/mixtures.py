"""Models' expert layers with random weights, and the same layer in PyTorch."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import raddle
from bench.measure import normal

# H, I, E and the choices of each token.
MODELS = {
    "Mixtral": (4096, 14336, 8, 2),
    "Qwen3-30B": (2048, 768, 128, 8),
    "gpt-oss-20b": (2880, 2880, 32, 4),
}


def interleaved(halves: Tensor) -> Tensor:
    """`[E,2I,...]`, with the rows of the gate and of the up projection in turn."""
    return torch.unflatten(halves, 1, (2, -1)).transpose(1, 2).flatten(1, 2)


class Mixture:
    def __init__(self, model: str, sizes: tuple[int, int, int, int] | None = None) -> None:
        self.model = model
        self.hidden, self.inner, self.experts, self.top = sizes or MODELS[model]
        self.w_in = normal(self.experts, 2 * self.inner, self.hidden).mul_(0.02).mT
        self.w_out = normal(self.experts, self.hidden, self.inner).mul_(0.02).mT
        self._bins = torch.arange(1, self.experts + 1, device="cuda")

    def logits(self, tokens: int) -> Tensor:
        """Each row is the normal quantiles in a random order: `topk` may break ties any way."""
        order = torch.rand(tokens, self.experts, device="cuda").argsort()
        quantiles: Tensor = torch.special.ndtri((order + 0.5) / self.experts)
        return quantiles.bfloat16()

    def route(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Gives the weights, the choice in each row, and where each expert's rows end."""
        weights, ids = logits.float().softmax(-1).topk(self.top)
        ids, order = ids.flatten().sort()
        return weights, order, torch.searchsorted(ids, self._bins).int()

    def in_raddle(self, x: Tensor, logits: Tensor) -> Tensor:
        chosen = raddle.moe_route(logits, self.top, normalize=False)
        return raddle.moe(x, self.w_in, self.w_out, *chosen)

    def in_torch(self, x: Tensor, logits: Tensor) -> Tensor:
        weights, order, ends = self.route(logits)
        gate, up = torch._grouped_mm(x[order // self.top], self.w_in, ends).chunk(2, -1)
        rows = torch._grouped_mm(torch.nn.functional.silu(gate) * up, self.w_out, ends)
        back = torch.empty_like(rows)
        back[order] = rows
        return (back.view(len(x), self.top, -1) * weights[..., None].bfloat16()).sum(1)

    def expert(self, e: int, rows: Tensor) -> Tensor:
        gate, up = (rows @ self.w_in[e].double()).chunk(2, -1)
        return (torch.nn.functional.silu(gate) * up) @ self.w_out[e].double()

    def exact(
        self, x: Tensor, logits: Tensor, expert: Callable[[int, Tensor], Tensor] | None = None
    ) -> Tensor:
        """The layer in f64. `expert` stands in for the method of that name."""
        weights, ids = logits.double().softmax(-1).topk(self.top)
        out = torch.zeros_like(x, dtype=torch.float64)
        for e in ids.unique().tolist():
            tokens, choices = (ids == e).nonzero().T
            rows = (expert or self.expert)(e, x[tokens].double())
            out[tokens] += weights[tokens, choices, None] * rows
        return out

    def operations(self, tokens: int) -> int:
        return 6 * tokens * self.top * self.hidden * self.inner


def mixtures() -> Iterator[Mixture]:
    return map(Mixture, MODELS)
