"""Whole models of `transformers` with random weights, under Raddle and under the defaults."""

import functools
import statistics
from collections.abc import Callable, Iterator

import torch
import transformers

import raddle.hf
from bench.measure import Cell, relative_error, wall_seconds

MODELS = {
    "Llama-3-8B": transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
    ),
    "Qwen3-30B-A3B, 4 layers": transformers.Qwen3MoeConfig(
        num_hidden_layers=4, head_dim=128, norm_topk_prob=True
    ),
}
# Batch and prompt length.
PROMPTS = [(1, 8192), (8, 1024)]
STEPS = 4
# Each layer's roundings are carried through the rest, and may change a token's experts.
ERROR_LIMIT = 0.1


def _cells(
    name: str, model: transformers.PreTrainedModel, batch: int, length: int, rounds: int
) -> Iterator[Cell]:
    ids = torch.randint(model.config.vocab_size, (batch, length + STEPS), device="cuda")
    defaults = model.config._attn_implementation, model.config._experts_implementation
    ways = {"raddle": ("raddle", "raddle" if "A3B" in name else defaults[1]), "default": defaults}

    def use(way: str) -> None:
        model.config._attn_implementation, model.config._experts_implementation = ways[way]

    def prefill() -> transformers.utils.ModelOutput:
        return model(ids[:, :length], logits_to_keep=STEPS)

    def decode(cache: transformers.Cache, again: bool) -> torch.Tensor:
        steps = [model(token, past_key_values=cache) for token in ids[:, length:].split(1, 1)]
        if again:
            cache.crop(-STEPS)
        return torch.cat([step.logits for step in steps], 1)

    calls: dict[str, dict[str, Callable[[], torch.Tensor]]] = {}
    logits = {}
    for way in ways:
        use(way)
        decoding = functools.partial(decode, prefill().past_key_values)
        calls[way] = {
            "prefill": lambda: prefill().logits,
            "decode, lengths seen before": functools.partial(decoding, again=True),
            "decode": functools.partial(decoding, again=False),
        }
        logits[way] = {phase: call() for phase, call in calls[way].items()}
    for phase in calls["raddle"]:
        problem = {"model": name, "batch": batch, "prompt": length, "phase": phase}
        ours, theirs = (logits[way][phase].flatten(0, 1) for way in ways)
        error = statistics.median(map(relative_error, ours, theirs.double()))
        if not error < ERROR_LIMIT:
            raise SystemExit(f"the logits of {problem} differ by {error:.2g}")
        laps: dict[str, list[float]] = {way: [] for way in ways}
        # Each way goes first as often as second, since the card slows as it warms.
        for way in [*ways, *reversed(ways)] * 2 * rounds:
            use(way)
            laps[way].append(wall_seconds(calls[way][phase]) / (1 if phase == "prefill" else STEPS))
        times = {way: statistics.median(laps[way]) for way in ways}
        yield Cell(problem, times, dict.fromkeys(ways, 0.0), {"raddle": error})
    use("default")


def cells(rounds: int) -> Iterator[Cell]:
    raddle.hf.register()
    for name, config in MODELS.items():
        with torch.device("cuda"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        with torch.inference_mode():
            for batch, length in PROMPTS:
                yield from _cells(name, model.eval(), batch, length, rounds)
