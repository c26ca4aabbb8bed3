"""A mask and a score function of one's own, for any model that vLLM serves.

    PYTHONPATH=examples vllm serve MODEL --attention-backend CUSTOM \\
        --additional-config '{"raddle_variant": "vllm_variant:streaming"}'
"""

import raddle
from raddle import mask
from raddle.vllm import Layer, Variant

FIRST, WINDOW, DECAY = 4, 40, 0.05


def streaming(layer: Layer) -> Variant:
    """Each token sees the first few and the latest, and prefers the nearer ones."""
    return Variant(
        mask=mask.window(WINDOW) | mask.where(lambda b, h, p, j: j < FIRST),
        score=lambda s, b, h, p, j: s - DECAY * raddle.math.sqrt((p - j) * 1.0),
    )
