"""Released methods and parameters of classes and functions that the scripts still define."""

import functools
import json
import os
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from rlhf_tools.released import blocks

Row = dict[str, Any]


class Lent:
    """The methods of a subclass go to the script's class of the same name."""

    script: Any

    def __getattr__(self, name: str) -> Any:  # for the type checker; it is not lent
        raise AttributeError(name)


class Query(Lent):
    def __repr__(self: Any) -> str:
        return repr(array("i", self))


class Codec(Lent):
    @functools.cached_property
    def is_gpt2(self) -> bool:
        return self.tokenizer.convert_tokens_to_ids([".", "<|endoftext|>"]) == [13, 50256]

    @property
    def letter(self) -> list[int]:
        return self.encode("a")

    @property
    def template(self) -> dict[str, str]:
        return self.script.extra("chat").template_of(self)

    def encode_ahead(self, texts: list[str]) -> None:
        self.script.extra("reading").encode_ahead(self, texts)

    def decode_continuation(self, tokens: Sequence[int]) -> str:
        lead = self.letter if self.marks_text_start else []
        return self.decode([*lead, *tokens]).removeprefix(self.decode(lead))

    def texts(self, rows: Tensor) -> list[str]:
        return list(map(self.decode, rows.tolist()))

    def query_texts(self, episodes: Any) -> list[str]:
        return list(map(self.query_text, episodes.sources or episodes.queries.tolist()))

    def response_texts(self, rows: Tensor) -> list[str]:
        return list(map(self.response_text, rows.tolist()))

    def unfinished(self, responses: Tensor) -> Tensor:
        return self.script.truncate(responses, self.eos, 0)[1]

    def prompts(self, queries: Sequence[Sequence[int]]) -> Tensor:
        return self.script.pad([[*self.prefix, *query, *self.suffix] for query in queries], left=True)

    def chat_text(self, messages: list[Row]) -> str:
        return self.script.extra("chat").chat_text(self, messages)

    def around(self, *roles: str) -> list[str]:
        return self.script.extra("chat").around(self, *roles)


class Fp32Linear(Lent):
    held = None

    def padded(self) -> Tensor:
        spare = -self.out_features % 64 if self.weight.is_cuda and self.out_features > 64 and self.bias is None else 0
        return F.pad(self.weight, (0, 0, 0, spare)) if spare else self.weight


class RewardModel(Lent):
    shares_trunk = True


class Body(Lent):
    @property
    def is_gpt2(self) -> bool:
        return self.model.config.model_type == "gpt2"

    @property
    def norm(self) -> nn.Module:
        norms = (getattr(self.model, name, None) for name in ("ln_f", "final_layer_norm", "norm"))
        return next(filter(None, norms), nn.Identity())

    @property
    def trunk_blocks(self) -> nn.ModuleList:
        return nn.ModuleList(self.script.find_blocks(self.model)[: -len(self.top_blocks)])

    @functools.cached_property
    def reuses_trunk(self) -> bool:
        return len(self.trunk_blocks) > 0

    @functools.cached_property
    def why_plain(self) -> str:
        with self.script.probing(self.model) as tokens:
            truth = self.model(input_ids=tokens[:1]).last_hidden_state[0]
            return self.try_fast_path(tokens, truth, self.script.max_positions(self.model.config), 1e-3)

    @property
    def fast(self) -> bool:
        return not self.why_plain and not self.model.training

    @property
    def frozen_trunk(self) -> bool:
        return bool(self.shortcuts and self.shortcuts.trunk_applies())

    def try_fast_path(self, tokens: Tensor, truth: Tensor, length: float, tolerance: float) -> str:
        """Why the blocks cannot be called directly, or nothing."""
        config = self.model.config
        windows = [getattr(config, name, None) for name in ("sliding_window", "window_size", "attention_chunk_size")]
        if any(window and window < min(length, self.script.max_positions(config)) for window in windows):
            return "it attends within a window"
        with suppress(Exception):
            layout = blocks.make_layout(tokens)
            if blocks.mismatch(self.top(self.trunk(tokens, layout), layout), truth, tokens) <= tolerance:
                return ""
        return "its forward pass does more than run its blocks in turn"

    def run(self, blocks: nn.ModuleList, hidden: Tensor, layout: Any) -> Tensor:
        with self.script.autocast(device=hidden.device.type):
            return layout.run(self.model, blocks, hidden)

    def trunk(self, tokens: Tensor, layout: Any) -> Tensor:
        hidden = self.model.get_input_embeddings()(tokens.clamp(min=0))
        hidden = self.model.drop(hidden + self.model.wpe(layout.positions)) if self.is_gpt2 else hidden
        return self.run(self.trunk_blocks, hidden, layout)

    def top(self, trunk: Tensor, layout: Any) -> Tensor:
        return self.norm(self.run(self.top_blocks, trunk[..., : self.width], layout))

    def is_group(self, prompts: Tensor, trunk: Tensor | None) -> bool:
        return trunk is None and len(prompts) > 1 and bool((prompts == prompts[0]).all() and (prompts >= 0).any())

    def predicting(self: Any, tokens: Tensor, length: int, trunk: Tensor | None = None) -> Tensor:
        return self(tokens[:, :-1], length, trunk)


