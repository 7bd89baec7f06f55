"""Three ways to skip work inside a transformer's own forward pass, for any family that a probe finds them right for.

The trunk: what the frozen blocks gave in sampling is used again in scoring and training.
Shared queries: rows that start alike, as a label's responses do, read their start once, through the model's cache.
Unread states: on a CPU, the MLPs leave out the tokens that `unread.py` names.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicLayer

from rlhf_tools.extras import unread
from rlhf_tools.extras.caches import reserve
from rlhf_tools.output import say

MOST_CPU_TRUNK_BYTES = 2**27  # a larger trunk is computed again instead
WITH_TRUNK: "list[weakref.ref[Shortcuts]]" = []


class Skipped(nn.Module):
    """Stands in for a block during one pass."""

    def __init__(self, block: nn.Module, output: Tensor | None = None) -> None:
        super().__init__()
        vars(self).update({name: value for name, value in vars(block).items() if not name.startswith("_")})
        self.output = output

    def forward(self, hidden: Tensor, *_: Any, **__: Any) -> Tensor:
        return hidden if self.output is None else self.output.to(hidden.dtype)


@contextmanager
def skipping(blocks: nn.ModuleList, places: range, output: Tensor | None = None) -> Iterator[None]:
    originals = {place: blocks[place] for place in places}
    try:
        for place, block in originals.items():
            blocks[place] = Skipped(block, output)
        yield
    finally:
        for place, block in originals.items():
            blocks[place] = block


def cache_name(model: nn.Module) -> str:
    keywords = inspect.signature(type(model).forward).parameters
    return next((name for name in ("cache", "past_key_values") if name in keywords), "")


def positions_of(mask: Tensor) -> Tensor:
    return (mask.cumsum(1) - 1).clamp(min=0)


class Shortcuts:
    """Takes the place of a transformer's `forward`, and calls it. A deep copy of the model gets its own."""

    def __init__(self, model: Any, blocks: nn.ModuleList, frozen: int) -> None:
        self.model, self.blocks, self.frozen = model, blocks, frozen
        self.cache_name = cache_name(model)
        self.takes_positions = "position_ids" in self.__signature__.parameters
        self.keeps_trunk, self.shares_queries = frozen > 0, True
        self.mlps = unread.mlps_of(blocks) if model.device.type == "cpu" else []
        self.offer: tuple[Tensor | None, int, bool] | None = None
        self.latest: Tensor | None = None  # the trunk of the last pass in sampling
        self.longest = 0  # of the episodes that are being sampled
        self.checksum: tuple[Any, int] = (None, 0)
        self.reasons: set[str] = set()

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self.model).forward.__get__(self.model))

    def plainly(self, *arguments: Any, **options: Any) -> Any:
        return type(self.model).forward(self.model, *arguments, **options)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if len(arguments) == 1:
            return self(input_ids=arguments[0], **options)
        ids, mask = options.get("input_ids"), options.get("attention_mask")
        is_sampling = bool(options.get("use_cache")) and not torch.is_grad_enabled()
        if arguments or ids is None or mask is None or mask.ndim != 2 or not (self.offer or is_sampling):
            return self.plainly(*arguments, **options)
        if self.offer is None:
            return self.sampling_pass(options)
        trunk, last, predicting = self.offer
        if trunk is not None and self.trunk_applies() and self.fits(trunk, ids, mask.bool(), predicting):
            with self.reading(mask, last), skipping(self.blocks, range(self.frozen), trunk[:, : ids.shape[1], :-3]):
                return self.plainly(**options)
        if self.groups(options, ids.shape[1] - last):
            return self.sharing_queries(options, ids.shape[1] - last)
        with self.reading(mask, last):
            return self.plainly(**options)

    def reading(self, mask: Tensor, last: int) -> AbstractContextManager[None]:
        """A block that has been wrapped since the probe, as for checkpointing, may run again outside this."""
        is_as_probed = self.mlps == unread.mlps_of(self.blocks) and not any("forward" in vars(x) for x in self.blocks)
        applies = self.mlps and is_as_probed and self.is_undisturbed(self.model)
        return unread.left_out(self.mlps if applies else [], mask, last)

    # Whether they apply

    def steps_aside(self, reason: str) -> None:
        if reason not in self.reasons:
            self.reasons.add(reason)
            say(f"A speed-up steps aside, as {reason}.")

    def is_undisturbed(self, part: nn.Module) -> bool:
        """Hooks must see every row and dropout must draw for each, as they would without a shortcut."""
        for name, layer in part.named_modules():
            if layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks:
                self.steps_aside(f"{name or type(layer).__name__} has a hook")
                return False
        return not self.model.training

    def trunk_applies(self) -> bool:
        if not self.keeps_trunk or not all(map(self.is_undisturbed, list(self.blocks)[: self.frozen])):
            return False
        top = {weight for block in list(self.blocks)[self.frozen :] for weight in block.parameters()}
        for name, weight in self.model.named_parameters():
            if weight.requires_grad and weight not in top:
                self.steps_aside(f"{name}, outside the top blocks, is not frozen")
                return False
        return True

    def trunk_weights(self) -> list[nn.Parameter]:
        weights = list(self.model.parameters())
        first = next(self.blocks[self.frozen].parameters())
        return weights[: next(place for place, weight in enumerate(weights) if weight is first)]

    def owner(self) -> int:
        """The same number for every model whose frozen part has the same weights."""
        weights = self.trunk_weights()
        state = [(weight.data_ptr(), weight._version) for weight in weights]
        if state != self.checksum[0]:
            sums = [(int(x.data.view(torch.int32).sum(dtype=torch.int32)), x.data.sum().item()) for x in weights]
            self.checksum = state, 1 + hash(tuple(sums)) % (2**24 - 1)  # exact in fp32
        return self.checksum[1]

    def labels(self, ids: Tensor, mask: Tensor) -> Tensor:
        """(B, T, 3) what a trunk's state was computed from: its token, its position, and the weights."""
        positions = positions_of(mask)[:, -ids.shape[1] :]
        return torch.stack([ids, positions, torch.full_like(ids, self.owner())], -1).float()

    def fits(self, trunk: Tensor, ids: Tensor, needed: Tensor, predicting: bool) -> bool:
        if len(trunk) != len(ids) or trunk.shape[1] < ids.shape[1]:
            return False
        matches = (trunk[:, : ids.shape[1], -3:] == self.labels(ids, needed)).all(-1)
        if predicting:  # sampling never read an end-of-text token, and nothing is predicted from one
            never_read = trunk[:, : ids.shape[1], -1] == 0
            matches |= never_read & ~torch.cat([needed[:, 1:], torch.zeros_like(needed[:, :1])], 1)
            matches &= (trunk[:, :, -1] != 0).any(1, keepdim=True)
        return bool((matches | ~needed).all())

    # The trunk

    @contextmanager
    def reusing(self, trunk: Tensor | None, last: int, predicting: bool = False) -> Iterator[None]:
        """Within this, a pass may use `trunk`, and may share what precedes its `last` tokens among rows."""
        try:
            self.offer = trunk, last, predicting
            yield
        finally:
            self.offer = None

    def empty_trunk(self, count: int, length: int) -> Tensor | None:
        """Sampling starts with this."""
        weight = next(self.model.parameters())
        width = self.model.config.get_text_config().hidden_size + 3
        room = torch.cuda.mem_get_info()[1] // 16 if weight.is_cuda else MOST_CPU_TRUNK_BYTES
        self.latest, self.longest = None, length
        if self.trunk_applies() and 4 * count * length * width <= room:
            return torch.zeros(count, length, width, device=weight.device)
        return None

    def recording(self, options: dict[str, Any], only_trunk: bool = False) -> Any:
        states: list[Tensor] = []
        top = range(self.frozen, len(self.blocks) if only_trunk else self.frozen)
        hook = self.blocks[self.frozen - 1].register_forward_hook(lambda _, __, output: states.append(output))
        with hook, skipping(self.blocks, top):
            output = self.plainly(**options)
        self.latest = torch.cat([states[0].float(), self.labels(options["input_ids"], options["attention_mask"])], -1)
        return output

    def keep(self, trunk: Tensor, rows: Tensor, tokens: Tensor, cache: Any, end: int) -> None:
        """Write the last pass into `trunk`, up to `end`. `tokens` has one more, which is read if it is the last."""
        has_cache = self.latest is not None
        if self.latest is not None:
            trunk[rows, end - self.latest.shape[1] : end], self.latest = self.latest, None
        if end + 1 == trunk.shape[1]:
            options = self.options_for(tokens, 1, cache) if has_cache else self.options_for(tokens)
            self.recording(options, only_trunk=True)
            trunk[rows, -options["input_ids"].shape[1] :], self.latest = self.latest, None  # type: ignore[assignment]

    def options_for(self, tokens: Tensor, new: int = 0, cache: Any = None) -> dict[str, Any]:
        mask = (tokens >= 0).long()
        options = {"input_ids": tokens[:, -new:].clamp(min=0), "attention_mask": mask, "use_cache": cache is not None}
        options |= {"position_ids": positions_of(mask)[:, -new:]} if self.takes_positions else {}
        return options | ({} if cache is None else {self.cache_name: cache})

    # Shared queries

    def groups(self, options: dict[str, Any], width: int) -> tuple[Tensor, Tensor] | None:
        """The first row of each run of rows that agree on `width` tokens, and each row's run; if that saves a tenth."""
        ids = options["input_ids"].masked_fill(options["attention_mask"] == 0, -1)
        if not self.shares_queries or width < 1 or len(ids) < 2:
            return None
        _, source, counts = ids[:, :width].unique_consecutive(dim=0, return_inverse=True, return_counts=True)
        if 10 * (len(ids) - len(counts)) * width < ids.numel() or not self.is_undisturbed(self.model):
            return None
        return counts.cumsum(0) - counts, source

    def sampling_pass(self, options: dict[str, Any]) -> Any:
        run: Callable[..., Any] = self.recording if self.keeps_trunk else lambda given: self.plainly(**given)
        width = options["input_ids"].shape[1]
        if options.get(self.cache_name) is not None:
            return run(options)
        if found := self.groups(options, width):
            firsts, source = found
            output = run({name: x[firsts] if isinstance(x, Tensor) else x for name, x in options.items()})
            output[self.cache_name].reorder_cache(source)
            output["last_hidden_state"] = output.last_hidden_state[source]
            self.latest = None if self.latest is None else self.latest[source]
        else:
            output = run(options)
        reserve(output.get(self.cache_name), max(self.longest, width))
        return output

    def sharing_queries(self, options: dict[str, Any], width: int) -> Any:
        if not (found := self.groups(options, width)):
            return self.plainly(**options)
        firsts, source = found
        tensors = {name: value for name, value in options.items() if isinstance(value, Tensor)}
        start = self.plainly(**options | {name: x[firsts, :width] for name, x in tensors.items()} | {"use_cache": True})
        cache = start[self.cache_name]
        if not all(isinstance(layer, DynamicLayer) for layer in cache.layers):
            raise TypeError("its cache holds more than keys and values")
        cache.reorder_cache(source)
        rest = {name: value[:, width:] for name, value in tensors.items() if name != "attention_mask"}
        output = self.plainly(**options | rest | {"use_cache": True, self.cache_name: cache})
        output["last_hidden_state"] = torch.cat([start.last_hidden_state[source], output.last_hidden_state], 1)
        return output

    # Installing

    @torch.no_grad()
    def probe(self) -> None:
        rows = [[-1, 1, 5, 2, 7, 3], [-1, 1, 5, 2, 4, -1], [6, 3, 9, 4, 1, 2]]
        tokens = torch.tensor(rows, device=self.model.device)
        options, real = self.options_for(tokens), tokens >= 0
        truth = self.plainly(**options).last_hidden_state

        def with_trunk() -> Any:
            self.recording(options)
            states, self.latest = self.latest[..., :-3], None  # type: ignore[index]
            assert states.shape[-1] == self.model.config.get_text_config().hidden_size
            with skipping(self.blocks, range(self.frozen), states):
                return self.plainly(**options)

        def without_unread() -> Any:
            with unread.left_out(self.mlps, real, 2):
                return self.plainly(**options)

        def works(name: str, attempt: Callable[[], Any], start: int = 0) -> bool:
            try:
                errors = (attempt().last_hidden_state - truth)[:, start:][real[:, start:]]
                error = errors.norm(dim=-1).max() / truth[real].norm(dim=-1).max()
                fault = "" if error < 2e-3 else f"changes the model's output by {error:.1%}"
            except Exception as error:
                fault = f"fails with {error!r}"
            if fault:
                self.steps_aside(f"{name} {fault}")
            return not fault

        self.keeps_trunk = self.keeps_trunk and works("skipping the frozen blocks", with_trunk)
        self.shares_queries = works("reading a query once", functools.partial(self.sharing_queries, options, 4))
        self.mlps = self.mlps if self.mlps and works("leaving out unread states", without_unread, 4) else []

    def share_weights(self) -> None:
        """With a model that has the same frozen part."""
        for other in filter(None, (reference() for reference in reversed(WITH_TRUNK))):
            pairs = list(zip(self.trunk_weights(), other.trunk_weights(), strict=False))
            if other.owner() == self.owner() and all(torch.equal(*pair) for pair in pairs):
                for weight, original in pairs:
                    weight.data = original.data
                return


def install(model: Any, blocks: nn.ModuleList, frozen: int) -> Shortcuts:
    model.forward = shortcuts = Shortcuts(model, blocks, frozen)
    shortcuts.probe()
    if shortcuts.keeps_trunk:
        if hasattr(model.config, "trained_for"):  # a saved reward model, which nothing trains
            shortcuts.share_weights()
        WITH_TRUNK.append(weakref.ref(shortcuts))
    return shortcuts
