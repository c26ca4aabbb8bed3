"""The upstream ops that exporters write beside attention: products, constants and assertions."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from support import assert_close, check_with_the_reference, tool, wide

DTYPES = {"f16": np.float16, "bf16": bfloat16, "f32": np.float32, "f64": np.float64}
MAPS = {
    "plain": ("b, k, n", "?x?x?"),
    "transposed": ("b, n, k", "?x?x?"),
    "shared": ("k, n", "?x?"),
}


def product(element, form):
    w, shape = MAPS[form]
    maps = ", ".join(f"affine_map<(b, m, n, k) -> ({x})>" for x in ("b, m, k", w, "b, m, n"))
    t = f"tensor<?x?x?x{element}>"
    return f"""func.func @f(%x: {t}, %w: tensor<{shape}x{element}>, %start: {t}) -> {t} {{
      %y = linalg.batch_matmul indexing_maps = [{maps}]
          ins(%x, %w : {t}, tensor<{shape}x{element}>) outs(%start : {t}) -> {t}
      return %y : {t}
    }}"""


@pytest.mark.parametrize(
    ("element", "form"),
    [("bf16", form) for form in MAPS] + [("f16", "plain"), ("f32", "transposed"), ("f64", "plain")],
)
def test_a_batch_matmul_is_a_kernel_of_dots(backend, tmp_path, element, form):
    function, rng = backend.compile(product(element, form)).f, np.random.default_rng(0)
    for sizes in ((3, 150, 300, 200), (2, 7, 33, 5), (1, 4, 40, 0)):
        size = dict(zip("bmnk", sizes, strict=True))
        x, w, start = (
            backend.normal(rng, [size[axis] for axis in axes], DTYPES[element])
            for axes in ("bmk", MAPS[form][0].split(", "), "bmn")
        )
        expected = wide(start) + wide(x) @ (wide(w).mT if form == "transposed" else wide(w))
        assert_close(
            function(x, w, start, out=backend.nans(start.shape, DTYPES[element])), expected
        )
    (tmp_path / "f.mlir").write_text(product(element, form))
    assert "rtile.dot" in tool("raddle-compile", tmp_path / "f.mlir", "--emit=tile")


def test_the_operands_of_a_batch_matmul_must_agree():
    x = np.zeros((2, 3, 3), np.float32)
    with pytest.raises(raddle.Error, match=r"operand 1 of linalg\.batch_matmul has 1 along axis 0"):
        raddle.compile(product("f32", "plain"), "cpu").f(x, x[:1], x)


def with_constants(weights, flags):
    return f"""func.func @f(%x: tensor<?x64xf32>) -> (tensor<?x48xf32>, tensor<48xf32>) {{
      %w = arith.constant dense_resource<weights> : tensor<64x48xf32>
      %flags = arith.constant dense<{str(flags.tolist()).lower()}> : tensor<48xi1>
      %shift = arith.constant dense<{np.arange(48.0).tolist()}> : tensor<48xf32>
      %zero = arith.constant 0.0 : f32
      %first = arith.constant 0 : index
      %rows = tensor.dim %x, %first : tensor<?x64xf32>
      %room = tensor.empty(%rows) : tensor<?x48xf32>
      %zeros = linalg.fill ins(%zero : f32) outs(%room : tensor<?x48xf32>) -> tensor<?x48xf32>
      %y = linalg.matmul ins(%x, %w : tensor<?x64xf32>, tensor<64x48xf32>)
          outs(%zeros : tensor<?x48xf32>) -> tensor<?x48xf32>
      %z = linalg.generic {{iterator_types = ["parallel", "parallel"], indexing_maps = [
            affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (j)>, affine_map<(i, j) -> (i, j)>]}}
          ins(%y, %flags : tensor<?x48xf32>, tensor<48xi1>) outs(%room : tensor<?x48xf32>) {{
        ^bb0(%own: f32, %flag: i1, %out: f32):
          %row = linalg.index 0 : index
          %other = tensor.extract %shift[%row] : tensor<48xf32>
          %chosen = arith.select %flag, %own, %other : f32
          linalg.yield %chosen : f32
      }} -> tensor<?x48xf32>
      return %z, %shift : tensor<?x48xf32>, tensor<48xf32>
    }}
    {{-# dialect_resources: {{builtin: {{weights: "0x04000000{weights.tobytes().hex()}"}}}} #-}}"""


def test_constants_are_held_by_the_module(backend, tmp_path):
    rng = np.random.default_rng(0)
    weights, flags = rng.standard_normal((64, 48), np.float32), rng.random(48) < 0.5
    text, x = with_constants(weights, flags), rng.standard_normal((50, 64), np.float32)
    # An element past the end of its tensor is 0.
    others = np.where(np.arange(50) < 48, np.arange(50), 0)[:, None]
    function = backend.compile(text).f
    for _ in range(2):
        z, shift = function(backend.put(x))
        assert_close(z, np.where(flags, wide(x) @ weights, others))
        assert np.array_equal(wide(shift), np.arange(48))
    assert "passed" in check_with_the_reference(backend, tmp_path, text, [x])


def test_a_stored_module_has_its_constants(tmp_path):
    weights = np.eye(64, 48, dtype=np.float32)
    (tmp_path / "f.mlir").write_text(with_constants(weights, np.ones(48, bool)))
    tool("raddle-compile", tmp_path / "f.mlir", "--emit=shared", "-o", tmp_path / "f.so")
    x = np.arange(64, dtype=np.float32)[None]
    assert np.array_equal(raddle.load(tmp_path / "f.so").f(x)[0], x[:, :48])


def test_a_resource_of_another_size_is_refused():
    with pytest.raises(raddle.Error, match="names a resource that the file lacks, or that has"):
        raddle.compile(with_constants(np.zeros(5, np.float32), np.ones(48, bool)), "cpu")


@pytest.mark.gpu
def test_constants_reach_the_gpu_during_a_capture():
    import torch

    text = with_constants(np.eye(64, 48, dtype=np.float32), np.ones(48, bool))
    function, x = raddle.compile(text, "sm_90a").f, torch.randn(9, 64, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        z, _ = function(x)
    graph.replay()
    torch.testing.assert_close(z, x[:, :48])


def test_an_assertion_refuses_the_call_with_its_own_words():
    function = raddle.compile(
        """func.func @f(%x: tensor<?xf32>) -> tensor<?xf32> {
          %first = arith.constant 0 : index
          %three = arith.constant 3 : index
          %size = tensor.dim %x, %first : tensor<?xf32>
          %fits = arith.cmpi sgt, %size, %three : index
          cf.assert %fits, "too few {} %s"
          return %x : tensor<?xf32>
        }""",
        "cpu",
    ).f
    assert function(np.ones(4, np.float32)).sum() == 4
    with pytest.raises(raddle.Error, match=r"an assertion failed: too few \{ \} %s"):
        function(np.ones(3, np.float32))
