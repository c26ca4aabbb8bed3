"""One of two ranks, which compares the sharded calls with those of one process."""

import datetime
import sys

import torch
import torch.distributed as dist

import raddle

rank, store = int(sys.argv[1]), dist.FileStore(sys.argv[2], 2)
dist.init_process_group(
    "gloo", rank=rank, world_size=2, store=store, timeout=datetime.timedelta(seconds=200)
)
torch.manual_seed(0)

q, (k, v) = torch.randn(2, 4, 6, 32), torch.randn(2, 2, 2, 50, 32)
own, sinks, bias = (slice(0, 30), slice(30, 50))[rank], torch.randn(4), torch.randn(6, 50)
lengths = torch.tensor([41, 17])
for whole, part in [
    ({}, {}),
    ({"mask": raddle.mask.causal(), "sinks": sinks, "softcap": 2.0}, {}),
    ({"mask": raddle.mask.window(9), "q_start": 27, "bias": bias}, {"bias": bias[:, own]}),
    (
        {"mask": raddle.mask.causal(), "kv_lengths": lengths},
        {"kv_lengths": lengths.clamp(own.start, own.stop) - own.start},
    ),
]:
    torch.testing.assert_close(
        raddle.distributed.attention(
            q, k[:, :, own], v[:, :, own], return_lse=True, **whole | part
        ),
        raddle.attention(q, k, v, return_lse=True, **whole),
    )

leaves = [x.requires_grad_() for x in (q, k, v, bias, sinks)]
same = {"mask": raddle.mask.causal(), "sinks": sinks, "return_lse": True}
given = torch.randn(2, 4, 6, 32), torch.randn(2, 4, 6)
sharded = raddle.distributed.attention(q, k[:, :, own], v[:, :, own], bias=bias[:, own], **same)
found = torch.autograd.grad(sharded, leaves, given)
for of_own_keys in found[1:4]:
    dist.all_reduce(of_own_keys)
whole = raddle.torch.attention(q, k, v, bias=bias, **same)
torch.testing.assert_close(found, torch.autograd.grad(whole, leaves, given))

seen = {"mask": raddle.mask.causal(), "kv_lengths": lengths.clamp(own.start, own.stop) - own.start}
sharded = raddle.distributed.attention(q, k[:, :, own], v[:, :, own], **seen)
whole = raddle.torch.attention(q, k, v, **seen | {"kv_lengths": lengths})
torch.testing.assert_close(*(torch.autograd.grad(x, q, given[0]) for x in (sharded, whole)))

x, w_in, w_out, b_out = map(torch.randn, [(20, 32), (6, 32, 48), (6, 24, 32), (6, 32)])
x, chosen = x / 6, raddle.moe_route(torch.randn(20, 6), 2)
for cut, first in [(3, None), (2, None), (5, 5 * rank)]:
    own = (slice(cut), slice(cut, 6))[rank]
    torch.testing.assert_close(
        raddle.distributed.moe(x, w_in[own], w_out[own], *chosen, b_out=b_out[own], first=first),
        raddle.moe(x, w_in, w_out, *chosen, b_out=b_out),
    )
# A thread of Gloo's that still holds a tensor when Python exits would abort the process.
dist.barrier()
dist.destroy_process_group()
print("the same")
