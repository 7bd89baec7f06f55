"""A checkable task for a chat model: small sums, to be answered briefly.

python examples/sums.py sums.jsonl

That writes the prompts. The two functions take its `answer` column, for --reward and --judge.
"""

import itertools
import json
import re
from pathlib import Path

import tyro


def correct(queries: list[str], responses: list[str], answer: list[int]) -> list[bool]:
    """Whether the last number in the response is the sum."""
    numbers = [re.findall(r"\d+", response) for response in responses]
    return [found[-1:] == [str(total)] for found, total in zip(numbers, answer, strict=True)]


def reward(queries: list[str], responses: list[str], answer: list[int]) -> dict[str, list[float]]:
    """The parts are summed, and logged as objective/score/correct and objective/score/brief."""
    return {
        "correct": list(map(float, correct(queries, responses, answer))),
        "brief": [1 / max(1, len(response.split())) for response in responses],
    }


def write_prompts(output: Path, /, largest: int = 19) -> None:
    """Write every sum of two numbers from 1 to --largest to OUTPUT."""
    if output.exists():
        raise SystemExit(f"Error: {output} already exists.")
    with output.open("w") as file:
        # With a 0, a response that only repeats the question could end in the right number.
        for a, b in itertools.product(range(1, largest + 1), repeat=2):
            system = {"role": "system", "content": "Answer briefly."}
            user = {"role": "user", "content": f"What is {a} + {b}?"}
            print(json.dumps({"prompt": [system, user], "answer": a + b}), file=file)


if __name__ == "__main__":
    tyro.cli(write_prompts)
