"""Reward models for the families that have no sequence classifier in transformers."""

from typing import Any

import transformers
from transformers.modeling_layers import GenericForSequenceClassification


def classifier_class(config: Any) -> Any:
    """The one that transformers would build."""
    body: Any = transformers.MODEL_MAPPING[type(config)]
    family = body.__base__
    name = family.__name__.removesuffix("PreTrainedModel") + "ForSequenceClassification"
    return type(name, (GenericForSequenceClassification, family), {"__module__": family.__module__})
