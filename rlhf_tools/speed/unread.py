"""A block's MLP treats each token alone, so it can leave out the tokens whose states nothing reads."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn


def mlps_of(blocks: nn.ModuleList) -> list[nn.Module]:
    """Each block's, or none if one is missing or takes more than the states."""
    mlps = [mlp for block in blocks if isinstance(mlp := dict(block.named_children()).get("mlp"), nn.Module)]
    is_plain = all(len(inspect.signature(mlp.forward).parameters) == 1 for mlp in mlps)
    return mlps if is_plain and len(mlps) == len(blocks) else []


@contextmanager
def only_at(mlp: nn.Module, wanted: Tensor) -> Iterator[None]:
    """Within this, `mlp` gives zeros where the (B, T) `wanted` is false."""
    places = wanted.flatten().nonzero()[:, 0]

    def gather(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return inputs[0].flatten(0, 1).index_select(0, places)[None]

    def scatter(_: nn.Module, __: tuple[Tensor], output: Tensor) -> Tensor:
        spread = output.new_zeros(wanted.numel(), output.shape[-1]).index_copy_(0, places, output[0])
        return spread.unflatten(0, wanted.shape)

    with mlp.register_forward_pre_hook(gather), mlp.register_forward_hook(scatter):
        yield


@contextmanager
def left_out(mlps: list[nn.Module], mask: Tensor, last: int) -> Iterator[None]:
    """For a pass whose `last` states are read: padding on the left, and in the top block all the other states."""
    attended = mask.cumsum(1) > 0
    read = attended.clone()
    if last:
        read[:, :-last] = False
    with ExitStack() as undo:
        for mlp in mlps:
            wanted = read if mlp is mlps[-1] else attended
            if not wanted.all():
                undo.enter_context(only_at(mlp, wanted))
        yield
