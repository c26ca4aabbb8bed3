"""Attention without a cache, as the peers are told of it."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Dense:
    """The arrays are `[B,L,H,D]`. A peer's result is `[B,H,L,D]`."""

    q: Tensor
    k: Tensor
    v: Tensor
    causal: bool
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    """In bf16."""
    lengths: Sequence[int] = ()
    """If given, each row of the batch is these sequences, one after another."""
    slopes: Tensor | None = None
    """ALiBi's."""
    prefix: Tensor | None = None
    """`[1]`: the keys that every query sees."""
    documents: Tensor | None = None
    """`[L]`: each token's document."""

    @property
    def needs_functions(self) -> bool:
        """Whether it takes a mask or score function, which of the fast peers only one has."""
        return any(x is not None for x in (self.slopes, self.prefix, self.documents))

    @property
    def sequences(self) -> list[int]:
        """The lengths of all."""
        return list(self.lengths or [self.q.shape[1]]) * len(self.q)

    @property
    def ragged(self) -> list[Tensor]:
        return [x.flatten(0, 1) for x in (self.q, self.k, self.v)]

    def by_head(self, out: Tensor) -> Tensor:
        return out.view(self.q.shape).transpose(1, 2)
