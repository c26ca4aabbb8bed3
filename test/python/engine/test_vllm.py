"""Raddle inside vLLM. Each test runs some of `scenarios.py` in a process of its own.

`RADDLE_TEST_VLLM` names a folder with one for each version of vLLM, and `packages`, which has what
they need. `scripts/test` makes it. Without it the tests use the installed vLLM.
"""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pytest

from support import EXAMPLES, ROOT, run

HERE = Path(__file__).parent
VERSIONS = ["0.26.0", "0.36.0"]
MODELS = ["llama", "gemma2", "qwen3_moe", "gpt_oss", "deepseek_v3"]


@pytest.fixture
def scenarios(tmp_path):
    """Runs scenarios with Raddle's entry points installed, and no traffic beyond the loopback."""
    info = tmp_path / "plugins-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugins\nVersion: 0\n")
    shutil.copy(ROOT / "python/entry_points.txt", info)

    def run_them(version, *names, gpu=False, triton=False, **variables):
        paths = [tmp_path, HERE, HERE.parent, EXAMPLES, os.environ.get("PYTHONPATH", "")]
        if folder := os.environ.get("RADDLE_TEST_VLLM"):
            paths[:0] = Path(folder, version), Path(folder, "packages")
        elif not importlib.util.find_spec("vllm"):
            pytest.skip("vLLM is not installed; scripts/test installs it")
        if not gpu:
            with (info / "entry_points.txt").open("a") as points:
                points.write("[vllm.platform_plugins]\ncpu_test = cpu_platform:platform\n")
            # With "-1" vLLM finds no Triton, and takes its first model runner, which 0.36 has not.
            variables["CUDA_VISIBLE_DEVICES"] = "-1"
            if triton or version != VERSIONS[0]:
                variables |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": 1}
        settings = {
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "ENGINE_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": "1",
            "DO_NOT_TRACK": "1",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "VLLM_CACHE_ROOT": Path(os.environ["RADDLE_CACHE_DIR"]).with_name(f"vllm-{version}"),
            "PYTHONDONTWRITEBYTECODE": "",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "VLLM_USE_FLASHINFER_SAMPLER": "0",
            "VLLM_LOGGING_LEVEL": "ERROR",
            "VLLM_RADDLE_EXPERTS": "1",
        }
        script = HERE / "scenarios.py"
        printed = run(sys.executable, script, *names, **settings | variables)
        print(printed)
        assert all(f"passed {name}" in printed for name in names)

    return run_them


@pytest.mark.parametrize("version", VERSIONS)
def test_greedy_tokens_with_chunks_cached_prefixes_and_drafts(scenarios, version):
    scenarios(version, *(f"drafts:{name}" for name in MODELS))


def test_the_second_model_runner(scenarios):
    """vLLM 0.26 takes it for a dense model where Triton runs, as on a GPU."""
    scenarios(VERSIONS[0], "greedy:gemma2", triton=True)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_trained_model(scenarios, version):
    import huggingface_hub

    try:
        folder = huggingface_hub.snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["config.json", "tok*", "model.*"]
        )
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    scenarios(version, f"trained:{folder}")


@pytest.mark.parametrize("version", VERSIONS)
def test_other_kinds_of_attention(scenarios, version):
    """Llama-4 has chunked attention, and a router of its own."""
    names = "greedy:llama4_text alibi encoder image expanded listed variant refusals"
    scenarios(version, *names.split())


@pytest.mark.parametrize("version", VERSIONS)
def test_quantised_caches_and_experts(scenarios, version):
    names = "fp8_cache:llama fp8_cache:deepseek_v3 coded_experts:qwen3_moe coded_experts:gpt_oss"
    scenarios(version, *names.split())


def test_two_tensor_parallel_workers(scenarios):
    scenarios(VERSIONS[0], "two_workers")


def test_a_request_to_vllm_serve(scenarios):
    scenarios(VERSIONS[-1], "served")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",
    [
        *(f"agrees{how}:{name}" for how in ("", "_with_fp8_cache") for name in MODELS),
        *(f"agrees_with_fp8_experts:{name}" for name in ("qwen3_moe", "deepseek_v3")),
    ],
)
def test_log_probabilities_agree_with_the_defaults(scenarios, name):
    scenarios(VERSIONS[0], name, gpu=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_a_request_is_the_same_alone_and_in_a_batch(scenarios, name):
    scenarios(VERSIONS[0], f"invariant:{name}", gpu=True, VLLM_BATCH_INVARIANT="1")
