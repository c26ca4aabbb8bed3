"""The sizes of DeepSeek-V3.2's attention, and FlashMLA's decode."""

from types import ModuleType

from torch import Tensor

from bench.caches import integers
from bench.peers import Call

HEADS, LATENT, ROPE, PAGE, LISTED = 128, 512, 64, 64, 2048
DIM = LATENT + ROPE
SCALE: float = 192**-0.5
# For each head of a query, and each key that it sees.
OPERATIONS = 2 * (DIM + LATENT)


def keys_seen(batch: int, queries: int, keys: int) -> Tensor:
    """How many keys each row `[B,Lq]` sees under the causal mask."""
    return integers([range(keys - queries + 1, keys + 1)] * batch)


def flashmla_decode(
    flashmla: ModuleType,
    q: Tensor,
    pool: Tensor,
    table: Tensor | None = None,
    lengths: Tensor | None = None,
    slots: Tensor | None = None,
) -> Call:
    """q is `[B,Lq,H,D]` and the pool `[pages,size,1,D]`. With lists of `slots`, it is in FP8."""
    # The first call fills the schedule, and the timed ones reuse it.
    schedule, _ = flashmla.get_mla_metadata()
    options = {"softmax_scale": SCALE, "is_fp8_kvcache": slots is not None, "indices": slots}
    arguments = q, pool, table, lengths, LATENT, schedule
    return lambda: flashmla.flash_mla_with_kvcache(*arguments, **options)[0].transpose(1, 2)
