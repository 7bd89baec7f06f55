"""Functions and classifiers of all kinds, in the one form in which a script calls them."""

from typing import Any

from rlhf_tools.features.classifiers import AnyClassifier
from rlhf_tools.features.functions import AnyFunction


def adapted(scorer: Any, form: str | None, good_class: str | None, prefix: str, suffix: str) -> Any:
    """A scorer that also takes each Query, as `records`, and afterwards has the means of any named `parts`."""
    if hasattr(scorer, "tokenizer"):
        return AnyClassifier(scorer.model, scorer.tokenizer, form, good_class, prefix, suffix)
    return AnyFunction(scorer)
