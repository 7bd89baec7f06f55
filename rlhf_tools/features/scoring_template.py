"""The chat template of a saved reward model: the model's own, with Jinja around it for the answer that is scored."""

import json
from typing import Any

from rlhf_tools.files import Row


def literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def scoring_template(tokenizer: Any, options: Row, prefix: str, suffix: str, lead: str, ending: str) -> str:
    """`prefix` and `suffix` go around the last question, and `lead` and `ending` around its answer."""
    variables = options | {"eos_token": tokenizer.eos_token or ""}
    opening = "".join(f"{{% set {name} = {literal(value)} %}}" for name, value in variables.items())
    question = f"{literal(prefix)} + messages[-2].content + {literal(suffix)}"
    opening += (
        "{% set scored = messages[-1] if messages[-1].role == 'assistant' else none %}{% if scored %}"
        f"{{% set asked = dict(messages[-2], content={question}) %}}"
        "{% set messages = messages[:-2] + [asked] %}"
        "{% set add_generation_prompt = true %}{% endif %}{{ '' }}"
    )
    closing = f"{{{{ {literal(lead)} + scored.content + {literal(ending)} if scored else '' }}}}"
    return opening + tokenizer.get_chat_template().removesuffix("\n") + closing
