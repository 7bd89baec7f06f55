"""Caches of keys and values that are written in place. transformers' own copies itself for every token."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import DynamicLayer

SPARE_TOKENS = 24  # room that is added at a time


class ReservedLayer(DynamicLayer):
    """Has room for the next tokens."""

    def __init__(self, layer: Any) -> None:
        vars(self).update(vars(layer))
        self.stores = [layer.keys, layer.values]
        self.filled = layer.keys.shape[2]

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.filled
        self.filled += key_states.shape[2]
        if self.filled > self.stores[0].shape[2]:
            self.stores = [F.pad(store, (0, 0, 0, max(SPARE_TOKENS, self.filled - start))) for store in self.stores]
        for store, states in zip(self.stores, (key_states, value_states), strict=True):
            store[:, :, start : self.filled] = states
        self.keys, self.values = (store[:, :, : self.filled] for store in self.stores)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.stores = [store[beam_idx] for store in self.stores]
        self.keys, self.values = (store[:, :, : self.filled] for store in self.stores)


class FixedLayer(DynamicLayer):
    """Never changes its shape, as a compiled step needs.

    The new token always has the last slot. It is also written to the slot `place`, where later steps will find it.
    """

    keys: Tensor
    values: Tensor

    def __init__(self, layer: Any, length: int, place: Tensor) -> None:
        vars(self).update(vars(layer))
        self.keys, self.values = (F.pad(x, (0, 0, 0, length - x.shape[2])) for x in (layer.keys, layer.values))
        self.place = place

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        slots = torch.cat([self.place, torch.full_like(self.place, self.get_seq_length())])
        for store, states in (self.keys, key_states), (self.values, value_states):
            store.index_copy_(2, slots, states.to(store.dtype).expand(-1, -1, 2, -1))
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self.keys.shape[2] - 1


def is_plain(cache: Any) -> bool:
    """Whether every layer attends to all earlier tokens, and holds only their keys and values."""
    kinds = {type(layer) for layer in getattr(cache, "layers", [None])}
    return kinds <= {DynamicLayer, ReservedLayer, FixedLayer}


def reserve(cache: Any) -> None:
    for place, layer in enumerate(cache.layers):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            cache.layers[place] = ReservedLayer(layer)
