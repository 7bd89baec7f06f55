"""Rewrite preferences with an implicit prompt, or as chat messages, as prompt, chosen and rejected for --labels.

python benchmark/convert_labels.py Anthropic/hh-rlhf labels.jsonl
"""

import json
import os
from pathlib import Path
from typing import Any

from checkout import run_tool

from train_reward_sentiment import Row, UserError, atomic, blame, read_rows


def as_text(messages: Any) -> str:
    """A lone message is its content. A dialogue names its speakers and ends where the assistant answers."""
    if isinstance(messages, str):
        return messages
    if len(messages) == 1:
        return messages[0]["content"]
    turns = [f"{message['role'].capitalize()}: {message['content']}" for message in messages]
    return "\n\n".join([*turns, "Assistant:"]) if turns else ""


def convert_row(row: Row) -> Row:
    prompt = row.get("prompt") or row.get("query")
    if "chosen" not in row or "rejected" not in row:
        if prompt is None:
            raise UserError(f"it has neither a prompt nor chosen and rejected, only {list(row)[:10]}")
        return {"prompt": as_text(prompt)}  # good for --queries
    chosen, rejected = row["chosen"], row["rejected"]
    if isinstance(chosen, list):
        if chosen[:-1] != rejected[:-1]:
            raise UserError("chosen and rejected differ before their last message")
        # Where the messages repeat the prompt, they are the fuller account.
        prompt, chosen, rejected = chosen[:-1] or prompt, chosen[-1]["content"], rejected[-1]["content"]
    elif prompt is None:
        shared = os.path.commonprefix([chosen, rejected])
        prompt = shared[: max(0, shared.rfind(" "), shared.rfind("\n"))]  # a word is never split
        chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
    return {"prompt": as_text(prompt or ""), "chosen": chosen, "rejected": rejected}


def convert(source: str, output: Path, /) -> None:
    """Read SOURCE, a file, URL or Hub data set, and write OUTPUT as JSON Lines."""
    if output.exists():
        raise UserError(f"{output} already exists.")
    lines = []
    with blame(source):
        for where, row in read_rows(source):
            with blame(where):
                lines.append(json.dumps(convert_row(row)) + "\n")
    with atomic(output) as partial:
        partial.write_text("".join(lines))
    print(f"Wrote {len(lines)} rows to {output}.")


if __name__ == "__main__":
    run_tool(convert)
