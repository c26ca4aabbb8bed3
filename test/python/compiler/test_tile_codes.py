"""Kernels written by hand in rtile that unpack, pack and multiply codes."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from codes import LARGEST, TYPES, assert_same, decode, encode, get
from support import HALVES, assert_close, wide

NAMES = {"uint8": "i8", "float16": "f16", "bfloat16": "bf16", "float32": "f32"}
FORMATS = [*TYPES, "e2m1", "uint4"]
# More than a GPU has blocks, so some take a second item.
ITEMS = 140


def program(body, arrays, items):
    """A kernel on arrays of the shape [items, steps, rows, columns], of which the last is written.

    In `body`, `%x = load` gives the tile of the array x, which has the type `!x`, and
    `store %x` stores to the last array's step 0, or to the step named after it.
    """
    views = {x: f"!rtile.view<?x?x?x?x{NAMES[a.dtype.name]}>" for x, a in arrays.items()}
    *_, last = arrays
    lines = []
    for line in body.strip().splitlines():
        match line.split():
            case [value, "=", "load", *step]:
                x = value[1:]
                at = f"[%item, {step[0] if step else '%c0'}, %c0, %c0]"
                line = f"{value} = rtile.load %{x}_view{at} : {views[x]} -> !{x}"
            case ["store", value, *step]:
                at = f"[%item, {step[0] if step else '%c0'}, %c0, %c0]"
                line = f"rtile.store {value}, %{last}_view{at} : !{last} -> {views[last]}"
        lines.append(line)
    tiles = (
        f"!{x} = !rtile.tile<{a.shape[2]}x{a.shape[3]}x{NAMES[a.dtype.name]}>"
        for x, a in arrays.items()
    )
    arguments, declared = [], []
    for x, view in views.items():
        marks = ["rtile.holds = ui8"] * view.endswith("i8>") + ["rtile.written"] * (x == last)
        arguments.append(f"%{x}_view: {view}")
        declared.append(f"{arguments[-1]} {{{', '.join(marks)}}}")
    return "\n".join(
        [
            *tiles,
            f"rtile.kernel @kernel({', '.join(arguments)}) {{",
            *(f"%c{n} = arith.constant {n} : i32" for n in range(7)),
            "%zero = arith.constant 0.0 : f32",
            "rtile.for_work %item {",
            *lines,
            "}}",
            f"func.func @run({', '.join(declared)}) {{",
            f"%items = arith.constant {items} : i64",
            f"rtile.launch @kernel({', '.join(f'%{x}_view' for x in views)}) items %items",
            f": {', '.join(views.values())}",
            "return }",
        ]
    )


def run(backend, body, **arrays):
    """What the kernel leaves in the last array."""
    module = backend.compile(program(body, arrays, len(arrays["out"])))
    given = [backend.put(array) for array in arrays.values()]
    module.run(*given)
    return get(given[-1])


def items_on(backend):
    return ITEMS if backend.on_gpu else 2


def every_code(rng, rows, columns):
    """Each row of bytes comes in its own order, and each 256 bytes hold them all."""
    return rng.permuted(np.tile(np.arange(256, dtype=np.uint8), (rows * columns // 256, 1)), axis=1)


def finite_codes(rng, shape, format):
    if format in TYPES:
        return encode(rng.standard_normal(shape, np.float32) * 8, format)
    return rng.integers(0, 256, (*shape[:-1], shape[-1] // 2), np.uint8)


def zeros_of(format, name):
    return f"zeros(%{name} : !{name})" if format == "uint4" else ""


@pytest.mark.parametrize("dtype", [*HALVES, np.float32])
@pytest.mark.parametrize("format", FORMATS)
def test_every_code_is_unpacked(backend, format, dtype):
    rng = np.random.default_rng(0)
    width = 128 if format in TYPES else 64
    codes = every_code(rng, 64, width).reshape(1, 1, 64, width)

    def scales(columns, dtype):
        # With 16 bits, a product is exact in f32, but not in f16 or bf16.
        return (rng.integers(-(2**16), 2**16, (1, 1, 64, columns)) / 2**15).astype(dtype)

    arrays = {
        "row": scales(1, np.float32),
        "own": scales(8, dtype),
        "wide": scales(16, np.float32),
        # Sizes that lie on both sides of 2, where E2M1's scales change their path.
        "large": (scales(8, np.float32) * 2.0 ** rng.integers(-8, 9, (64, 8))).astype(dtype),
        "point": rng.integers(0, 17, (1, 1, 64, 1)).astype(dtype),
        "points": rng.integers(0, 17, (1, 1, 64, 16)).astype(dtype),
    }
    arrays["large"][..., :4, 0] = [np.nan, np.inf, -np.inf, 0]
    # The scales, the zeros and the run. At 32 and 64, a tile has more columns than there are runs.
    cases = [
        (None, "point", 128),
        ("row", "point", 128),
        ("own", "points", 16),
        ("wide", "points", 8),
        ("own", "point", 32),
        ("row", "points", 64),
        ("large", "point", 16),
    ]
    body = [f"%{name} = load" for name in ("codes", *arrays)]
    expected = []
    for i, (scale, point, length) in enumerate(cases):
        body += [
            f"%x{i} = rtile.unpack {format} %codes {f'scales(%{scale} : !{scale})' * bool(scale)}"
            f" {zeros_of(format, point)} {f'run {length}' * (length < 128)} : !codes -> !out",
            f"store %x{i} %c{i}",
        ]
        by_column = {
            name: wide(x)[..., np.minimum(np.arange(128) // length, x.shape[-1] - 1)]
            for name, x in arrays.items()
        }
        with np.errstate(all="ignore"):
            values = decode(codes, format) - (by_column[point] if format == "uint4" else 0)
            expected.append((values * by_column.get(scale, 1)).astype(dtype))
    out = run(backend, "\n".join(body), codes=codes, **arrays, out=np.ones((1, 7, 64, 128), dtype))
    # Some of E5M2's NaNs are signalling ones.
    with np.errstate(invalid="ignore"):
        assert_same(out, np.concatenate(expected, axis=1))


@pytest.mark.parametrize("dtype", [*HALVES, np.float32])
@pytest.mark.parametrize("format", ["e2m1", "uint4"])
def test_dealt_values_come_in_their_order(backend, format, dtype):
    rng = np.random.default_rng(0)
    codes = every_code(rng, 64, 128).reshape(1, 1, 64, 128)
    scales = (2.0 ** rng.integers(-3, 4, (1, 1, 64, 8))).astype(dtype)
    point = rng.integers(0, 17, (1, 1, 64, 1)).astype(dtype)
    body = f"""
        %codes = load
        %scales = load
        %point = load
        %x = rtile.unpack {format} %codes scales(%scales : !scales) {zeros_of(format, "point")}
            run 32 from 64 dealt : !codes -> !out
        store %x
    """
    out = np.full((1, 1, 64, 128), np.nan, dtype)
    out = run(backend, body, codes=codes, scales=scales, point=point, out=out)
    values = decode(codes, format) - (wide(point) if format == "uint4" else 0)
    values = (values * wide(scales).repeat(32, axis=-1))[..., 64:192]
    # Column 8p + 2t + e has value 8t + 4e + p.
    dealt = np.einsum("rbtep->rbpte", values.reshape(64, 4, 4, 2, 4))
    np.testing.assert_array_equal(wide(out), dealt.reshape(out.shape))


@pytest.mark.parametrize("rows", [8, 32, 64])
def test_stacked_tiles_take_turns_with_eight_rows(router, rows):
    a, b = np.random.default_rng(0).standard_normal((2, 3, 1, rows, 24), np.float32)
    body = """
        %a = load
        %b = load
        %both = rtile.stack %a, %b : !a -> !out
        store %both
    """
    both = run(router, body, a=a, b=b, out=np.full((3, 1, 2 * rows, 24), np.nan, np.float32))
    runs = np.stack([x.reshape(3, -1, 8, 24) for x in (a, b)], axis=2)
    np.testing.assert_array_equal(both, runs.reshape(both.shape))
    body = """
        %both = load
        %first, %second = rtile.unstack %both : !both -> !out
        store %first
        store %second %c1
    """
    apart = run(router, body, both=both, out=np.full((3, 2, rows, 24), np.nan, np.float32))
    np.testing.assert_array_equal(apart, np.hstack([a, b]))


@pytest.mark.parametrize("format", TYPES)
def test_numbers_are_packed_to_the_nearest_code(backend, format):
    levels = decode(np.arange(256, dtype=np.uint8), format)
    levels = np.unique(levels[np.isfinite(levels)])
    ties = (levels[1:] + levels[:-1]) / 2
    near = [np.nextafter(ties, np.float32(toward)) for toward in (-np.inf, np.inf)]
    beyond = LARGEST[format] * np.float32([1.001, 1.004, 1.04, 1.08, 1.2, 2, 1e9, 1e30, np.inf])
    edges = np.float32([0, 1e-45, 1e-38, 1e-10, np.nan, *beyond])
    numbers = np.concatenate([levels, ties, *near, edges, -edges])
    x = np.random.default_rng(0).permutation(np.resize(numbers, 64 * 64)).reshape(1, 1, 64, 64)
    body = f"""
        %x = load
        %codes = rtile.pack {format} %x : !x -> !out
        store %codes
    """
    out = run(backend, body, x=x, out=np.ones(x.shape, np.uint8))
    assert_same(out.view(TYPES[format]), encode(x, format).view(TYPES[format]))


def summed(step):
    """A body that adds up five steps, each of which gives `%next` from `%sum`."""
    return f"""
        %zeros = rtile.splat %zero : !out
        %total = rtile.stream %step to %c5 carry (%sum = %zeros) -> (!out) {{
          {step}
          rtile.yield %next : !out
        }}
        store %total
    """


def assert_sums(out, a, b, transposed, limit=1e-5):
    product = wide(a) @ (wide(b).swapaxes(2, 3) if transposed else wide(b))
    assert_close(out, product.sum(axis=1, keepdims=True), limit)


@pytest.mark.parametrize(
    ("dtype", "rows", "shape", "transposed"),
    [
        (np.float16, 64, (64, 32), False),
        (bfloat16, 128, (128, 128), True),
        (np.float32, 64, (64, 32), True),
    ],
)
def test_a_second_operand_may_be_computed(backend, dtype, rows, shape, transposed):
    rng, items = np.random.default_rng(0), items_on(backend)
    depth, columns = shape[::-1] if transposed else shape
    a, b = (
        rng.standard_normal((items, 5, *x), np.float32).astype(dtype)
        for x in ((rows, depth), shape)
    )
    element = NAMES[a.dtype.name]
    step = f"""
        %a = load %step
        %b = load %step
        %sizes = rtile.map (%x = %b) : (!b) -> !b {{
          %size = math.absf %x : {element}
          rtile.yield %size : {element}
        }}
        %next = rtile.dot %a, %sizes {"transposed" * transposed} into %sum : !a, !b -> !out
    """
    out = run(backend, summed(step), a=a, b=b, out=np.ones((items, 1, rows, columns), np.float32))
    assert_sums(out, a, np.abs(b), transposed)


@pytest.mark.parametrize("dtype", HALVES)
def test_every_code_reaches_a_second_operand(backend, dtype):
    """Each key has one code that is not 0, so a NaN spoils no other."""
    codes = np.zeros((4, 5, 64, 128), np.uint8)
    numbers = np.arange(256)
    codes[numbers // 64, 0, numbers % 64, numbers * 7 % 128] = numbers
    values = f"!rtile.tile<64x128x{NAMES[np.dtype(dtype).name]}>"
    step = f"""
        %a = load %step
        %codes = load %step
        %b = rtile.unpack e4m3 %codes : !codes -> {values}
        %next = rtile.dot %a, %b transposed into %sum : !a, {values} -> !out
    """
    a, out = np.ones(codes.shape, dtype), np.ones((4, 1, 64, 64), np.float32)
    out = run(backend, summed(step), a=a, codes=codes, out=out)
    np.testing.assert_array_equal(out[:, 0, 9].ravel(), decode(numbers.astype(np.uint8), "e4m3"))


@pytest.mark.parametrize(
    ("format", "dtype", "scaled", "transposed"),
    [
        # On sm_90a, the copiers widen these four.
        ("e4m3", bfloat16, False, True),
        ("e4m3", np.float16, False, False),
        ("e5m2", bfloat16, False, False),
        ("int8", np.float16, False, True),
        ("int8", bfloat16, True, False),
        ("e2m1", bfloat16, True, True),
        ("uint4", np.float16, True, True),
    ],
)
def test_a_second_operand_may_be_unpacked(backend, format, dtype, scaled, transposed):
    rng, items = np.random.default_rng(0), items_on(backend)
    depth, columns = (128, 64) if transposed else (64, 128)
    a = rng.standard_normal((items, 5, 64, depth), np.float32).astype(dtype)
    codes = finite_codes(rng, (items, 5, 64, 128), format)
    scales = rng.uniform(0.5, 2, (items, 5, 64, 8)).astype(dtype)
    points = rng.integers(0, 17, scales.shape).astype(dtype)
    values = f"!rtile.tile<64x128x{NAMES[a.dtype.name]}>"
    numbers = f"scales(%scales : !scales) {zeros_of(format, 'points')} run 16" * scaled
    step = f"""
        %a = load %step
        %codes = load %step
        %scales = load %step
        %points = load %step
        %b = rtile.unpack {format} %codes {numbers} : !codes -> {values}
        %next = rtile.dot %a, %b {"transposed" * transposed} into %sum : !a, {values} -> !out
    """
    out = np.ones((items, 1, 64, columns), np.float32)
    out = run(backend, summed(step), a=a, codes=codes, scales=scales, points=points, out=out)
    b = decode(codes, format) - (format == "uint4") * points.astype(np.float32).repeat(16, -1)
    b *= scales.astype(np.float32).repeat(16, -1) if scaled else 1
    assert_sums(out, a, b.astype(dtype), transposed)


def assert_bytes_are_multiplied(backend, step, a, b, transposed):
    """Sums of small integers are exact, even in the 14 bits that sm_90a keeps."""
    columns = b.shape[2 if transposed else 3]
    out = np.ones((len(a), 1, a.shape[2], columns), np.float32)
    arrays = {"a": a if "pack" in step else encode(a, "e4m3"), "b": encode(b, "e4m3"), "out": out}
    if backend.plans == "sm_80":
        with pytest.raises(raddle.Error, match="a dot of bytes needs sm_90a"):
            run(backend, summed(step), **arrays)
    else:
        assert_sums(run(backend, summed(step), **arrays), a, b, transposed, 1e-7)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(64, 32, 8), (64, 64, 72), (128, 128, 128)])
def test_a_dot_of_loaded_bytes(backend, rows, depth, columns):
    rng, items = np.random.default_rng(0), items_on(backend)
    a, b = (rng.integers(-3, 4, (items, 5, n, depth)).astype(np.float32) for n in (rows, columns))
    step = """
        %a = load %step
        %b = load %step
        %next = rtile.dot %a, %b transposed into %sum : !a, !b -> !out
    """
    assert_bytes_are_multiplied(backend, step, a, b, transposed=True)


@pytest.mark.parametrize(("rows", "columns"), [(64, 16), (64, 64), (128, 128), (64, 256)])
def test_a_dot_of_packed_and_loaded_bytes(backend, rows, columns):
    rng, items = np.random.default_rng(0), items_on(backend)
    a, b = (
        rng.integers(-3, 4, (items, 5, *x)).astype(np.float32)
        for x in ((rows, 128), (128, columns))
    )
    codes = f"!rtile.tile<{rows}x128xi8>"
    step = f"""
        %a = load %step
        %b = load %step
        %codes = rtile.pack e4m3 %a : !a -> {codes}
        %next = rtile.dot %codes, %b into %sum : {codes}, !b -> !out
    """
    assert_bytes_are_multiplied(backend, step, a, b, transposed=False)


@pytest.mark.parametrize(("rows", "depth"), [(64, 32), (64, 96), (128, 256)])
def test_packed_bytes_may_meet_a_transposed_operand(backend, rows, depth):
    rng, items = np.random.default_rng(0), items_on(backend)
    a, b = (rng.integers(-3, 4, (items, 5, n, depth)).astype(np.float32) for n in (rows, 64))
    codes = f"!rtile.tile<{rows}x{depth}xi8>"
    step = f"""
        %a = load %step
        %b = load %step
        %codes = rtile.pack e4m3 %a : !a -> {codes}
        %next = rtile.dot %codes, %b transposed into %sum : {codes}, !b -> !out
    """
    assert_bytes_are_multiplied(backend, step, a, b, transposed=True)
