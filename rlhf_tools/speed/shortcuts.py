"""Ways to skip work inside a transformer's own forward pass, for any family that a probe finds them right for.

The trunk: the frozen blocks run once for a batch, however many models and epochs read it.
Shared starts: rows that start alike, as a label's responses do, read their start once, through the model's cache.
Unread states: on a CPU, the MLPs leave out the tokens that `unread.py` names.
A ready mask: a decode step gets its mask in the final form, which spares a GPU one wait for each token.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicLayer

from rlhf_tools.files import Row
from rlhf_tools.speed import unread
from rlhf_tools.speed.caches import is_plain, reserve
from rlhf_tools.speed.trunks import TRUNKS, frozen_depth, keys_of, owner_of, skipping

BY_ROW = ("input_ids", "attention_mask", "position_ids")


def shared_start(ids: Tensor, mask: Tensor) -> int:
    """The width at which reading equal starts once saves most tokens. 0 if that is under a tenth of them."""
    ids = ids.masked_fill(mask == 0, -1)[:, :-1]
    is_shared = (ids[1:] == ids[:-1]).cumprod(1)  # with the row above, up to each column
    saved = (is_shared * mask[1:, :-1].cumsum(1)).sum(0).tolist()
    return saved.index(max(saved)) + 1 if 10 * max(saved, default=0) >= mask.numel() else 0


def distinct_starts(options: Row, width: int) -> tuple[Row, Tensor]:
    """The options for the first `width` tokens of each run of rows that agree on them, and each row's run."""
    ids = options["input_ids"].masked_fill(options["attention_mask"] == 0, -1)
    _, source, counts = ids[:, :width].unique_consecutive(dim=0, return_inverse=True, return_counts=True)
    firsts = counts.cumsum(0) - counts
    return options | {name: options[name][firsts, :width] for name in BY_ROW} | {"use_cache": True}, source


class Shortcuts:
    """Takes the place of a transformer's `forward`, and calls it. A deep copy of the model gets its own."""

    def __init__(self, model: Any, blocks: nn.ModuleList) -> None:
        self.model = model
        self.blocks = blocks
        self.mlps = unread.mlps_of(blocks) if model.device.type == "cpu" else []
        self.usable: set[str] = set()  # the names of those that the probe has found right
        self.last = 0  # how many states at the end of a row the caller will read; 0 is all

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self.model).forward.__get__(self.model))

    def plainly(self, options: Row) -> Any:
        return type(self.model).forward(self.model, **options)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        last = self.last
        self.last = 0
        if len(arguments) > 1:
            return type(self.model).forward(self.model, *arguments, **options)
        if arguments:
            options["input_ids"] = arguments[0]
        if not self.is_usual(options):
            return self.plainly(options)
        if options.get("cache") is not None:
            return self.decoding(options)
        if not self.is_undisturbed():
            return self.plainly(options)
        if options.get("use_cache"):
            return self.reading_prompts(options)
        return self.scoring(options, last)

    def is_usual(self, options: Row) -> bool:
        """Whether the call is one of a script's: tokens, their mask and positions, and no wish for inner states."""
        given = {name for name, value in options.items() if value is not None}
        is_known = set(BY_ROW) <= given <= {*BY_ROW, "use_cache", "return_dict", "cache"}
        return is_known and options["attention_mask"].ndim == 2

    def is_undisturbed(self) -> bool:
        """Hooks must see every row, and dropout must draw for each, as they would without a shortcut."""
        for layer in self.model.modules():
            hooks = layer._forward_hooks | layer._forward_pre_hooks | layer._backward_hooks
            is_wrapped = layer is not self.model and "forward" in vars(layer)
            if hooks or is_wrapped:
                return False
        return not self.model.training

    def scoring(self, options: Row, last: int) -> Any:
        """A pass over whole rows."""
        mask = options["attention_mask"]
        depth = frozen_depth(self.model, self.blocks)
        if depth and "trunk" in self.usable:
            keys = keys_of(owner_of(self.model, self.blocks, depth), options["input_ids"], mask)
            trunk = TRUNKS.find(keys, mask)
            if trunk is not None:
                with self.leaving_out(mask, last), skipping(self.blocks, depth, trunk):
                    return self.plainly(options)
            if not torch.is_grad_enabled():
                with self.leaving_out(mask, last):
                    output, trunk = self.recording(options, depth)
                TRUNKS.keep(keys, trunk, mask)
                return output
        width = shared_start(options["input_ids"], mask)
        if width and "starts" in self.usable:
            return self.sharing_starts(options, width)
        with self.leaving_out(mask, last):
            return self.plainly(options)

    def leaving_out(self, mask: Tensor, last: int) -> Any:
        applies = "unread" in self.usable and self.mlps == unread.mlps_of(self.blocks)
        return unread.left_out(self.mlps if applies else [], mask, last)

    def recording(self, options: Row, depth: int) -> tuple[Any, Tensor]:
        states: list[Tensor] = []
        with self.blocks[depth - 1].register_forward_hook(lambda _, __, output: states.append(output)):
            return self.plainly(options), states[0]

    def sharing_starts(self, options: Row, width: int) -> Any:
        starts, source = distinct_starts(options, width)
        start = self.plainly(starts)
        cache = start["cache"]
        if not all(isinstance(layer, DynamicLayer) for layer in cache.layers):
            raise TypeError("its cache holds more than keys and values")
        cache.reorder_cache(source)
        rest = {name: options[name][:, width:] for name in ("input_ids", "position_ids")}
        output = self.plainly(options | rest | {"use_cache": True, "cache": cache})
        output["last_hidden_state"] = torch.cat([start.last_hidden_state[source], output.last_hidden_state], 1)
        return output

    def reading_prompts(self, options: Row) -> Any:
        """The first pass of sampling."""
        TRUNKS.clear()
        if "starts" not in self.usable or torch.is_grad_enabled():
            return self.plainly(options)
        starts, source = distinct_starts(options, options["input_ids"].shape[1])
        output = self.plainly(starts)
        if len(starts["input_ids"]) < len(source):
            output["cache"].reorder_cache(source)
            output["last_hidden_state"] = output.last_hidden_state[source]
        reserve(output["cache"])
        return output

    def decoding(self, options: Row) -> Any:
        if "mask" in self.usable and options["input_ids"].shape[1] == 1:
            return self.with_ready_mask(options)
        return self.plainly(options)

    def with_ready_mask(self, options: Row) -> Any:
        if not is_plain(options["cache"]):
            return self.plainly(options)
        return self.plainly(options | {"attention_mask": options["attention_mask"].bool()[:, None, None]})


def note_what_is_read(model: Any, _: Any, options: Row) -> None:
    """A language model's head reads only the last `logits_to_keep` states of its transformer."""
    shortcuts = model.base_model.forward
    if isinstance(shortcuts, Shortcuts) and isinstance(options.get("logits_to_keep"), int):
        shortcuts.last = options["logits_to_keep"]
