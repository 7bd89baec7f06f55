"""The one call with which a script speeds up a model."""

from typing import Any

from rlhf_tools.errors import UserError
from rlhf_tools.speed.layers import use_faster_layers
from rlhf_tools.speed.probe import install_shortcuts


def speed_up(model: Any) -> None:
    """Patch a transformers model in place. It is called, trained, copied and saved as before."""
    if model.can_generate() and model.base_model is model:
        raise UserError(f"the family {model.config.model_type} is not supported: its transformer cannot be run alone.")
    use_faster_layers(model)
    if getattr(model.config, "output_router_logits", False):
        model.config.output_router_logits = False  # they serve a pretraining loss, which fails with a cache
    is_decoder = model.can_generate() or hasattr(model.config, "trained_for")
    if is_decoder:
        install_shortcuts(model)
