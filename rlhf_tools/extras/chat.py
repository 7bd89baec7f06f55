"""--chat: prompts and answers through a tokenizer's chat template."""

import bisect
import functools
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import transformers

from rlhf_tools.errors import OtherLayout, UserError, blame
from rlhf_tools.extras.layouts import is_messages
from rlhf_tools.extras.tables import Row

LONGEST = 150_000  # characters of a message that are looked at; tokenizing more would take gigabytes


def chat_text(codec: Any, messages: list[Row]) -> str:
    return codec.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


def around(codec: Any, *roles: str) -> list[str]:
    """The template's own text before, between and after messages in these roles."""
    return chat_text(codec, [{"role": role, "content": "\ue000"} for role in roles]).split("\ue000")


def template_of(codec: Any) -> dict[str, str]:
    if "template_pieces" not in vars(codec):
        start, assistant, user, end = around(codec, "user", "assistant", "user")
        codec.template_pieces = {"start": start, "assistant": assistant, "user": user, "end": end}
        with suppress(Exception):  # some templates have no system role
            codec.template_pieces["system"], codec.template_pieces["after_system"], _ = around(codec, "system", "user")
    return codec.template_pieces


def closing_tokens(codec: Any) -> list[int]:
    """The special token with which the template ends an answer, if it has one."""
    template = template_of(codec)
    after_answer = codec.encode_continuation(template["user"].lstrip())[:1]
    opens_a_turn = codec.encode(template["start"])[:2]
    return [x for x in after_answer if x in codec.tokenizer.added_tokens_decoder and x not in opens_a_turn]


def set_up(codec: Any, settings: Row) -> list[int]:
    """Returns the closing tokens. Prefix and suffix leave the codec, as they go inside the user's message."""
    with blame(f"--chat cannot use the template of {settings['base_model']}", remedy="Name a chat model."):
        template = template_of(codec)
    bare = codec.encode(template["start"] + settings["query_prefix"] + settings["query_suffix"] + template["end"])
    if len(bare) >= settings["query_length"]:
        raise UserError(f"the chat template alone takes {len(bare)} tokens. Raise --query-length above that.")
    codec.prefix, codec.suffix = [], []
    return closing_tokens(codec)


def to_messages(codec: Any, text: str) -> list[Row]:
    """A user's message, or the messages of a text that has been through the chat template already."""
    template = template_of(codec)
    if not template["end"].strip() or not text.rstrip().endswith(template["end"].rstrip()):
        if any(token in codec.end_tokens for token in codec.encode(text)):
            raise UserError("the prompt holds special tokens, but not this model's whole template. Give plain text")
        return [{"role": "user", "content": text}]
    text = text.rstrip().removesuffix(template["end"].rstrip())

    def after(opening: str, text: str) -> str:
        """A file may lack the start of an opening: its start token, or the default system message."""
        return next(text.removeprefix(opening[i:]) for i in range(len(opening) + 1) if text.startswith(opening[i:]))

    messages = []
    if not text.startswith(template["start"]) and template.get("after_system", "\ue000") in text:
        system, rest = after(template["system"], text).split(template["after_system"], 1)
        if template["assistant"] not in system:
            messages.append({"role": "system", "content": system})
            text = template["start"] + rest
    for exchange in after(template["start"], text).split(template["user"]):
        for role, content in zip(("user", "assistant"), exchange.split(template["assistant"], 1), strict=False):
            messages.append({"role": role, "content": content})
    return messages


@functools.cache
def gpt2_tokenizer() -> Any:
    return transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")


def messages_of(codec: Any, value: Any, clean: Callable[[str], str]) -> list[Row]:
    """Of a field that holds messages, text or GPT-2's token ids. Half an emoji becomes a question mark."""
    if is_messages(value):
        if not all(isinstance(x.get("role"), str) and isinstance(x.get("content"), str) for x in value):
            raise OtherLayout("each message needs a role and a text as its content")
        if value[-1]["role"] == "assistant":
            raise OtherLayout("the prompt's last message is the assistant's")
        messages = value
    else:
        if isinstance(value, list):
            value = gpt2_tokenizer().decode([x for x in value if x <= 50256], clean_up_tokenization_spaces=False)
        *messages, last = to_messages(codec, "" if value is None else str(value)[:LONGEST])
        messages.append(last | {"content": clean(last["content"])})
    return [x | {"content": x["content"][:LONGEST].encode(errors="replace").decode()} for x in messages]


