"""How many rows fit in one forward pass."""

import math
from typing import Any

import torch


def weight_bytes(model: Any) -> int:
    """At worst: three loaded models, and a policy and a critic that each have gradients and Adam's two moments."""
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    return 4 * (3 * model.num_parameters() + 8 * trained)


def row_bytes(model: Any, query_length: int, response_length: int) -> int:
    """For each row of a micro-batch: the larger of training's activations and sampling's cache, in fp32."""
    config = model.config.get_text_config()
    length = query_length + response_length
    width = config.hidden_size
    heads = getattr(config, "num_attention_heads", 1)
    head_size = getattr(config, "head_dim", None) or width // heads
    inner = getattr(config, "intermediate_size", None) or 4 * width
    inner *= getattr(config, "num_experts_per_tok", None) or 1
    per_token = 6 * width + 8 * heads * head_size + 4 * inner + length
    activations = 2 * length * config.num_hidden_layers * per_token  # a policy's and a separate critic's
    distributions = 5 * response_length * config.vocab_size
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    cache = 8 * length * (config.num_hidden_layers + 1) * 2 * key_heads * head_size
    return 4 * max(activations + distributions, cache + 8 * length * 4 * inner)


def rows_on_a_gpu(model: Any, query_length: int, response_length: int, memory: int) -> int:
    """A power of two, within 85% of `memory`. More than 256 tokens for each GiB would gain no speed."""
    rows = (0.85 * memory - weight_bytes(model)) / row_bytes(model, query_length, response_length)
    enough = math.sqrt(2) * memory / 2**22 / (query_length + response_length)
    return 2 ** math.floor(math.log2(max(min(rows, enough), 1)))


def rows_that_fit(model: Any, query_length: int, response_length: int) -> int:
    """A power of two, so that it divides the usual batch sizes."""
    if model.device.type == "cuda":
        memory = torch.cuda.get_device_properties(model.device).total_memory
        return rows_on_a_gpu(model, query_length, response_length, memory)
    # On a CPU, distributions of over 64 MiB would fragment the heap.
    usual = 2 ** round(math.log2(max(1, 512 / (query_length + response_length))))
    most = 2 ** math.floor(math.log2(max(1, 2**24 / (response_length * model.config.get_text_config().vocab_size))))
    return min(most, usual)