class LanguageModel(Lent):
    def has_bare_output_layer(self, tokens: Tensor) -> bool:
        found = self.model.get_output_embeddings()(self.body.model(input_ids=tokens).last_hidden_state)
        return blocks.mismatch(found, self.model(input_ids=tokens).logits[0], tokens) <= 1e-4

    def cache_works(self, tokens: Tensor) -> bool:
        return bool(self.cache_name)

    def plain_pass(self, tokens: Tensor, last: int, use_cache: bool = False, cache: Any = None) -> tuple[Any, ...]:
        return self.predict(tokens, last, cache=cache) if use_cache else self.predict(tokens, last)

    def logprobs(self, hidden: Tensor) -> Tensor:
        return (self.model.get_output_embeddings()(hidden).float() / self.temperature).log_softmax(-1)


class Totals(Lent):
    def __init__(self) -> None:
        """It starts empty."""

    @property
    def sums(self: Any) -> Row:
        return {name: sum(terms.get(name, 0) for terms in self) for share in self for name in share}


class Run(Lent):
    def cut_log(self, name: str, size: int | None) -> None:
        if (path := self.folder / name).exists():
            os.truncate(path, path.read_bytes()[:size].rfind(b"\n") + 1)

    def keep_code(self, config: Row, resumed: Row | None, finished: bool) -> None:
        if not finished:
            state = resumed or {"reward_steps": 0, "log_sizes": {}}
            self.script.extra("records").keep(self.folder, config, self.code, state, self.script.SOURCES)

    def save_last_step(self) -> None:
        if self.unsaved is not None and self.script.PartialState().is_main_process:
            with suppress(self.script.UserError):
                self.save_checkpoint(self.unsaved)


class PolicyTraining(Lent):
    def before_update(self, *arguments: Any) -> Row:
        return self.script.retrain_if_due(*arguments)

    def updates(self) -> Iterator[int]:
        for update in self.remaining():
            if self.args.eval_interval and update % self.args.eval_interval == 0:
                self.evaluate()
            self.online_metrics = self.before_update(self.args, self.inputs, self.run, self.models, update)
            self.start_update()
            yield update

    def record(self, rollout: Any, steps: list[dict[str, float]], kl_coef: float | None = None) -> None:
        self.log(rollout, steps, self.online_metrics)
        self.kl_coef: float = self.kl_coef if kl_coef is None else float(kl_coef)
        self.checkpoint()


def with_branches(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def branching(self: Any, tokens: Tensor, last: int, trunk: Any = None, branches: Any = None) -> Tensor:
        if branches is None:
            return forward(self, tokens, last, trunk)
        layout = blocks.make_layout(tokens, branches)
        return self.top(self.trunk(tokens, layout), layout)[:, -last:]

    return branching


def unwrapping(initialise: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialise)
    def with_peft_model(self: Any, model: Any, *arguments: Any, **options: Any) -> None:
        initialise(self, model.get_base_model() if hasattr(model, "get_base_model") else model, *arguments, **options)

    return with_peft_model


def forgetting_trainings(start_round: Callable[..., None]) -> Callable[..., None]:
    """A released loop does not call keep_scorer, which ends a round's trainings today."""

    @functools.wraps(start_round)
    def afresh(args: Any, inputs: Any, run: Any, *arguments: Any, **options: Any) -> None:
        run.trainings = []
        start_round(args, inputs, run, *arguments, **options)

    return afresh


def add_parameters(script: Any) -> None:
    names = script.names
    todays_clean_text, todays_check_folder = names["clean_text"], names["check_folder"]

    def clean_text(task: str, text: str, legacy: bool = False) -> str:
        is_old = legacy and task == "cnndm"
        return script.extra("old_runs").clean_article(text) if is_old else todays_clean_text(task, text)

    def check_folder(args: Any, folder: Path, extra: Row) -> Row | None:
        """A subclass of Args could mark its fields as FREE or as a Source."""
        free = before = names["FREE_ON_RESUME"]
        if type(args) is not names["Args"] and (folder / "args.json").exists():
            with suppress(ValueError, KeyError):
                saved, sources = (
                    json.loads((folder / "args.json").read_bytes()),
                    script.fields_noted(args, "may be a path"),
                )
                same = script.extra("records").same_places(saved, vars(args), saved.keys() & sources)
                free = " ".join([before, *script.fields_noted(args, script.FREE), *same])
        try:
            names["FREE_ON_RESUME"] = free
            return todays_check_folder(args, folder, {"mixed_precision": script.mixed_precision()} | extra)
        finally:
            names["FREE_ON_RESUME"] = before

    def among(tokens: list[int]) -> int:
        mark = names["Mark"](tokens[0])
        mark.spellings = list(dict.fromkeys(tokens))
        return mark

    names.update(clean_text=clean_text, check_folder=check_folder)
    names["Mark"].among = staticmethod(among)
    names["Body"].forward = with_branches(names["Body"].forward)
    for kind in names["Body"], names["LanguageModel"]:
        kind.__init__ = unwrapping(kind.__init__)
    if "start_round" in names:
        names["start_round"] = forgetting_trainings(names["start_round"])


def add_to(script: Any) -> None:
    """A method that a copy of the script defines itself stays as it is."""
    for lender in Lent.__subclasses__():
        if kind := script.names.get(lender.__name__):
            kind.script = script
            for name, member in vars(lender).items():
                is_method = not name.startswith("_") or name in ("__repr__", "__init__")
                if is_method and (name not in vars(kind) or name == "is_gpt2"):
                    setattr(kind, name, member)
    with suppress(KeyError):  # a copy may have taken a function out
        add_parameters(script)
