"""Tokenizers that treat the start of a text apart, as SentencePiece does with its leading space."""

from collections.abc import Sequence
from typing import Any

from rlhf_tools.features.chat import Chat


class Continuation:
    """A tokenizer's encode and decode, for text that follows other text."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.lead: list[int] = tokenizer.encode("a", add_special_tokens=False)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """As the text is spelt after a token that it does not merge with."""
        for lead in "\n0a":
            before = self.tokenizer.encode(lead, add_special_tokens=False)
            both = self.tokenizer.encode(lead + text, add_special_tokens=False)
            if before and both[: len(before)] == before:
                return both[len(before) :]
        return self.tokenizer.encode(text, add_special_tokens=False)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode([*self.lead, *tokens]).removeprefix(self.tokenizer.decode(self.lead))

    def chat(self, prefix: str, suffix: str, enable_thinking: bool | None) -> Chat:
        """The tokenizer's chat template, for --chat."""
        return Chat(self.tokenizer, self.encode, prefix, suffix, enable_thinking)
