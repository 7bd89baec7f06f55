"""LoRA: adding adapters to a model, and saving a model that has them."""

import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import save_file
from torch import nn
from transformers.pytorch_utils import Conv1D

from rlhf_tools.errors import at


def add_lora(model: Any, rank: int, alpha: float, seed: int) -> None:
    """Adapters on every linear layer of the trainable blocks. They start at zero, so the model computes as before."""
    depth = model.config.get_text_config().num_hidden_layers
    blocks = next(part for part in model.modules() if isinstance(part, nn.ModuleList) and len(part) == depth)
    layers = {part for part in blocks.modules() if isinstance(part, nn.Linear | Conv1D) and part.weight.requires_grad}
    config = peft.LoraConfig(
        task_type="CAUSAL_LM" if model.can_generate() else None,
        r=rank,
        lora_alpha=alpha,  # type: ignore[arg-type]
        target_modules=[name for name, layer in model.named_modules() if layer in layers],
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers),
    )
    torch.manual_seed(seed)
    with at("--lora-rank cannot adapt it"):
        peft.get_peft_model(model, config).eval()


def without_adapters(twin: Any, keep_their_effect: bool) -> Any:
    """In place, and on the CPU, where a second copy of the weights has room."""
    for name, layer in list(twin.cpu().named_modules()):
        if hasattr(layer, "unload_and_optionally_merge_module"):  # such as a layer in peft's modules_to_save
            twin.set_submodule(name, layer.unload_and_optionally_merge_module(keep_their_effect, True, None))
        elif hasattr(layer, "get_base_layer"):
            if keep_their_effect:
                for weight in layer.get_base_layer().parameters():
                    weight.data = weight.data.clone()  # peft merges in place, and the other models share this memory
                layer.merge()
            twin.set_submodule(name, layer.get_base_layer())
    for trace in "peft_config", "_hf_peft_config_loaded":
        vars(twin).pop(trace, None)
    return twin


def save_adapter(twin: Any, path: Path) -> None:
    """If its base was itself an adapter, that base is saved too, as a plain model."""
    ((name, config),) = twin.peft_config.items()
    weights = peft.get_peft_model_state_dict(twin, adapter_name=name, save_embedding_layers=False)
    base = os.path.abspath(twin.name_or_path) if os.path.exists(twin.name_or_path) else twin.name_or_path
    shutil.rmtree(path, ignore_errors=True)
    if getattr(twin, "is_merged_adapter", False):
        base = str(path.resolve() / "base_model")
        layers = {name: layer for name, layer in twin.named_modules() if hasattr(layer, "get_base_layer")}
        for layer_name, layer in layers.items():
            twin.set_submodule(layer_name, layer.get_base_layer())
        twin.save_pretrained(base)
        for layer_name, layer in layers.items():
            twin.set_submodule(layer_name, layer)
    replace(config, base_model_name_or_path=base).save_pretrained(path)
    named = {f"base_model.model.{key}": weight.cpu().contiguous() for key, weight in weights.items()}
    save_file(named, path / "adapter_model.safetensors", {"format": "pt"})


def merge(twin: Any, path: Path) -> Any:
    """Turn a copy of a model into a plain one, to be saved as `path`. Beside a run's policy/, adapter/ is saved."""
    if isinstance(twin, peft.PeftModel):
        twin = twin.get_base_model()  # the adapters are layers of that model, so they stay
    if path.name == "policy" and path.with_name("args.json").exists():
        save_adapter(twin, path.with_name("adapter"))
    return without_adapters(twin, keep_their_effect=True)
