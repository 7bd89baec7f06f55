"""Estimates of a run's memory, from a model's configuration."""

import copy
import ctypes
import math
import platform
from typing import Any

import psutil
import torch
import transformers
from accelerate import PartialState

Row = dict[str, Any]


def memory_size() -> int:
    """Of the device, or what this process may use."""
    if PartialState().device.type == "cuda":
        return torch.cuda.get_device_properties(PartialState().device).total_memory
    cap = psutil.Process().rlimit(psutil.RLIMIT_AS)[0] if hasattr(psutil, "RLIMIT_AS") else -1
    return min(psutil.virtual_memory().total, cap) if cap > 0 else psutil.virtual_memory().total


def return_freed_memory() -> None:
    """To the kernel. During a run, glibc is told to keep it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def most_episodes(config: Any, response_length: int, length: int) -> int:
    """That can be held at once: their hidden states, and their tokens as lists and tensors."""
    return memory_size() // (4 * response_length * getattr(config, "hidden_size", 0) + 100 * length + 2000)


def weight_bytes(config: Any, settings: Row) -> float:
    """The base model, its trained copies, and one set of gradients with Adam's two moments."""
    with torch.device("meta"):
        count = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    blocks = getattr(config, "num_hidden_layers", 1)
    share = 0.03 if settings["lora_rank"] else (settings["trainable_layers"] or blocks) / blocks
    critics = bool(settings.get("separate_critic") or settings.get("critic_from_reward"))
    loaded = sum(bool(settings.get(name)) for name in ("base_model", "reference_model", "reward", "judge"))
    return 4 * count * (loaded + share * (1 + 4 * (1 + critics)))


def row_bytes(config: Any, settings: Row, length: int) -> float:
    """For each row of a micro-batch: the larger of training's activations and sampling's cache, in fp32."""
    width, blocks = config.hidden_size, config.num_hidden_layers
    heads = getattr(config, "num_attention_heads", 1)
    head_size = getattr(config, "head_dim", None) or width // heads
    inner = getattr(config, "intermediate_size", None) or 4 * width
    inner *= getattr(config, "num_experts_per_tok", None) or 1
    per_token = 6 * width + 8 * heads * head_size + (3 if config.model_type == "gpt2" else 4) * inner + length
    critics = bool(settings.get("separate_critic") or settings.get("critic_from_reward"))
    activations = length * (settings["trainable_layers"] or blocks) * per_token * (1 + critics)
    distributions = 5 * settings["response_length"] * config.vocab_size
    cache = 8 * length * (blocks + 1) * 2 * (getattr(config, "num_key_value_heads", None) or heads) * head_size
    return 4 * max(activations + distributions, cache + 8 * length * 4 * inner)


def rows_that_fit(config: Any, settings: Row, length: int, memory: int) -> int:
    """A power of two, within 85% of `memory`. More than 256 tokens for each GiB would gain no speed."""
    room = 0.85 * memory - weight_bytes(config, settings)
    rows = min(room / row_bytes(config, settings, length), math.sqrt(2) * memory / 2**22 / length)
    return 2 ** math.floor(math.log2(max(rows, 1)))


def rows_on_a_cpu(config: Any, settings: Row) -> int | None:
    """Fewer than the script's own default, where their distributions would pass 64 MiB and fragment the heap."""
    usual = 2 ** round(math.log2(max(1, 512 / (settings["query_length"] + settings["response_length"]))))
    most = 2 ** math.floor(math.log2(max(1, 2**24 / (settings["response_length"] * config.vocab_size))))
    return most if most < usual else None
