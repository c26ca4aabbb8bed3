"""Every subclass, mode, transform and tracer of PyTorch gives the right result or a clear refusal.

Each case first runs the same call on ordinary tensors, so that it would find a shortcut.
"""

import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import raddle
from raddle.torch import flash_attn_func, flex_attention
from raddle.torch import scaled_dot_product_attention as sdpa
from support import launches_of, python

CALLS = {
    "attention": raddle.attention,
    "raddle.torch": raddle.torch.attention,
    "sdpa": sdpa,
    "flex": flex_attention,
    "flash": lambda *x: flash_attn_func(*(t.transpose(1, 2) for t in x)).transpose(1, 2),
    "jit": raddle.jit(raddle.attention),
}


def counting(lq=3, lk=4, heads=2):
    """Each row's result is the mean of `j + 1` over the keys that it sees."""
    q, k = torch.zeros(1, heads, lq, 64), torch.zeros(1, heads, lk, 64)
    return q, k, k + torch.arange(1.0, lk + 1)[:, None]


def rows(out):
    return pytest.approx(out[0, -1, :, 0].tolist())


@pytest.fixture(params=CALLS)
def call(request):
    for _ in range(2):
        assert rows(CALLS[request.param](*counting())) == [2.5] * 3
    return CALLS[request.param]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_causal_bias(device):
    q, k, v = (x.to(device) for x in counting(3, 6))
    assert rows(sdpa(q, k, v, causal_lower_right(3, 6))) == [2.5, 3, 3.5]
    assert rows(sdpa(q, k, v, causal_upper_left(3, 6))) == [1, 1.5, 2]
    with pytest.raises(
        raddle.Error, match="causal for 3 queries and 5 keys, but there are 3 and 6"
    ):
        sdpa(q, k, v, causal_lower_right(3, 5))
    with pytest.raises(raddle.Error, match="bias is a CausalBias, which holds no values"):
        raddle.attention(q, k, v, bias=causal_lower_right(3, 6))


def test_slices_of_a_distributed_tensor_are_refused():
    printed = python("""
import pytest, raddle, torch, torch.distributed as dist
from torch.distributed.tensor import Replicate, distribute_tensor, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
dist.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
whole = distribute_tensor(torch.ones(4, 1, 1, 4, 64), init_device_mesh("cpu", (1,)), [Replicate()])
for call in (raddle.attention, raddle.torch.scaled_dot_product_attention):
    with pytest.raises(raddle.Error) as refusal:
        call(whole[1], whole[2], whole[3])
    print(refusal.value)
""")
    assert printed.count("q is a DTensor, whose elements are not plain memory") == 2


class Tagged(torch.Tensor):
    pass


class Counted(torch.Tensor):
    calls = 0

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), named=None):
        cls.calls += 1
        return super().__torch_function__(function, types, arguments, named)


class Doubled(torch.Tensor):
    """It stands for twice what its memory holds."""

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), named=None):
        with torch._C.DisableTorchFunctionSubclass():
            arguments = [
                x.as_subclass(torch.Tensor) * 2 if isinstance(x, cls) else x for x in arguments
            ]
            return function(*arguments, **(named or {}))


@pytest.mark.parametrize("kind", [Tagged, Counted])
def test_a_subclass_that_is_plain_memory_works(call, kind):
    assert rows(call(*(x.as_subclass(kind) for x in counting()))) == [2.5] * 3


def shrunk(v):
    v.untyped_storage().resize_(16)
    return v


def freed(v):
    view = torch.cat([v, v])[1:]
    view.untyped_storage().resize_(0)
    return view


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda v: v.as_subclass(Doubled), "v is a Doubled, whose elements are not plain memory"),
        (lambda v: TwoTensor(v, v), "v is a TwoTensor"),
        (torch._subclasses.FakeTensorMode().from_tensor, "v is a FakeTensor"),
        (freed, "v reaches past the end of its storage"),
        (shrunk, "v reaches past the end of its storage"),
        (torch._neg_view, "v must be a plain strided tensor"),
        (lambda v: torch._efficientzerotensor(v.shape), "v must be a plain strided tensor"),
        (torch.Tensor.to_sparse, "v must be a plain strided tensor"),
        (torch._to_functional_tensor, "v belongs to a transform"),
        (lambda v: v.to("meta"), "v is on another kind of device"),
    ],
    ids=range(10),
)
@pytest.mark.parametrize("name", ["attention", "sdpa", "jit"])
def test_a_tensor_that_is_not_plain_memory_is_refused(name, change, message):
    q, k, v = counting()
    assert rows(CALLS[name](q, k, v)) == [2.5] * 3
    with pytest.raises(raddle.Error, match=message):
        CALLS[name](q, k, change(v))


