"""A cache of keys and values that is allocated once. transformers' own copies itself for every token."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import DynamicLayer


class ReservedLayer(DynamicLayer):
    def __init__(self, layer: Any, length: int) -> None:
        vars(self).update(vars(layer))
        self.stores = [x.new_empty(*x.shape[:2], length, x.shape[3]) for x in (layer.keys, layer.values)]
        self.filled = 0
        self.update(layer.keys, layer.values)

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start, self.filled = self.filled, self.filled + key_states.shape[2]
        if (missing := self.filled - self.stores[0].shape[2]) > 0:  # another decode loop than the script's
            self.stores = [F.pad(store, (0, 0, 0, missing)) for store in self.stores]
        for store, states in zip(self.stores, (key_states, value_states), strict=True):
            store[:, :, start : self.filled] = states
        self.keys, self.values = (store[:, :, : self.filled] for store in self.stores)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.stores = [store[beam_idx] for store in self.stores]
        self.keys, self.values = (store[:, :, : self.filled] for store in self.stores)


def reserve(cache: Any, length: int) -> None:
    """Make room for `length` tokens in each plain layer of a cache."""
    for place, layer in enumerate(getattr(cache, "layers", ())):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            cache.layers[place] = ReservedLayer(layer, length)
