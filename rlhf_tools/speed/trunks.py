"""The trunk is what the frozen lower blocks give. Policy, reference and reward model share it for a batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

MOST_CPU_BYTES = 2**27  # what does not fit is computed again instead


class Skipped(nn.Module):
    """Stands in for a block during one pass."""

    def __init__(self, block: nn.Module, output: Tensor) -> None:
        super().__init__()
        vars(self).update({name: value for name, value in vars(block).items() if not name.startswith("_")})
        self.output = output

    def forward(self, *_: Any, **__: Any) -> Tensor:
        return self.output


@contextmanager
def skipping(blocks: nn.ModuleList, count: int, output: Tensor) -> Iterator[None]:
    originals = list(blocks)[:count]
    try:
        for place, block in enumerate(originals):
            blocks[place] = Skipped(block, output)
        yield
    finally:
        for place, block in enumerate(originals):
            blocks[place] = block


def frozen_depth(model: nn.Module, blocks: nn.ModuleList) -> int:
    """How many blocks lie below the first that trains. 0 if a weight outside the blocks trains too."""
    trained = {weight for weight in model.parameters() if weight.requires_grad}
    if not trained <= set(blocks.parameters()):
        return 0
    return next((place for place, block in enumerate(blocks) if not trained.isdisjoint(block.parameters())), 0)


def owner_of(model: Any, blocks: nn.ModuleList, depth: int) -> int:
    """The same number for all models whose frozen part lies in the same memory."""
    weights = [*model.get_input_embeddings().parameters(), *blocks[:depth].parameters()]
    precision = torch.is_autocast_enabled(model.device.type)
    return hash((precision, *((weight.data_ptr(), weight._version) for weight in weights)))


def keys_of(owner: int, ids: Tensor, mask: Tensor) -> list[tuple[int, ...]]:
    """A row's states depend on its tokens, and not on its padding."""
    rows = ids.masked_fill(mask == 0, -1).tolist()
    return [(owner, *(token for token in row if token >= 0)) for row in rows]


class Trunks:
    """Those of the current batch, by row. Sampling the next batch clears them."""

    def __init__(self) -> None:
        self.rows: dict[tuple[int, ...], Tensor] = {}
        self.size = 0

    def clear(self) -> None:
        self.rows = {}
        self.size = 0

    def keep(self, keys: list[tuple[int, ...]], states: Tensor, mask: Tensor) -> None:
        """Each also serves its row without the last token, which is what predicts a response."""
        room = torch.cuda.mem_get_info()[1] // 16 if states.is_cuda else MOST_CPU_BYTES
        self.size += states.nbytes
        if self.size <= room:
            for key, row in zip(keys, states[mask.bool()].split([len(key) - 1 for key in keys]), strict=True):
                self.rows[key] = row
                self.rows.setdefault(key[:-1], row[:-1])

    def find(self, keys: list[tuple[int, ...]], mask: Tensor) -> Tensor | None:
        """(B, T, H) if all the rows are here."""
        if not all(key in self.rows for key in keys):
            return None
        states = torch.cat([self.rows[key] for key in keys])
        return states.new_zeros(*mask.shape, states.shape[1]).masked_scatter(mask.bool()[..., None], states)


TRUNKS = Trunks()
