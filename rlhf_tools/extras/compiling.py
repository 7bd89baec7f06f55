"""--compile: a transformer's decode step with shapes that never change, so that it is one graph."""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import StaticCache

from rlhf_tools.extras.shortcuts import cache_name
from rlhf_tools.output import say

# By model and shape, and for as long as the model lives, because a CUDA graph is tied to the cache's address.
CACHES: "weakref.WeakKeyDictionary[Any, dict[tuple[int, int], StaticCache]]" = weakref.WeakKeyDictionary()


def step(model: Any, options: dict[str, Any]) -> Tensor:
    return type(model).forward(model, **options).last_hidden_state


@functools.cache
def compiled_step() -> Callable[..., Tensor]:
    return torch.compile(step, mode="reduce-overhead", dynamic=False)


class Batch:
    """Takes the place of the cache. Rows that have ended stay in the graph, and their results are dropped."""

    def __init__(self, model: Any, first: Any, cache: StaticCache, longest: int) -> None:
        self.model, self.first, self.cache, self.longest = model, first, cache, longest
        self.count = len(first.last_hidden_state)
        self.live = torch.arange(self.count, device=model.device)

    def reorder_cache(self, rows: Tensor) -> None:
        self.live = self.live[rows]

    def advance(self, options: dict[str, Any]) -> Any:
        mask = options["attention_mask"]
        given = {name: options.get(name) for name in ("input_ids", "position_ids")}
        given["attention_mask"] = F.pad(mask, (0, self.longest - mask.shape[1]))
        whole = {
            name: part.new_ones(self.count, part.shape[1]).index_copy_(0, self.live, part)
            for name, part in given.items()
            if part is not None
        }
        states = compiled_step()(self.model, whole | {"use_cache": True, cache_name(self.model): self.cache})
        self.first["last_hidden_state"] = states[self.live]  # a copy: the graph writes to its output again
        return self.first


@contextmanager
def decoding(model: Any, longest: int) -> Iterator[None]:
    """Within this, `model` reads a prompt as usual, and each later token by the compiled step."""
    if not (cache_name(model) and model._can_compile_fullgraph):
        if model not in CACHES:
            say(f"--compile steps aside, as transformers does not compile a {model.config.model_type} model.")
        CACHES[model] = {}
        yield
        return
    before, name = vars(model).get("forward"), cache_name(model)

    def forward(input_ids: Tensor, **options: Any) -> Any:
        options["input_ids"] = input_ids
        if isinstance(options.get(name), Batch):
            return options[name].advance(options)
        if not options.get("use_cache"):
            return type(model).forward(model, **options)
        cache = CACHES.setdefault(model, {}).setdefault((len(input_ids), longest), StaticCache(model.config, longest))
        cache.reset()
        output = type(model).forward(model, **options | {name: cache})
        output[name] = Batch(model, output, cache, longest)
        return output

    model.forward = forward
    try:
        yield
    finally:
        del model.forward
        if before is not None:
            model.forward = before
