"""Transformers' eager attention under `torch.compile`, with Raddle's backend and without.

Each model has four layers of its published sizes, random weights in bf16, and about 4,096 tokens.
Calls come from Python, without CUDA graphs, so the host's time counts where it is the longer.
"""

import copy
import time
from collections.abc import Iterator

import torch
from torch import Tensor

from bench.measure import PAUSE, Cell, Check, Contender, compare, normal, relative_error
from bench.spelled_out import compiled

LAYERS, CALLS = 4, 30
_LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
_WHISPER = {"d_model": 768} | {
    f"{side}_{key}": n
    for side in ("encoder", "decoder")
    for key, n in (("layers", LAYERS), ("attention_heads", 12), ("ffn_dim", 3072))
}
# What differs from each type's default sizes, and the batch and length of its tokens.
MODELS: dict[str, tuple[str, dict[str, int], int, int]] = {
    "GPT-2": ("gpt2", {"n_layer": LAYERS}, 4, 1024),
    "BERT-base": ("bert", {"num_hidden_layers": LAYERS}, 8, 512),
    "T5-small": ("t5", {"num_layers": LAYERS}, 8, 512),
    "ViT-base": ("vit", {"num_hidden_layers": LAYERS}, 21, 197),
    "Whisper-small": ("whisper", _WHISPER, 2, 448),
    "Llama-3-8B": ("llama", _LLAMA | {"num_hidden_layers": LAYERS}, 1, 4096),
    "Gemma-2-2B": ("gemma2", {"num_hidden_layers": LAYERS}, 1, 4096),
}


def _from_python(call: Contender, cold: bool) -> float:
    time.sleep(PAUSE)
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / CALLS


@torch.no_grad()
def cell(name: str, rounds: int) -> Cell:
    import transformers

    kind, sizes, batch, length = MODELS[name]
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(kind, use_cache=False, **sizes)
        model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
        ids = torch.randint(1000, 9000, (batch, length))
        # The first sequence ends in padding.
        mask = torch.arange(length) < length - 37 * (torch.arange(batch)[:, None] == 0)
    inputs: dict[str, Tensor] = {
        "vit": {"pixel_values": normal(batch, 3, 224, 224)},
        "whisper": {"input_features": normal(batch, 80, 3000), "decoder_input_ids": ids},
        "t5": {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": ids},
    }.get(kind, {"input_ids": ids, "attention_mask": mask})

    def forward() -> Tensor:
        states: Tensor = model(**inputs).last_hidden_state
        return states

    wide = {key: x.float() if x.is_floating_point() else x for key, x in inputs.items()}
    exact = copy.deepcopy(model.bfloat16()).float()(**wide).last_hidden_state.double()

    def error_of(states: Tensor) -> float:
        return relative_error(states, exact)

    contenders = {key: torch.no_grad()(call) for key, call in compiled(forward).items()}
    check = Check(error_of, 2 * error_of(forward()))
    return compare(
        {"model": name, "batch": batch, "tokens": length},
        0,
        contenders,
        error_of,
        rounds,
        timer=_from_python,
        checks=dict.fromkeys(contenders, check),
    )


def cells(rounds: int) -> Iterator[Cell]:
    for name in MODELS:
        torch.compiler.reset()
        yield cell(name, rounds)
