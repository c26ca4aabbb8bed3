"""Runs SmolLM2-135M-Instruct over a text with Raddle as every layer's attention.

The logits, in f32 on the CPU, are compared with those of PyTorch's own attention. Then two prompts
are continued from a paged cache, and must give PyTorch's greedy tokens. With a GPU, each layer's
queries, keys and values for the text are last rounded to bf16 and attended to there, against f64.
`--save` and `--replay` carry those arrays from a machine with the model to one with the GPU.
"""

import argparse
from pathlib import Path
from typing import Any

import torch

import raddle

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOGIT_LIMIT, BF16_LIMIT = 1e-3, 6e-3

# Abraham Lincoln, the Gettysburg Address (1863).
TEXT = """Four score and seven years ago our fathers brought forth on this continent, a new nation,
conceived in Liberty, and dedicated to the proposition that all men are created equal. Now we are
engaged in a great civil war, testing whether that nation, or any nation so conceived and so
dedicated, can long endure. We are met on a great battle-field of that war. We have come to dedicate
a portion of that field, as a final resting place for those who here gave their lives that that
nation might live. It is altogether fitting and proper that we should do this. But, in a larger
sense, we can not dedicate, we can not consecrate, we can not hallow this ground. The brave men,
living and dead, who struggled here, have consecrated it, far above our poor power to add or
detract. The world will little note, nor long remember what we say here, but it can never forget
what they did here. It is for us the living, rather, to be dedicated here to the unfinished work
which they who fought here have thus far so nobly advanced. It is rather for us to be here dedicated
to the great task remaining before us, that from these honored dead we take increased devotion to
that cause for which they gave the last full measure of devotion, that we here highly resolve that
these dead shall not have died in vain, that this nation, under God, shall have a new birth of
freedom, and that government of the people, by the people, for the""".replace("\n", " ")

PROMPTS = ["The three primary colours of light are", "Once upon a time, in a town by the sea,"]
NEW_TOKENS, PAGE_SIZE, PAGES = 64, 16, 6

Layers = list[list[Any]]


@raddle.jit
def attend_to_cache(q: Any, k: Any, v: Any, pool: Any, angles: Any, batch: dict[str, Any]) -> Any:
    """One layer's attention, for ragged tokens. The ropes and the append are one launch."""
    q, k = (raddle.rope(x, angles[0], angles[1], batch["positions"]) for x in (q, k))
    places = {"page_table": batch["page_table"], "q_offsets": batch["offsets"]}
    raddle.append_kv(pool[0], pool[1], k, v, batch["starts"], **places)
    return raddle.attention(
        q, pool[0], pool[1], mask=raddle.mask.causal(), kv_lengths=batch["lengths"], **places
    )


