"""LoRA, and peft adapters as inputs."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.utils import cached_file, find_adapter_config_file

from rlhf_tools.errors import UserError, blame
from rlhf_tools.extras.records import located
from rlhf_tools.output import atomic


def adapter_base(name: str) -> str | None:
    """The model that `name` builds on, if it is a peft adapter with no full weights beside it."""
    path = find_adapter_config_file(name)
    if path is None or Path(name, "config.json").exists():
        return None
    return json.loads(Path(path).read_bytes())["base_model_name_or_path"]


def home_of(name: str, file: str) -> str:
    """The model that has this file: `name`, or one that it builds on."""
    base = adapter_base(name)
    has_it = file != "config.json" and cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    return name if base is None or has_it else home_of(base, file)


def load_without_adapter(kind: Any, name: str, **options: Any) -> tuple[Any, dict[str, Any]]:
    if base := adapter_base(name):
        is_adapter = find_adapter_config_file(base)
        return load_merged(kind, base, **options) if is_adapter else kind.from_pretrained(base, **options)
    with tempfile.TemporaryDirectory() as folder:  # or transformers would load the adapter too, in its own way
        for path in Path(name).resolve().iterdir():
            if not path.name.startswith("adapter_"):
                Path(folder, path.name).symlink_to(path)
        return kind.from_pretrained(folder, **options)


def vocabulary_size(model: Any, weights: dict[str, Tensor]) -> int | None:
    """That of the adapter's own embeddings, if it has any."""
    name = next(name for name, layer in model.named_modules() if layer is model.get_input_embeddings())
    sizes = [len(weight) for key, weight in weights.items() if f".{name}." in key and key.endswith(".weight")]
    return max(sizes, default=None)


def load_merged(kind: Any, name: str, config: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
    """As `kind.from_pretrained` with output_loading_info, for the model that an adapter makes of its base."""
    weights = load_file(str(cached_file(name, "adapter_model.safetensors")))  # peft would also take a pickle
    for key, weight in weights.items():
        if key.endswith((".score.weight", ".classifier.weight", ".classifier.out_proj.weight")):
            config.num_labels = len(weight)
    model, info = load_without_adapter(kind, name, config=config, **options)
    size = len(model.get_input_embeddings().weight)
    if (own_size := vocabulary_size(model, weights)) not in (None, size):
        model.resize_token_embeddings(own_size, mean_resizing=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        home_of(name, "tokenizer_config.json"), trust_remote_code=False
    )
    if len(tokenizer) > (own_size or size):
        raise UserError(f"its tokenizer has {len(tokenizer)} tokens, but it has embeddings for only {own_size or size}")
    held = {key.removeprefix("base_model.model.") for key in weights}
    info["missing_keys"] = set(info["missing_keys"]) - held
    merged = peft.PeftModel.from_pretrained(model, name).merge_and_unload()
    vars(merged).pop("peft_config", None)
    return merged.requires_grad_(True), info


def add_lora(model: Any, settings: dict[str, Any], generator: np.random.Generator) -> Any:
    """Adapters on every linear layer of the trainable blocks. They start at zero, so the model computes as before."""
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    blocks: Any = next((x for x in model.modules() if isinstance(x, nn.ModuleList) and len(x) == count), [])
    trained = nn.ModuleList(list(blocks)[-(settings["trainable_layers"] or 0) :])
    layers = {layer for layer in trained.modules() if isinstance(layer, nn.Linear | Conv1D)}
    config = peft.LoraConfig(
        task_type="CAUSAL_LM" if model.can_generate() else None,
        r=settings["lora_rank"],
        lora_alpha=settings["lora_alpha"],
        target_modules=[name for name, layer in model.named_modules() if layer in layers],
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers),
    )
    torch.manual_seed(int(generator.integers(2**63)))
    with blame("--lora-rank cannot adapt it"):
        return unwrapped(peft.get_peft_model(model, config)).eval()


def unwrapped(model: Any) -> Any:
    """The transformers model inside a PeftModel. The adapters are layers of that model, so they stay."""
    return model.get_base_model() if isinstance(model, peft.PeftModel) else model


def merge(twin: Any, keep_their_effect: bool = True) -> Any:
    """Turn a copy of a model into a plain one on the CPU, with its adapters added to its weights."""
    twin = unwrapped(twin).cpu()
    for name, layer in list(twin.named_modules()):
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


def save(twin: Any, base_model: str, path: Path) -> None:
    """The adapter of a copy of a model. If its base was itself an adapter, that base is saved too, as a plain model."""
    twin = unwrapped(twin)
    ((name, config),) = twin.peft_config.items()
    weights = peft.get_peft_model_state_dict(twin, adapter_name=name, save_embedding_layers=False)
    named = {f"base_model.model.{key}": weight.cpu().contiguous() for key, weight in weights.items()}
    with atomic(path) as partial:
        if find_adapter_config_file(base_model):
            merge(twin, keep_their_effect=False).save_pretrained(partial / "base_model")
            base_model = str(path.resolve() / "base_model")
        replace(config, base_model_name_or_path=located(base_model)).save_pretrained(partial)
        save_file(named, partial / "adapter_model.safetensors", {"format": "pt"})
