"""Tiny models, vLLM's engine on them, and its comparison with Transformers."""

import contextlib
import gc
import os
import random
import uuid
from pathlib import Path
from unittest import mock

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.v1.attention import selector
from vllm.v1.executor.uniproc_executor import UniProcExecutor

import checkpoints
import raddle

HOME = Path(os.environ["ENGINE_HOME"])
SMALL = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MODELS = {
    "llama": {},
    "gemma2": {
        "head_dim": 32,
        "sliding_window": 24,
        "query_pre_attn_scalar": 32,
        "attn_logit_softcapping": 5.0,
    },
    "qwen3_moe": {
        "head_dim": 32,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
    },
    "gpt_oss": {
        "head_dim": 64,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "sliding_window": 24,
    },
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "moe_intermediate_size": 128,
        "n_routed_experts": 8,
        "n_group": 2,
        "num_experts_per_tok": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "q_lora_rank": 128,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
    },
    "llama4_text": {
        "head_dim": 32,
        "intermediate_size_mlp": 128,
        "attention_chunk_size": 32,
        "num_local_experts": 4,
        "use_qk_norm": False,
    },
    "bloom": {"n_layer": 2, "n_head": 4},
}


GRAPHS = {
    "dtype": "bfloat16",
    "enforce_eager": False,
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL", "max_cudagraph_capture_size": 32},
    "max_num_seqs": 8,
    "max_num_batched_tokens": 256,
    "kv_cache_memory_bytes": 256 << 20,
}


def tiny(name, folder=None, **changes):
    """Saves a random model, and returns it and its folder."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(name, **SMALL | MODELS[name] | changes)
    model = AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    for key, tensor in model.state_dict().items():
        if key.endswith(("bias", "sinks")):
            tensor.normal_(0, 0.2)
    model.save_pretrained(path := HOME / (folder or name))
    return model.eval().requires_grad_(False), path


def quantised(name, **changes):
    """Like `tiny`, with gpt-oss's experts in MXFP4, and another model's in FP8."""
    model, path = tiny(name, f"{name}-quantised", **changes)
    if name == "gpt_oss":
        stored, config = checkpoints.store_mxfp4(model), checkpoints.MXFP4
    else:
        stored = checkpoints.store_fp8(model, checkpoints.BLOCKS, dense=False)
        plain = [key.removesuffix(".weight") for key in stored if ".experts." not in key]
        config = checkpoints.BLOCKS | {"modules_to_not_convert": plain}
    checkpoints.save(path, model, stored, config)
    return model, path


def prompts():
    """The fourth starts with three pages of the third, and the fifth repeats itself, for drafts."""
    ids = torch.randint(3, 256, (400,), generator=torch.Generator().manual_seed(0)).tolist()
    return [ids[:5], ids[5:75], ids[100:155], ids[100:148] + ids[180:200], ids[90:96] * 6]


@contextlib.contextmanager
def engine(path, **changes):
    settings = {
        "attention_backend": "CUSTOM",
        "dtype": "float32",
        "enforce_eager": True,
        "skip_tokenizer_init": True,
        "max_model_len": 512,
        "block_size": 16,
        "max_num_seqs": 3,
        "max_num_batched_tokens": 32,
        "kv_cache_memory_bytes": 64 << 20,
        "gpu_memory_utilization": 0.02,
        "enable_prefix_caching": True,
        "disable_log_stats": False,
        "max_logprobs": 256,
    }
    try:
        # A file, since vLLM 0.26's store for TCP would listen on every interface.
        store = f"file://{HOME}/store-{uuid.uuid4()}"
        with mock.patch.object(UniProcExecutor, "_distributed_args", lambda _: (store, 0, 0)):
            llm = LLM(str(path), **settings | changes)
        yield llm
        llm.llm_engine.engine_core.shutdown()
    finally:
        gc.unfreeze()
        selector._cached_get_attn_backend.cache_clear()
        cleanup_dist_env_and_memory()


def generate(llm, given, tokens=16, logprobs=0):
    greedy = SamplingParams(
        temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=logprobs, detokenize=False
    )
    return llm.generate([{"prompt_token_ids": ids} for ids in given], greedy, use_tqdm=False)


def chosen(result):
    """A result's tokens, and their log-probabilities."""
    (output,) = result.outputs
    return list(output.token_ids), [
        x[token].logprob for token, x in zip(output.token_ids, output.logprobs, strict=True)
    ]


def distributions(llm, given, tokens=16):
    """For each prompt, its new tokens and their `[tokens, 256]` log-probabilities."""
    outputs = [result.outputs[0] for result in generate(llm, given, tokens, 256)]
    return [
        (
            list(x.token_ids),
            torch.tensor([[at[i].logprob for i in range(256)] for at in x.logprobs]),
        )
        for x in outputs
    ]


def exact_after(logits_of, prompt, ids):
    return logits_of(torch.tensor([prompt + ids]))[0, len(prompt) - 1 : -1].log_softmax(-1)


def distance(found, logits_of, given):
    """The mean error of `distributions`."""
    pairs = zip(given, found, strict=True)
    errors = [x - exact_after(logits_of, prompt, ids) for prompt, (ids, x) in pairs]
    return torch.cat(errors).abs().mean().item()


def counter(llm, name):
    return sum(metric.value for metric in llm.get_metrics() if metric.name == f"vllm:{name}")


def check_greedy(llm, logits_of, given=None, tokens=16, tolerance=1e-4, here=True):
    """Each token is the best by `logits_of(ids)`. `here` says that this process runs it."""
    given, before = given or prompts(), raddle.stats()
    for prompt, result in zip(given, generate(llm, given, tokens), strict=True):
        ids, ours = chosen(result)
        theirs = exact_after(logits_of, prompt, ids)
        assert len(ids) == tokens
        assert theirs.argmax(-1).tolist() == ids
        torch.testing.assert_close(torch.tensor(ours), theirs.amax(-1), atol=tolerance, rtol=0)
    if here:
        assert raddle.stats().launches > before.launches
        assert variants() == variants(before), "a request compiled a variant"


def long_prompts(count=3, longest=450):
    draw = random.Random(count)
    return [draw.choices(range(3, 256), k=draw.randint(1, longest)) for _ in range(count)]


def variants(stats=None):
    stats = stats or raddle.stats()
    return stats.compiles + stats.cache_hits


def logits_of(model, bias=None):
    """`bias(p, j)` takes the place of the model's own mask."""

    def logits(ids):
        j = torch.arange(ids.shape[1])
        return model(ids, attention_mask=bias and bias(j[:, None], j)[None, None]).logits

    return logits


def hiding(seen):
    return torch.where(seen, 0.0, -torch.inf)
