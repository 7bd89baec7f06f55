"""A checkable task for a chat model: small sums, to be answered with the number alone.

python examples/sums.py sums.jsonl

That writes the prompts. The two functions take its `answer` column, for --reward and --judge.
"""

import itertools
import json
import re
from pathlib import Path

import tyro


def reward(queries: list[str], responses: list[str], answer: list[int]) -> dict[str, list[float]]:
    """In parts, so that being nearly right pays: a model that is never exactly right would learn nothing."""
    numbers = [re.findall(r"\d+", response) for response in responses]
    return {
        "right": [float(found[-1:] == [str(total)]) for found, total in zip(numbers, answer, strict=True)],
        "brief": [1 / max(1, len(response.split())) for response in responses],
    }


def exact(queries: list[str], responses: list[str], answer: list[int]) -> list[bool]:
    return [response.strip().rstrip(".") == str(total) for response, total in zip(responses, answer, strict=True)]


def write_prompts(output: Path, /, largest: int = 19) -> None:
    """Write every sum of two numbers from 0 to --largest to OUTPUT."""
    if output.exists():
        raise SystemExit(f"Error: {output} already exists.")
    with output.open("w") as file:
        for a, b in itertools.product(range(largest + 1), repeat=2):
            system = {"role": "system", "content": "Answer with the number alone."}
            user = {"role": "user", "content": f"What is {a} + {b}?"}
            print(json.dumps({"prompt": [system, user], "answer": a + b}), file=file)


if __name__ == "__main__":
    tyro.cli(write_prompts)
