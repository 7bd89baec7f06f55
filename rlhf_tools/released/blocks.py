"""Release 0.2's way of calling a transformer's blocks directly, with a mask and a cache of its own."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

PAD = -1


def sdpa_attention_forward(*arguments: Any, **options: Any) -> Any:
    return transformers.AttentionInterface()["sdpa"](*arguments, **options)


@dataclass
class Layout:
    """Where each token stands and what it sees. In sampling, also where its key and value go in the cache."""

    positions: Tensor  # (B, T)
    mask: Tensor  # (B, 1, T, T)
    real: Tensor  # (B, T) not padding
    cache: dict[int, list[Tensor]] | None = None
    slots: Tensor | None = None

    def __post_init__(self) -> None:
        # On a GPU, finding the real tokens would make the host wait.
        self.kept = self.real.flatten().nonzero()[:, 0] if self.real.is_cpu and not self.real.all() else None

    def pack(self, tensor: Tensor) -> Tensor:
        """(B, T, ...) -> (1, real tokens, ...), so that no work but attention's is spent on padding."""
        return tensor if self.kept is None else tensor.flatten(0, 1).index_select(0, self.kept)[None]

    def unpack(self, tensor: Tensor) -> Tensor:
        if self.kept is None:
            return tensor
        zeros = tensor.new_zeros(self.real.numel(), *tensor.shape[2:])
        return zeros.index_copy_(0, self.kept, tensor[0]).unflatten(0, self.real.shape)

    def window(self, slots: Tensor, cache: dict[int, list[Tensor]]) -> "Layout":
        return Layout(self.positions[:, slots], self.mask[:, :, slots], self.real[:, slots], cache, slots)

    def run(self, model: Any, blocks: nn.ModuleList, hidden: Tensor) -> Tensor:
        hidden, positions, before = self.pack(hidden), self.pack(self.positions), model.config._attn_implementation
        is_gpt2 = model.config.model_type == "gpt2"
        rotary = {} if is_gpt2 else {"position_embeddings": model.rotary_emb(hidden, positions)}
        transformers.AttentionInterface.register("rlhf", attention)
        try:
            model.config._attn_implementation = "rlhf"
            for block in blocks:
                hidden = block(hidden, attention_mask=self.mask, layout=self, **rotary)
        finally:
            model.config._attn_implementation = before
        return self.unpack(hidden)

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """Fused attention with a cache that is allocated once, so that every decode step has the same shapes."""
        query, key, value = (self.unpack(part.transpose(1, 2)).transpose(1, 2) for part in (query, key, value))
        if self.cache is not None and self.slots is not None:
            if module.layer_idx not in self.cache:
                stores = [part.new_zeros(*part.shape[:2], self.mask.shape[-1], part.shape[-1]) for part in (key, value)]
                for store in stores:
                    torch._dynamo.mark_static_address(store)  # lets a CUDA graph write to it
                self.cache[module.layer_idx] = stores
            keys, values = self.cache[module.layer_idx]
            key = keys.index_copy_(2, self.slots, key)
            value = values.index_copy_(2, self.slots, value)
        return self.pack(sdpa_attention_forward(module, query, key, value, self.mask, **options)[0])


def branches_of(tokens: Tensor, start: int, length: int) -> Tensor:
    """(T,) 0 for the query, which ends at `start`, then a number for each response of `length` tokens."""
    return ((torch.arange(tokens.shape[1], device=tokens.device) - start) // length + 1).clamp(min=0)


def make_layout(tokens: Tensor, branches: Tensor | None = None) -> Layout:
    """Causal, with padding invisible. Branch 0 is the query; tokens on other branches see only it and their own."""
    real = tokens != PAD
    index = torch.arange(tokens.shape[1], device=tokens.device)
    visible = index[:, None] >= index  # (T, T)
    if branches is not None:
        visible &= (branches == 0) | (branches[:, None] == branches)
    mask = visible & real[:, None, :] | (index[:, None] == index)  # padding sees itself, or its softmax would be NaN
    return Layout(mask.sum(-1) - 1, mask[:, None], real)  # a token's position is the number that it sees before it


def attention(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, **options: Any) -> Any:
    """What the blocks call. The work is the layout's, so several copies of this script can share the registry."""
    if (layout := options.pop("layout", None)) is None:  # the plain path
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    return layout.attend(module, query, key, value, **options), None


def mismatch(found: Tensor, truth: Tensor, tokens: Tensor) -> float:
    """The largest relative error of a real token's vector, against that in `truth`, the unpadded text's."""
    real = tokens != PAD
    expected = truth[real.cumsum(1)[real] - 1]
    errors = (found[real] - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-12)
    return errors.nan_to_num(math.inf).max().item()


def decode_step(model: Any, hidden: Tensor, uniforms: Tensor, layout: Layout) -> tuple[Tensor, ...]:
    """Sample a token from the last hidden state, and feed it in."""
    logprobs = model.logprobs(hidden[:, 0])
    token = model.script.next_token(logprobs, uniforms)[:, None]
    trunk = model.body.trunk(token, layout)
    return token, logprobs.gather(1, token), trunk, model.body.top(trunk, layout)


@functools.cache
def compiled_decoder(model: Any, shape: torch.Size) -> tuple[Callable[..., Any], dict[int, list[Tensor]]]:
    return torch.compile(decode_step, dynamic=False), {}


def rows_to_keep(token: Tensor, eos: int | None) -> Tensor | None:
    """The rows that have not just ended, if any has."""
    if eos is None:
        return None
    going = ~torch.isin(token[:, 0], token.new_tensor(getattr(eos, "spellings", [eos])))
    return None if going.all() else going.nonzero()[:, 0]


def cache_rows(cache: dict[int, list[Tensor]], rows: Tensor) -> dict[int, list[Tensor]]:
    return {layer: [store[rows] for store in stores] for layer, stores in cache.items()}
