"""`python scenarios.py NAME...` runs each, in the environment that `test_vllm.py` makes.

An argument follows its scenario's name after a colon.
"""

import contextlib
import multiprocessing
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import requests
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer, BertTokenizer

import raddle
from engines import (
    GRAPHS,
    HOME,
    SMALL,
    check_greedy,
    counter,
    distance,
    distributions,
    engine,
    exact_after,
    hiding,
    logits_of,
    long_prompts,
    prompts,
    quantised,
    tiny,
    variants,
)

DRAFTS = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_max": 3,
    "prompt_lookup_min": 1,
}


def greedy(name):
    model, path = tiny(name)
    with engine(path) as llm:
        check_greedy(llm, logits_of(model))
        assert counter(llm, "prefix_cache_hits") >= 48


def alibi():
    """vLLM's BLOOM has the exact GELU, and Transformers' the approximate one."""
    model, path = tiny("bloom")
    for block in model.transformer.h:
        block.mlp.gelu_impl = torch.nn.GELU()
    with engine(path) as llm:
        check_greedy(llm, logits_of(model))


def drafts(name):
    model, path = tiny(name)
    with engine(path, speculative_config=DRAFTS) as llm:
        check_greedy(llm, logits_of(model))
        assert counter(llm, "prefix_cache_hits") >= 48
        assert counter(llm, "spec_decode_num_draft_tokens") > 0


