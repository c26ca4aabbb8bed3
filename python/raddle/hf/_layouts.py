"""The layouts in which checkpoints store quantised weights, and those weights as `Quantized`."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import torch

import raddle


class Layout(NamedTuple):
    """A weight `w` of `[...,N,K]` is stored as `w + codes` and `w + scales`."""

    format: str
    block: tuple[int, int] | None
    """None stands for one scale in each row."""
    codes: str
    scales: str
    plain: tuple[str, ...]
    """Patterns for the names of the modules that are not quantised."""

    def is_plain(self, name: str) -> bool:
        return any(re.match(pattern, name) for pattern in self.plain)

    def scales_of(self, rows: int, columns: int) -> tuple[int, int]:
        """The shape of a matrix's scales."""
        height, width = self.block or (1, columns)
        return -(-rows // height), -(-columns // width)

    def view(self, codes: torch.Tensor, scales: torch.Tensor) -> raddle.Quantized[torch.Tensor]:
        codes = codes.flatten(-2) if self.format == "e2m1" else codes
        return raddle.Quantized(codes, scales, format=self.format, block=self.block or ())


def _names(listed: object) -> list[str]:
    return [str(name) for name in listed] if isinstance(listed, list | tuple) else []


def _skipped(config: Mapping[str, object]) -> tuple[str, ...]:
    """Each entry is the start or the end of a module's name, in whole parts. `*` is any part."""
    names = _names(config.get("modules_to_not_convert") or config.get("ignored_layers"))
    parts = [re.escape(name).replace(r"\*", "[^.]*") for name in names]
    return tuple(rf"{part}(\.|$)|.*\.{part}$" for part in parts)


def _block(extents: object) -> tuple[int, int] | None:
    match extents:
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
    return None


def _fine_grained(config: Mapping[str, object]) -> Layout | None:
    block = _block(config.get("weight_block_size", (128, 128)))
    usual = {"activation_scheme": "dynamic", "expert_dtype": "fp8", "fmt": "e4m3"}
    if not block or config.get("modules_to_convert"):
        return None
    if any(config.get(name, value) != value for name, value in usual.items()):
        return None
    return Layout("e4m3", block, "", "_scale_inv", _skipped(config))


def _compressed_tensors(config: Mapping[str, object]) -> Layout | None:
    groups = config.get("config_groups")
    if config.get("format") != "float-quantized" or not isinstance(groups, Mapping):
        return None
    if any(config.get(name) for name in ("kv_cache_scheme", "transform_config")):
        return None
    match list(groups.values()):
        case [{"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8} as w} as group]:
            strategy, block = w.get("strategy"), _block(w.get("block_structure"))
            static = (group.get("input_activations") or {}).get("dynamic") is False
            if not static and strategy == ("block" if block else "channel"):
                plain = [
                    name.removeprefix("re:") if name.startswith("re:") else re.escape(name) + "$"
                    for name in _names(config.get("ignore"))
                ]
                return Layout("e4m3", block, "", "_scale", tuple(plain))
    return None


def layout_of(config: Mapping[str, object]) -> Layout | None:
    """The layout that a checkpoint's `quantization_config` describes, if Raddle reads it."""
    match config.get("quant_method"):
        case "fp8":
            return _fine_grained(config)
        case "compressed-tensors":
            return _compressed_tensors(config)
        case "mxfp4":
            return Layout("e2m1", (1, 32), "_blocks", "_scales", _skipped(config))
    return None
