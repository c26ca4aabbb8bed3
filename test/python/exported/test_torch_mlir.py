"""The linalg that torch-mlir exports, compiled as it comes. PyTorch is the oracle."""

import os
import subprocess

import pytest
import torch

import raddle
from spellings import COMMON, DELICATE, NEAR_MISSES, OTHERS, Function, arrays, assert_same, parts_of
from support import BIN, tool

LENGTH = torch.export.Dim("length", min=4, max=4096)
RAISING = "-raddle-normalize-ops", "-raddle-simplify-sizes", "-raddle-raise-attention"


def export(model, inputs, dynamic=None):
    fx = pytest.importorskip("torch_mlir.fx")
    return fx.export_and_import(
        model, *inputs, output_type="linalg-on-tensors", dynamic_shapes=dynamic and (dynamic,)
    )


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", COMMON | OTHERS)
def test_a_spelling_is_raised(tmp_path, name, dynamic):
    function, parts = (COMMON | OTHERS)[name]
    text = str(export(Function(function), arrays(), ({2: LENGTH},) * 3 if dynamic else None))
    (tmp_path / "f.mlir").write_text(text)
    raised = tool("raddle-opt", tmp_path / "f.mlir", *RAISING)
    assert (raised.count("raddle.attention"), parts_of(raised)) == (1, parts)
    assert "batch_matmul" not in raised
    inputs = arrays(77 if dynamic else 40)
    assert_same(raddle.compile(text, "cpu").main(*inputs), function(*inputs))


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_with_its_reason_and_stays_right(name):
    function, words = NEAR_MISSES[name]
    text = str(export(Function(function), arrays(), ({2: LENGTH},) * 3))
    (finding,) = raddle.find_attention(text)
    assert words in finding.reason
    assert "linalg.generic" in text.splitlines()[int(finding.name.removeprefix("line ")) - 1]
    inputs = arrays(77)
    assert_same(raddle.compile(text, "cpu").main(*inputs), function(*inputs))


@pytest.mark.parametrize("name", DELICATE)
def test_delicate_arithmetic_keeps_its_result(name):
    function, inputs = DELICATE[name], arrays()
    text = str(export(Function(function), inputs))
    assert raddle.find_attention(text)[0].reason is None
    assert_same(raddle.compile(text, "cpu").main(*inputs), function(*inputs))


def test_a_stored_triangle_that_is_sliced_to_a_dynamic_length():
    stored = torch.ones(1, 1, 128, 128).tril()

    def attend(q, k, v):
        n = q.shape[2]
        return (q @ k.mT / 8).masked_fill(stored[:, :, :n, :n] == 0, -torch.inf).softmax(-1) @ v

    length = torch.export.Dim("length", min=2, max=127)
    text = str(export(Function(attend), arrays(), ({2: length},) * 3))
    assert [finding.reason for finding in raddle.find_attention(text)] == [None]
    function, inputs = raddle.compile(text, "cpu").main, arrays(77)
    assert_same(function(*inputs), attend(*inputs))
    with pytest.raises(raddle.Error, match="mismatched size"):
        function(*arrays(129))


def test_the_compiler_remarks_on_a_softmax_that_it_leaves(tmp_path):
    path = tmp_path / "f.mlir"
    path.write_text(str(export(Function(NEAR_MISSES["scores that are returned"][0]), arrays())))
    done = subprocess.run(
        [BIN / "raddle-compile", path, "--emit=tile"], capture_output=True, text=True, check=True
    )
    assert done.stderr.startswith(f"{path}:")
    assert "remark: this softmax is not raised to attention, since something else" in done.stderr


def test_a_remark_comes_from_the_cache_too(tmp_path):
    path = tmp_path / "f.mlir"
    path.write_text(str(export(Function(NEAR_MISSES["scores that are returned"][0]), arrays())))
    command = [BIN / "raddle-run", path, "--target=cpu", "--random"]
    settings = {**os.environ, "RADDLE_CACHE_DIR": str(tmp_path / "cache")}
    for _ in range(2):
        done = subprocess.run(command, capture_output=True, text=True, check=True, env=settings)
        assert "remark: this softmax is not raised" in done.stderr


def bert(implementation):
    from transformers.models.bert.modeling_bert import BertConfig, BertLayer

    config = BertConfig(
        hidden_size=64,
        num_attention_heads=4,
        intermediate_size=96,
        attn_implementation=implementation,
    )

    def inputs(batch, n):
        mask = torch.where(torch.rand(batch, 1, 1, n) < 0.3, torch.finfo(torch.float32).min, 0)
        return torch.randn(batch, n, 64), mask

    return Function(lambda layer, *x: layer(*x), BertLayer(config)), inputs, [[1], [3]]


def llama(implementation):
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaDecoderLayer

    config = LlamaConfig(
        hidden_size=64,
        num_attention_heads=4,
        num_key_value_heads=2,
        intermediate_size=96,
        attn_implementation=implementation,
    )

    def inputs(batch, n):
        mask = torch.full((batch, 1, n, n), torch.finfo(torch.float32).min).triu(1)
        return (
            torch.randn(batch, n, 64),
            mask,
            *(f(torch.arange(n * 16.0)).view(1, n, 16) for f in (torch.cos, torch.sin)),
        )

    def call(layer, x, mask, *angles):
        return layer(x, mask, position_embeddings=angles)

    return Function(call, LlamaDecoderLayer(config, 0)), inputs, [[1], [2, 3], [1], [1]]


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("make", [bert, llama])
@torch.no_grad()
def test_a_whole_layer_with_its_weights_and_a_dynamic_length(make, implementation):
    model, inputs, axes = make(implementation)
    dynamic = tuple(dict.fromkeys(own, LENGTH) for own in axes)
    text = str(export(model.eval(), inputs(2, 40), dynamic))
    assert [finding.reason for finding in raddle.find_attention(text)] == [None]
    for plans in (None, "sm_90a"):
        function = raddle.compile(text, "cpu", plan_for=plans).main
        for n in (5, 150):
            given = inputs(2, n)
            assert_same(function(*given), model(*given))
    with pytest.raises(raddle.Error, match="must have one size"):
        function(*inputs(2, 9)[:1], *inputs(2, 8)[1:])


def test_bytecode_is_read_and_a_file_that_is_cut_short_is_refused(tmp_path):
    model, inputs, _ = llama("eager")
    given = inputs(1, 12)
    (tmp_path / "f.mlir").write_text(str(export(model.eval(), given)))
    tool("raddle-opt", tmp_path / "f.mlir", "--emit-bytecode", "-o", tmp_path / "f.mlirbc")
    whole = (tmp_path / "f.mlirbc").read_bytes()
    with torch.no_grad():
        assert_same(raddle.compile(whole, "cpu").main(*given), model(*given))
    assert "passed" in tool("raddle-run", tmp_path / "f.mlirbc", "--random", "--check")
    for end in (5, 200, len(whole) // 2, len(whole) - 1):
        with pytest.raises(raddle.Error, match="reads the bytecode of MLIR up to"):
            raddle.compile(whole[:end], "cpu")


def test_weights_do_not_count_towards_the_limit_of_a_text():
    layer, x = torch.nn.Linear(2100, 2100), torch.randn(3, 2100)
    text = str(export(layer, (x,)))
    assert len(text) > 2**25
    with torch.no_grad():
        assert_same(raddle.compile(text, "cpu").main(x), layer(x))
