"""The text that a sequence classifier reads, where that is more than a query and its response."""

from typing import Any

from rlhf_tools.errors import blame


def text_for(
    tokenizer: Any, config: Any, query: str, response: str, source: Any, form: str | None, settings: dict[str, Any]
) -> tuple[str, bool]:
    """The text, and whether the tokenizer should add its special tokens."""
    is_ours, eos = hasattr(config, "trained_for"), tokenizer.eos_token or ""
    if settings["chat"] and tokenizer.chat_template and not form:
        messages = getattr(source, "messages", None) or [{"role": "user", "content": query}]
        if is_ours:  # as the sampled tokens read
            prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
            return prompt + response + eos * settings["stop_at_eos"], False
        dialogue = [*messages, {"role": "assistant", "content": response}]
        return tokenizer.apply_chat_template(dialogue, tokenize=False), False
    form = form or "{query}" + "\n" * settings["chat"] + "{response}" + "{eos}" * (is_ours and settings["stop_at_eos"])
    parts = dict(prefix=settings["query_prefix"], query=query, suffix=settings["query_suffix"], response=response)
    with blame(f"the format {form!r} may hold only {{prefix}}, {{query}}, {{suffix}}, {{response}} and {{eos}}"):
        text = form.replace("\\n", "\n").format(**parts, eos=eos)
    added = [] if is_ours else tokenizer.encode("")  # what it adds by itself must not come twice
    text = text.removeprefix(tokenizer.bos_token) if tokenizer.bos_token_id in added[:1] else text
    adds_end = form.endswith("{eos}") and tokenizer.eos_token_id in added[-1:] and added != [tokenizer.bos_token_id]
    return text.removesuffix(eos) if adds_end else text, not is_ours