def fit(codec: Any, value: Any, sampled: Sequence[int], clean: Callable[[str], str], settings: Row) -> tuple[Any, ...]:
    """A query's tokens, the tokens that decide its side of the split, and what else is known about it.

    To fit --query-length, the oldest exchanges go, then the end of the longest message. The template stays whole.
    """
    room = settings["query_length"]
    if sampled and len(sampled) <= room and codec.decode(sampled) != value:  # it has its template
        by_text = settings["data_version"] > 2 and isinstance(value, str)
        return list(sampled), codec.encode(value) if by_text else sampled, {"text": value, "whole_length": len(sampled)}

    def render(messages: list[Row]) -> list[int]:
        last = messages[-1] | {"content": settings["query_prefix"] + messages[-1]["content"] + settings["query_suffix"]}
        text = chat_text(codec, [*messages[:-1], last])
        return codec.encode(text[-2 * LONGEST :])

    def without(exchanges: int) -> list[Row]:
        return given[: turns[0]] + given[turns[2 * exchanges] :] if exchanges else given

    given = messages_of(codec, value, clean)
    turns = [index for index, message in enumerate(given) if message["role"] != "system"]
    tokens = whole = render(given)
    origin = (
        codec.encode("\n".join(x["content"] for x in given)[-2 * LONGEST :]) if settings["data_version"] > 2 else whole
    )
    messages = given
    if len(whole) > room and given[-1]["content"]:
        choices = range(max(0, len(turns) - 1) // 2)
        messages = without(bisect.bisect(choices, False, key=lambda count: len(render(without(count))) <= room))
        tokens = render(messages)
    while len(tokens) > room and messages[-1]["content"]:
        longest = max(messages, key=lambda message: len(message["content"]))
        content = codec.encode(longest["content"])
        keep = max(len(content) - (len(tokens) - room), len(content) // 2)
        longest["content"] = codec.decode(content[:keep]).rstrip("\ufffd")[: len(longest["content"]) - 1]
        tokens = render(messages)
    transcript = "\n\n".join(f"{message['role'].capitalize()}: {message['content']}" for message in messages)
    text = transcript if len(messages) > 1 else messages[0]["content"]
    details = {"text": text, "messages": messages, "whole_length": len(whole)}
    return tokens if messages[-1]["content"].strip() else [], origin, details


def answer(codec: Any, text: str, settings: Row) -> str:
    """A labelled response as the model would write it after the template, which may have opened its thinking."""
    text = text.lstrip(" ")
    _, think, after = template_of(codec)["end"].rpartition("<think>")
    if think and not after.strip() and text.lstrip().startswith(think) and settings["data_version"] > 2:
        return text.lstrip().removeprefix(think).removeprefix(after)
    return text


def scoring_template(codec: Any, settings: Row) -> str:
    """For a saved reward model: renders a finished dialogue as the run's reward model read it.

    That is the prompt as the policy saw it, the answer, and with --stop-at-eos the token that ended it.
    """
    ending = codec.decode([codec.eos]) if settings["stop_at_eos"] else ""
    literals = (settings["query_prefix"], settings["query_suffix"], codec.tokenizer.eos_token or "", ending)
    prefix, suffix, eos, ending = (json.dumps(text, ensure_ascii=False) for text in literals)
    opening = (
        f"{{% set eos_token = {eos} %}}"
        "{% set scored = messages[-1] if messages[-1].role == 'assistant' else none %}{% if scored %}"
        f"{{% set asked = dict(messages[-2], content={prefix} + messages[-2].content + {suffix}) %}}"
        "{% set messages = messages[:-2] + [asked] %}"
        "{% set add_generation_prompt = true %}{% endif %}{{ '' }}"
    )
    closing = f"{{{{ scored.content + {ending} if scored else '' }}}}"
    return opening + codec.tokenizer.get_chat_template().removesuffix("\n") + closing
