"""What Raddle tells vLLM that it can serve."""

from typing import ClassVar

import torch
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import AttentionBackend, AttentionType, MultipleOf

from raddle.vllm._attention import Attention
from raddle.vllm._batch import Builder
from raddle.vllm._latent import SPARSE_FP8, SPARSE_FP8_BYTES, Latent, ListedLatent
from raddle.vllm._latent_batch import AbsorbingBuilder, latent_builder
from raddle.vllm._layer import FORMATS

_PLAIN = ["auto", "float16", "bfloat16"]


class _Common(AttentionBackend):  # type: ignore[misc]
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = [*_PLAIN, *FORMATS]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[object]:
        return [MultipleOf(16)]

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability | None) -> bool:
        return capability is None or bool(capability.major >= 8)

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= 576

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class Backend(_Common):
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_impl_cls() -> type[Attention]:
        return Attention

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return bool(attn_type != AttentionType.ENCODER_DECODER)

    @classmethod
    def _always(cls, *sizes: int) -> bool:
        return True

    supports_sink = supports_sliding_window = supports_alibi_sqrt = supports_non_causal = _always
    supports_mm_prefix = supports_per_head_quant_scales = supports_head_size_v = _always

    # vLLM 0.26 asks for the cache's shape and order. Later versions choose them alone.
    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, ...]:
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        from vllm.v1.attention.backends.utils import get_kv_cache_layout

        if get_kv_cache_layout() == "HND":
            return (1, 2, 0, 3, 4) if include_num_layers_dimension else (0, 1, 2, 3)
        return (1, 0, 3, 2, 4) if include_num_layers_dimension else (0, 2, 1, 3)


class LatentBackend(_Common):
    supported_kv_cache_dtypes: ClassVar = [*_PLAIN, "fp8", "fp8_e4m3"]

    @staticmethod
    def get_impl_cls() -> type[Latent]:
        return Latent

    @staticmethod
    def get_builder_cls() -> type[AbsorbingBuilder]:
        return latent_builder()

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        """A page is then one step's keys."""
        return 64

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, ...]:
        return (
            num_blocks,
            block_size,
            SPARSE_FP8_BYTES if cache_dtype_str == SPARSE_FP8 else head_size,
        )


class ListedLatentBackend(LatentBackend):
    supported_kv_cache_dtypes: ClassVar = [*LatentBackend.supported_kv_cache_dtypes, SPARSE_FP8]

    @staticmethod
    def get_impl_cls() -> type[Latent]:
        return ListedLatent

    @staticmethod
    def get_builder_cls() -> type[AbsorbingBuilder]:
        return AbsorbingBuilder

    @classmethod
    def is_sparse(cls) -> bool:
        return True


class Chooser(_Common):
    """vLLM has one name for a plugin's backend, and a model may need all three of ours.

    For each kind of layer, vLLM validates the backend and then asks for its class's name. So this
    one answers with the name of the class that it has just validated.
    """

    _chosen: ClassVar[type[_Common]] = Backend

    @classmethod
    def validate_configuration(
        cls, *, use_mla: bool, use_sparse: bool, **needs: object
    ) -> list[str]:
        cls._chosen = (
            Backend if not use_mla else ListedLatentBackend if use_sparse else LatentBackend
        )
        reasons: list[str] = cls._chosen.validate_configuration(
            use_mla=use_mla, use_sparse=use_sparse, **needs
        )
        return reasons

    @classmethod
    def full_cls_name(cls) -> tuple[str, str]:
        return __name__, cls._chosen.__name__
