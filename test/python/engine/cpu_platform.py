"""A platform that runs vLLM's engine on the CPU, with none of vLLM's compiled ops.

It is for tests alone. vLLM asks for it in the middle of its own import, so its classes come late.
"""

import contextlib
import functools
import os

import torch

_COMMUNICATORS = "vllm.distributed.device_communicators"


def platform():
    return None if torch.cuda.is_available() else f"{__name__}.Cpu"


@functools.cache
def __getattr__(name):
    if name not in ("Cpu", "Worker"):
        raise AttributeError(name)
    return _cpu() if name == "Cpu" else _worker()


def _cpu():
    from vllm.platforms.cpu import CpuPlatform, PlatformEnum
    from vllm.platforms.interface import DeviceCapability

    class Cpu(CpuPlatform):
        # Every layer then runs its form in plain PyTorch.
        _enum = PlatformEnum.OOT

        @classmethod
        def import_kernels(cls):
            pass

        @classmethod
        def get_device_capability(cls, device_id=0):
            """Without one, vLLM takes no notice of the chosen MLA prefill backend."""
            return DeviceCapability(9, 0)

        @classmethod
        def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
            """As CUDA's platform does."""
            backend, needs = selected_backend.get_class(), attn_selector_config._asdict()
            if reasons := backend.validate_configuration(device_capability=None, **needs):
                raise ValueError(f"the backend is not valid for this configuration: {reasons}")
            return ".".join(backend.full_cls_name())

        @classmethod
        def get_device_communicator_cls(cls):
            return f"{_COMMUNICATORS}.base_device_communicator.DeviceCommunicatorBase"

        @classmethod
        def check_and_update_config(cls, vllm_config):
            vllm_config.parallel_config.worker_cls = f"{__name__}.Worker"
            # The CPU's own backend cannot chunk or cache a latent model's prompts, but Raddle can.
            scheduler, cache = vllm_config.scheduler_config, vllm_config.cache_config
            kept = (
                scheduler.enable_chunked_prefill,
                scheduler.max_num_batched_tokens,
                cache.enable_prefix_caching,
            )
            super().check_and_update_config(vllm_config)
            (
                scheduler.enable_chunked_prefill,
                scheduler.max_num_batched_tokens,
                cache.enable_prefix_caching,
            ) = kept

    return Cpu


def _worker():
    from vllm.v1.worker.cpu import buffer_utils
    from vllm.v1.worker.cpu_worker import CPUWorker

    class Worker(CPUWorker):
        def init_device(self):
            # A file, since the store for TCP would listen on every interface.
            name = self.vllm_config.instance_id
            self.distributed_init_method = f"file://{os.environ['ENGINE_HOME']}/store-{name}"
            super().init_device()

        def compile_or_warm_up_model(self):
            # The GPU's worker runs the model once more when it has its cache.
            self.model_runner._dummy_run(2)
            return super().compile_or_warm_up_model()

        def raddle_launches(self):
            import raddle

            return raddle.stats().launches

        def _maybe_get_memory_pool_context(self, tag):
            return contextlib.nullcontext()

    buffer_utils.is_uva_available = lambda: True
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.compute_slot_mapping_kernel_impl = _find_slots
    torch.ops._C.expand_kernel_impl = _expand
    torch.ops._C.rejection_greedy_sample_kernel_impl = _accept_drafts
    # Only the run that measures memory draws at random, and nothing reads its tokens.
    torch.ops._C.sample_recovered_tokens_kernel_impl = lambda *arguments: None
    torch.ops._C.rejection_random_sample_kernel_impl = lambda *arguments: None
    if "TRITON_INTERPRET" in os.environ:
        _mend_masks()
    return Worker


def _mend_masks():
    """Triton's interpreter gives some masks a type that its own loads refuse."""
    from triton.runtime.interpreter import InterpreterBuilder

    load = InterpreterBuilder.create_masked_load

    def with_boolean_mask(self, addresses, mask, *others, **named):
        mask.data = mask.data.astype(bool)
        return load(self, addresses, mask, *others, **named)

    InterpreterBuilder.create_masked_load = with_boolean_mask


def _find_slots(offsets, positions, table, slots, page):
    rows = torch.repeat_interleave(offsets.diff().long())
    at = positions[: len(rows)]
    slots[: len(rows)] = table[rows, at // page].long() * page + at % page


def _expand(out, values, ends, old, new):
    counts = ends.diff(prepend=ends.new_zeros(1))
    out[:] = values.where(values != old, new).repeat_interleave(counts)


def _accept_drafts(out, ends, drafts, best, bonus, is_greedy, most):
    for row, begin, end, last in zip(out, [0, *ends], ends, bonus.flatten(), strict=False):
        right = int((drafts[begin:end] == best[begin:end]).cumprod(0).sum())
        row[: right + 1] = torch.cat([best[begin:end], last[None]])[: right + 1]
