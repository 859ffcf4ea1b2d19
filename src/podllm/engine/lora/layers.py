"""Whether an adapter's weights fit the model, going by their names and shapes."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

Shapes = Mapping[str, Sequence[int]]


def read_shapes(weights: Path) -> Shapes:
    if weights.suffix == ".safetensors":
        with safe_open(weights, "pt") as file:
            return {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    tensors = torch.load(weights, map_location="meta", weights_only=True)
    return {key: tensor.shape for key, tensor in tensors.items()}


def no_matching_layers_message(layer: str) -> str:
    return (
        "would do nothing: none of its weights fits a layer of this model. "
        f"They are for layers such as {layer}."
    )


class Layers:
    """The model as PEFT saw it, built with no memory behind it, under the names that vLLM uses."""

    def __init__(self, model: Any) -> None:
        import transformers

        model_class, _ = model.registry.resolve_model_cls(model.architectures, model)
        mapper = getattr(model_class, "hf_to_vllm_mapper", None)
        self._mapper = mapper and mapper.get_rename_mapper()
        self._optional_prefix = "model." if model.runner_type == "pooling" else ""
        config = transformers.AutoConfig.from_pretrained(
            model.hf_config_path or model.model, trust_remote_code=False
        )
        with torch.device("meta"):
            built = getattr(transformers, config.architectures[0])(config)
        self._modules = {
            self._parse(f"{name}.lora_A.weight")[0]: module
            for name, module in built.named_modules()
        }
        self._kinds = set(map(_without_numbers, self._modules))
        # Transformers has renamed the layers of multimodal models, so their names prove less.
        self._trusts_names = not model.is_multimodal_model

    def misfit(self, shapes: Shapes) -> str | None:
        """What is surely wrong with an adapter. It completes "The adapter ..."."""
        for name, is_input, shape in self._weights(shapes):
            module = self._modules.get(name)
            if module is None and _without_numbers(name) in self._kinds:
                return f"is for another model: this one has no {name}."
            # An adapter may have a larger vocabulary, or a head of its own.
            if isinstance(module, torch.nn.Linear) and re.search(r"\.\d+\.", name):
                side, size = (1, module.in_features) if is_input else (0, module.out_features)
                if shape[side] != size:
                    return (
                        f"is for another model: its {name} has a width of {shape[side]}, "
                        f"and this model's has {size}."
                    )
        return self.no_match(shapes) if self._trusts_names else None

    def no_match(self, shapes: Shapes) -> str | None:
        names = [name for name, _, _ in self._weights(shapes)]
        return (
            no_matching_layers_message(names[0])
            if names and self._modules.keys().isdisjoint(names)
            else None
        )

    def _weights(self, shapes: Shapes) -> list[tuple[str, bool, Sequence[int]]]:
        return [(*self._parse(key), shape) for key, shape in shapes.items() if ".lora_" in key]

    def _parse(self, key: str) -> tuple[str, bool]:
        """The layer that a weight is for, and whether it is the half on the input's side."""
        from vllm.lora.utils import parse_fine_tuned_lora_name

        name, is_input = parse_fine_tuned_lora_name(key, self._mapper)
        # Transformers holds all of a layer's experts in one module.
        name = re.sub(r"(?<=\.experts)\..*", "", name)
        return name.removeprefix(self._optional_prefix), is_input


def _without_numbers(name: str) -> str:
    return re.sub(r"\.\d+\.", ".N.", name)