def trained(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32").requires_grad_(False)
    tale = "Once upon a time, in a village by the sea, there lived a fisherman and his wife. " * 2
    lines = ["The capital of France is", "One, two, three, one, two,", tale, tale, tale + "One day"]
    given = AutoTokenizer.from_pretrained(folder)(lines).input_ids
    with engine(folder, speculative_config=DRAFTS) as llm:
        check_greedy(llm, logits_of(model), given, 12, 1e-3)
        assert counter(llm, "prefix_cache_hits") >= 32
        assert counter(llm, "spec_decode_num_accepted_tokens") > 0


def two_workers():
    """Each has half of the heads, and half of the experts."""
    model, path = tiny("qwen3_moe")
    with engine(path, tensor_parallel_size=2, enable_expert_parallel=True) as llm:
        check_greedy(llm, logits_of(model), here=False)
        assert min(llm.collective_rpc("raddle_launches")) > 100


def served():
    (model, path), prompt = tiny("llama"), prompts()[1]
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    flags = (
        f"--attention-backend CUSTOM --host 127.0.0.1 --port {port} --dtype float32 "
        "--max-model-len 512 --block-size 16 --kv-cache-memory-bytes 64M --tokens-only "
        "--gpu-memory-utilization 0.02 --enforce-eager"
    )
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", path, *flags.split()]
    request = {"token_ids": prompt, "sampling_params": {"temperature": 0, "max_tokens": 8}}
    with subprocess.Popen(command) as server, requests.Session() as client:
        client.trust_env = False
        try:
            for _ in range(400):
                assert server.poll() is None
                with contextlib.suppress(requests.ConnectionError):
                    reply = client.post(
                        f"http://127.0.0.1:{port}/inference/v1/generate", json=request
                    )
                    break
                time.sleep(0.5)
        finally:
            server.terminate()
    reply.raise_for_status()
    ids = reply.json()["choices"][0]["token_ids"]
    assert len(ids) == 8
    assert ids == exact_after(logits_of(model), prompt, ids).argmax(-1).tolist()


def expanded():
    """Long prompts of latent attention, whose cached keys make several chunks."""
    from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder

    model, path = tiny("deepseek_v3")
    with (
        mock.patch.object(
            MLACommonMetadataBuilder, "determine_chunked_prefill_workspace_size", lambda _: 400
        ),
        mock.patch("raddle.merge", wraps=raddle.merge) as merge,
        engine(path, max_num_batched_tokens=200) as llm,
    ):
        merge.reset_mock()
        ids = [token for prompt in long_prompts(9) for token in prompt]
        check_greedy(llm, logits_of(model), [ids[:450], ids[450:460], ids[500:850]], 4)
        assert merge.called


def listed():
    """vLLM's indexer needs a GPU, so each token's list is made here: 0, and the latest 7."""
    from raddle.vllm._backend import Chooser, ListedLatentBackend
    from raddle.vllm._latent import ListedLatent
    from raddle.vllm._latent_batch import AbsorbingBuilder

    lists, build, start = torch.zeros(64, 8).int(), AbsorbingBuilder.build, ListedLatent.__init__

    def with_lists(self, common_prefix_len, common_attn_metadata):
        lengths, counts = common_attn_metadata.seq_lens, common_attn_metadata.query_start_loc.diff()
        at = torch.cat([torch.arange(n - c, n) for n, c in zip(lengths, counts, strict=True)])
        latest = at[:, None] - torch.arange(7)
        lists[: len(at), 1:] = latest.where(latest > 0, -1)
        return build(self, common_prefix_len, common_attn_metadata)

    def given_lists(self, **named):
        start(self, **named | {"topk_indices_buffer": lists})

    model, path = tiny("deepseek_v3", q_lora_rank=64)
    with (
        mock.patch.object(AbsorbingBuilder, "build", with_lists),
        mock.patch.object(ListedLatent, "__init__", given_lists),
        mock.patch.object(Chooser, "full_cls_name", ListedLatentBackend.full_cls_name),
        engine(path, block_size=64) as llm,
    ):
        seen = logits_of(model, lambda p, j: hiding((j == 0) | (j <= p) & (j > p - 7)))
        check_greedy(llm, seen)


def image():
    """The tokens 5 to 19 of a prompt stand for an image."""
    from raddle.vllm._batch import Builder

    build = Builder.build

    def with_image(self, common_prefix_len, common_attn_metadata):
        common_attn_metadata.mm_req_doc_ranges = {0: [(5, 19)]}
        return build(self, common_prefix_len, common_attn_metadata)

    def bias(p, j):
        return hiding((j <= p) | (p >= 5) & (j <= 19))

    model, path = tiny("llama", "llama-image", is_mm_prefix_lm=True)
    with mock.patch.object(Builder, "build", with_image), engine(path) as llm:
        check_greedy(llm, logits_of(model, bias), prompts()[1:2])


def encoder():
    config = AutoConfig.for_model("bert", **SMALL, attn_implementation="eager")
    model = AutoModel.from_config(config).eval().requires_grad_(False)
    model.save_pretrained(HOME / "bert")
    BertTokenizer().save_pretrained(HOME / "bert")
    settings = {"enable_prefix_caching": False, "max_num_batched_tokens": 512}
    with engine(HOME / "bert", skip_tokenizer_init=False, **settings) as llm:
        results = llm.embed([{"prompt_token_ids": ids} for ids in prompts()], use_tqdm=False)
    for ids, result in zip(prompts(), results, strict=True):
        exact = model(torch.tensor([ids])).last_hidden_state[0, 0]
        torch.testing.assert_close(torch.tensor(result.outputs.embedding), exact / exact.norm())


def variant():
    from vllm_variant import DECAY, FIRST, WINDOW

    def bias(p, j):
        return hiding((j <= p) & ((j > p - WINDOW) | (j < FIRST))) - DECAY * (p - j).abs().sqrt()

    model, path = tiny("llama")
    with engine(path, additional_config={"raddle_variant": "vllm_variant:streaming"}) as llm:
        check_greedy(llm, logits_of(model, bias))


def fp8_cache(name):
    model, path = tiny(name)
    with engine(path, kv_cache_dtype="fp8", max_num_batched_tokens=200) as llm:
        given = long_prompts()
        assert 1e-3 < distance(distributions(llm, given), logits_of(model), given) < 0.12


def coded_experts(name):
    """vLLM loads them only in 16 bits, so the same values in bf16 show what rounding costs."""
    (model, coded), given, errors = quantised(name), prompts(), []
    model.save_pretrained(plain := HOME / f"{name}-dequantised")
    for path in (plain, coded):
        with engine(path, dtype="bfloat16", max_num_batched_tokens=100) as llm:
            before = variants()
            errors.append(distance(distributions(llm, given), logits_of(model), given))
            assert variants() == before
    # Large steps have FP8 rows too.
    assert errors[1] < (1.2 if name == "gpt_oss" else 2.5) * errors[0] < 0.2, errors


def invariant(name):
    """A request has the same log-probabilities alone, and among 63 others."""
    given, (_, path) = long_prompts(64), tiny(name)
    with engine(path, **GRAPHS | {"max_num_seqs": 64, "enable_prefix_caching": False}) as llm:
        together = distributions(llm, given)
        for i in (0, 17, 40, 63):
            assert torch.equal(distributions(llm, given[i : i + 1])[0][1], together[i][1])


def _distributions_in(path, given, ours, settings):
    os.environ["VLLM_RADDLE_EXPERTS"] = str(int(ours))
    defaults = {} if ours else {"attention_backend": None, "block_size": None}
    with engine(path, **GRAPHS | settings | defaults) as llm:
        found = distributions(llm, given)
    assert bool(raddle.stats().launches) == ours
    return [(ids, x.numpy()) for ids, x in found]


def _agree(model, path, **settings):
    """In bf16 and CUDA graphs, Raddle is as near to f32 as vLLM's defaults, and as near to them."""
    given = prompts() + long_prompts(12)
    # Uncompiled, vLLM's defaults are far from f32 on this model. It also stands for compiled ones.
    if model.config.model_type == "qwen3_moe":
        settings["compilation_config"] = {"max_cudagraph_capture_size": 32}
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        runs = [pool.submit(_distributions_in, path, given, x, settings) for x in (False, True)]
        theirs, ours = ([(ids, torch.tensor(x)) for ids, x in run.result()] for run in runs)
    rounding, error = (distance(x, logits_of(model), given) for x in (theirs, ours))
    # The two are comparable up to the first token that differs.
    apart = []
    for (a, x), (b, y) in zip(theirs, ours, strict=True):
        same = int((torch.tensor(a) == torch.tensor(b)).cumprod(0).sum())
        apart.append((x - y)[: same + 1])
    apart = torch.cat(apart).abs().mean().item()
    print(f"from f32: vLLM {rounding:.4f}, Raddle {error:.4f}; from each other: {apart:.4f}")
    assert rounding < (0.2 if "kv_cache_dtype" in settings else 0.06)
    assert error < 1.25 * rounding
    assert apart < 1.5 * rounding


def agrees(name):
    _agree(*tiny(name))


def agrees_with_fp8_cache(name):
    _agree(*tiny(name), kv_cache_dtype="fp8")


def agrees_with_fp8_experts(name):
    _agree(*quantised(name))


def refusals():
    _, path = tiny("llama")
    for settings, words in (
        ({"kv_cache_dtype": "int8_per_token_head"}, "kv_cache_dtype not supported"),
        ({"additional_config": {"raddle_variant": "os:nothing"}}, "names no 'module:function'"),
        ({"additional_config": {"raddle_variant": "builtins:repr"}}, "Variant or None, got str"),
    ):
        with pytest.raises((ValueError, raddle.Error), match=words), engine(path, **settings):
            pass


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        function, *arguments = argument.split(":", 1)
        globals()[function](*arguments)
        print("passed", argument, flush=True)