def test_such_a_tensor_is_refused_as_a_table_too():
    slopes = TwoTensor(torch.ones(2), torch.zeros(2))
    with pytest.raises(raddle.Error, match="a table is a TwoTensor"):
        raddle.attention(*counting(), score=lambda s, b, h, p, j: s + slopes[h] * j)


def test_a_tangent_is_refused(call):
    q, k, v = counting()
    with forward_ad.dual_level():
        assert rows(call(q, k, v)) == [2.5] * 3
        with pytest.raises(raddle.Error, match="v has a forward-mode tangent"):
            call(q, k, forward_ad.make_dual(v, torch.ones_like(v)))


def test_a_tangent_of_the_experts_rows_is_refused():
    x, w = torch.ones(2, 8), torch.ones(1, 8, 16)
    rest = w, w[..., :8], torch.ones(2, 1), torch.zeros(2, 1, dtype=torch.int32)
    raddle.moe(x, *rest)
    for moe in (raddle.moe, raddle.torch.moe):
        with forward_ad.dual_level(), pytest.raises(raddle.Error, match="x has a forward-mode"):
            moe(forward_ad.make_dual(x, x), *rest)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, v: torch.vmap(f)(v[None]),
        lambda f, v: torch.func.jvp(f, (v,), (v,)),
        lambda f, v: torch.func.grad(lambda x: f(x).sum())(v),
        lambda f, v: torch.func.functionalize(f)(v),
    ],
    ids=["vmap", "jvp", "grad", "functionalize"],
)
def test_a_transform_is_refused(call, transform):
    q, k, v = counting()
    with pytest.raises(raddle.Error, match=r"transform of torch\.func|needs a gradient"):
        transform(lambda x: call(q, k, x), v)


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, q, k, v):
        return self.function(q, k, v)


TRACERS = {
    "make_fx": lambda f, given: make_fx(Module(f))(*given),
    "make_fx, before dispatch": lambda f, given: make_fx(Module(f), pre_dispatch=True)(*given),
    "make_fx, symbolic": lambda f, given: make_fx(Module(f), tracing_mode="symbolic")(*given),
    "export": lambda f, given: torch.export.export(Module(f), given, strict=False).module(),
}
if hasattr(torch.jit, "trace"):
    TRACERS["jit.trace"] = lambda f, given: torch.jit.trace(Module(f), given)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_tracer_records_a_call_of_raddle_torch_and_refuses_others(call, tracer):
    q, k, v = counting()
    if call in (CALLS["attention"], CALLS["jit"]):
        with pytest.raises(raddle.Error, match=r"use its form in raddle\.torch"):
            TRACERS[tracer](call, (q, k, v))
    else:
        assert rows(TRACERS[tracer](call, (q, k, v))(q, k, 2 * v)) == [5] * 3


def test_a_symbolic_trace_is_refused():
    with pytest.raises(raddle.Error, match=r"q must be a NumPy array.* got Proxy"):
        torch.fx.symbolic_trace(Module(raddle.attention))


@pytest.mark.parametrize("name", ["attention", "jit"])
def test_a_plain_call_in_compiled_code_breaks_the_graph_and_is_right(name):
    call = CALLS[name]

    def layer(q, k, v):
        seen = raddle.mask.where(lambda b, h, p, j: j <= p + slope)
        return call(q, k, v + 1, mask=seen, score=lambda s, b, h, p, j: s + j * slope) * 2

    slope, compiled = torch.tensor(0.0), torch.compile(layer, backend="aot_eager")
    assert rows(compiled(*counting(1, 2))) == [5]
    slope.fill_(math.log(3))
    assert rows(compiled(*counting(1, 2))) == [5.5]


def test_modes_that_only_watch_change_nothing(call):
    for mode in (FlopCounterMode(display=False), torch.device("cpu"), torch.inference_mode()):
        with mode:
            assert rows(call(*counting())) == [2.5] * 3


def test_meta_tensors_give_meta_results(call):
    q, k, v = (x.to("meta") for x in counting())
    for _ in range(2):
        out, launches = launches_of(call, q, k, v[..., :16])
        assert (out.device.type, out.shape, out.dtype, launches) == (
            "meta",
            (1, 2, 3, 16),
            q.dtype,
            0,
        )
    with pytest.raises(raddle.Error, match="v has length 2, but k has 4"):
        call(q, k, v[:, :, :2])
    with pytest.raises(raddle.Error, match="cannot mix them"):
        call(q, k, counting()[2])


def test_meta_experts():
    with torch.device("meta"):
        x, w = torch.ones(5, 8), torch.ones(3, 8, 16)
        out = raddle.moe(x, w, w[..., :8], *raddle.moe_route(x[:, :3], 2))
    assert (out.is_meta, out.shape) == (True, (5, 8))
