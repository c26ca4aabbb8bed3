"""Makes `from_pretrained` keep a checkpoint's quantised experts as they are stored."""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, modeling_utils
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

import raddle
from raddle._native import Error
from raddle.hf._experts import weight_names
from raddle.hf._layouts import Layout, layout_of

_E4M3 = torch.float8_e4m3fn


class _Config(QuantizationConfigMixin):  # type: ignore[misc]
    """The checkpoint's own entries. The library's classes for them would demand other packages."""

    def __init__(self, entries: Mapping[str, object]) -> None:
        for name, value in entries.items():
            setattr(self, name, value)


def _set(module: nn.Module, name: str, value: torch.Tensor) -> None:
    module.register_parameter(name, nn.Parameter(value, requires_grad=False))


def _expect(module: nn.Module, name: str, dtype: torch.dtype, *shape: int) -> None:
    _set(module, name, torch.empty(shape, dtype=dtype, device="meta"))


def _was_loaded(parameter: torch.Tensor) -> bool:
    return getattr(parameter, "_is_hf_initialized", False)


def _refuse_other_code(module: nn.Module, _: object) -> None:
    chosen = getattr(module.config, "_experts_implementation", None)
    if chosen != "raddle":
        raise Error(f"these experts were loaded as codes for Raddle, which {chosen!r} cannot read")


class _Quantizer(HfQuantizer):  # type: ignore[misc]
    """Experts keep their codes and scales. Other quantised layers are widened after loading."""

    def __init__(self, entries: Mapping[str, object], layout: Layout) -> None:
        super().__init__(_Config(entries), pre_quantized=True)
        self._layout = layout
        self._experts: list[str] = []
        self._linears: list[str] = []
        # With this, the library stacks the experts' scales as it does their weights.
        self.serialized_names = {"weight": ["weight", "weight" + layout.scales]}

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True

    def is_serializable(self) -> bool:
        """An FP8 checkpoint's linear layers no longer have their codes."""
        return self._layout.format == "e2m1"

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **_: object) -> None:
        layout, head = self._layout, model.get_output_embeddings()
        for name, module in model.named_modules():
            if layout.is_plain(name):
                continue
            if isinstance(module, nn.Linear):
                if layout.format == "e4m3" and (module is not head or layout.plain):
                    # The weight keeps its type, which holds every code exactly.
                    shape = layout.scales_of(*module.weight.shape)
                    _expect(module, "weight" + layout.scales, torch.float32, *shape)
                    self._linears.append(name)
            elif name.endswith(".experts") and list(module.parameters(recurse=False)):
                # A list of plain modules may name each expert's layers.
                if layout.is_plain(f"{name}.0.down_proj"):
                    continue
                self._expect_codes(module)
                self._experts.append(name)

    def _expect_codes(self, module: nn.Module) -> None:
        layout = self._layout
        if getattr(module, "is_transposed", None) is not (layout.format == "e2m1"):
            raise Error(f"raddle.hf cannot load {type(module).__name__} from {layout.format} codes")
        for name in weight_names(bool(module.has_gate)):
            experts, rows, columns = module.get_parameter(name).shape
            delattr(module, name)
            if layout.format == "e2m1":
                shape = experts, *layout.scales_of(columns, rows)
                _expect(module, name + layout.codes, torch.uint8, *shape, 16)
                _expect(module, name + layout.scales, torch.uint8, *shape)
            else:
                parts = 2 if name == "gate_up_proj" else 1
                height, width = layout.scales_of(rows // parts, columns)
                _expect(module, name, _E4M3, experts, rows, columns)
                _expect(module, name + layout.scales, torch.float32, experts, parts * height, width)
        # The model's code for random weights looks for those that are gone.
        vars(module).update(_raddle_layout=layout, _is_hf_initialized=True)
        module.register_forward_pre_hook(_refuse_other_code)

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **_: object) -> None:
        for name in (*self._experts, *self._linears):
            if any(x.is_meta for x in model.get_submodule(name).parameters()):
                raise Error(
                    f"{name} is offloaded, which raddle.hf cannot do with quantised weights"
                )
        for name in self._experts:
            module = model.get_submodule(name)
            for own, x in list(module.named_parameters()):
                if not _was_loaded(x):
                    raise Error(f"the checkpoint has nothing for {name}.{own}")
                # As bytes, the codes are left alone by `model.to(dtype)`.
                _set(module, own, x.view(torch.uint8) if x.dtype == _E4M3 else x)
        for name in self._linears:
            self._widen(name, model.get_submodule(name), model.config.dtype)

    def _widen(self, name: str, layer: nn.Module, dtype: torch.dtype) -> None:
        label = "weight" + self._layout.scales
        weight, scales = layer.get_parameter("weight").detach(), layer.get_parameter(label)
        delattr(layer, label)
        codes = weight.to(_E4M3)
        if _was_loaded(scales):
            view = self._layout.view(codes, scales.detach())
            dtype = dtype if weight.dtype == _E4M3 else weight.dtype
            _set(layer, "weight", raddle.dequantize(view, dtype))
        elif torch.equal(codes.float(), weight.float()) and weight.float().any():
            raise Error(f"the checkpoint has FP8 codes for {name}, but no {label}")


def keep_stored_experts() -> None:
    """The library picks a quantizer by the checkpoint alone, and has no hook for another."""
    pick: Callable[..., tuple[object, ...]] = modeling_utils.get_hf_quantizer
    if hasattr(pick, "knows_raddle"):
        return

    @functools.wraps(pick)
    def pick_for_raddle(
        config: PreTrainedConfig, asked: object, device_map: object, *more: object, **named: object
    ) -> tuple[object, ...]:
        text = config.get_text_config()
        entries = getattr(config, "quantization_config", getattr(text, "quantization_config", None))
        entries = entries.to_dict() if isinstance(entries, _Config) else entries
        ours = asked is None and getattr(text, "_experts_implementation", None) == "raddle"
        if ours and isinstance(entries, Mapping) and (layout := layout_of(entries)):
            return _Quantizer(entries, layout), config, device_map
        return pick(config, asked, device_map, *more, **named)

    vars(pick_for_raddle)["knows_raddle"] = True
    modeling_utils.get_hf_quantizer = pick_for_raddle