def generate(model: Any, prompts: list[list[int]]) -> list[list[int]]:
    """The greedy continuations of all prompts at once."""
    body, config = model.model, model.config
    dim, slots = config.head_dim, torch.arange(PAGES * PAGE_SIZE)
    angles = [x[0, :, : dim // 2] for x in body.rotary_emb(torch.zeros(1), slots[None])]
    shape = (len(body.layers), 2, len(prompts) * PAGES, PAGE_SIZE, config.num_key_value_heads, dim)
    pools = torch.full(shape, torch.nan).transpose(3, 4)
    batch = {
        "page_table": torch.randperm(shape[2]).view(-1, PAGES),
        "lengths": torch.zeros(len(prompts), dtype=torch.int64),
    }
    new: list[list[int]] = [[] for _ in prompts]
    for _ in range(NEW_TOKENS):
        fed = [tokens[-1:] or prompt for tokens, prompt in zip(new, prompts, strict=True)]
        batch["offsets"] = torch.tensor([0, *map(len, fed)]).cumsum(0)
        batch["starts"], batch["lengths"] = (
            batch["lengths"],
            batch["lengths"] + batch["offsets"].diff(),
        )
        batch["positions"] = torch.cat(
            [slots[a:z] for a, z in zip(batch["starts"], batch["lengths"], strict=True)]
        )
        x = body.embed_tokens(torch.tensor([token for tokens in fed for token in tokens]))
        for layer, pool in zip(body.layers, pools, strict=True):
            own, normed = layer.self_attn, layer.input_layernorm(x)
            q, k, v = (
                f(normed).unflatten(1, (-1, dim)) for f in (own.q_proj, own.k_proj, own.v_proj)
            )
            x = x + own.o_proj(attend_to_cache(q, k, v, pool, angles, batch).flatten(1))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        for tokens, logits in zip(
            new, model.lm_head(body.norm(x[batch["offsets"][1:] - 1])), strict=True
        ):
            tokens.append(int(logits.argmax()))
    return new


def check_generation(model: Any, tokenizer: Any) -> None:
    prompts = tokenizer(PROMPTS).input_ids
    model.set_attn_implementation("sdpa")
    model.generation_config.eos_token_id = None
    for prompt, tokens in zip(prompts, generate(model, prompts), strict=True):
        expected = model.generate(
            torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, do_sample=False
        )
        print(repr(tokenizer.decode(prompt + tokens)))
        if prompt + tokens != expected[0].tolist():
            raise SystemExit(f"FAILED: PyTorch gives {tokenizer.decode(expected[0])!r}")
        print(f"{len(tokens)} tokens from a paged cache, the same as PyTorch's greedy ones")


def run_model(name: str) -> Layers:
    """Checks the logits and generation, and returns each layer's q, k and v as bf16."""
    from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

    layers: Layers = []

    def attend(module: Any, q: Any, k: Any, v: Any, mask: Any, scaling: float, **_: Any) -> Any:
        layers.append([x.bfloat16() for x in (q, k, v)])
        out = raddle.attention(q, k, v, mask=raddle.mask.causal(), scale=scaling)
        return out.transpose(1, 2), None

    AttentionInterface.register("raddle_example", attend)
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = model(tokens).logits
    model.set_attn_implementation("raddle_example")
    logits = model(tokens).logits

    difference = float((logits - expected).abs().max())
    print(f"{tokens.shape[1]} tokens, {len(layers)} layers, {raddle.stats().launches} launches")
    print(f"next word: {tokenizer.decode(logits[0, -1].argmax())!r}")
    print(f"largest difference from PyTorch's logits: {difference:.1e}")
    if len(layers) != model.config.num_hidden_layers or not difference < LOGIT_LIMIT:
        raise SystemExit(f"FAILED: the limit is {LOGIT_LIMIT}, with Raddle in every layer")
    check_generation(model, tokenizer)
    return layers


def check_bf16(layers: Layers, device: str) -> None:
    wholes, rows = [], []
    for layer in layers:
        q, k, v = (x.to(device) for x in layer)
        exact = torch.nn.functional.scaled_dot_product_attention(
            q.double(), k.double(), v.double(), is_causal=True, enable_gqa=True
        )
        difference = raddle.attention(q, k, v, mask=raddle.mask.causal()) - exact
        wholes.append(difference.norm() / exact.norm())
        rows.append((difference.norm(dim=-1) / exact.norm(dim=-1)).max())
    whole, row = (float(torch.stack(errors).max()) for errors in (wholes, rows))
    print(
        f"bf16 on {device}, {len(layers)} layers: relative error {whole:.1e}, worst row {row:.1e}"
    )
    if not (whole < BF16_LIMIT and row < 2 * BF16_LIMIT):
        raise SystemExit(f"FAILED: the limit is {BF16_LIMIT}, and twice that for a row")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a name on the model hub, or a folder")
    parser.add_argument("--save", type=Path, help="write each layer's q, k and v to this file")
    parser.add_argument("--replay", type=Path, help="skip the model, and read them from this file")
    arguments = parser.parse_args()
    with torch.no_grad():
        layers = torch.load(arguments.replay) if arguments.replay else run_model(arguments.model)
        if arguments.save:
            torch.save(layers, arguments.save)
        check_bf16(layers, "cuda" if torch.cuda.is_available() else "cpu")


if __name__ == "__main__":
    main()
