"""The one call with which a script speeds up a model."""

from typing import Any

from rlhf_tools.speed.layers import use_faster_layers
from rlhf_tools.speed.probe import install_shortcuts


def speed_up(model: Any) -> None:
    """Patch a transformers model in place. It is called, trained, copied and saved as before."""
    use_faster_layers(model)
    is_decoder = model.can_generate() or hasattr(model.config, "trained_for")
    if is_decoder and model.base_model is not model:
        install_shortcuts(model)
