"""Reward functions to copy. Use one with `--reward examples/rewards.py:NAME` or `--judge examples/rewards.py:NAME`.

Each gets the queries and responses of a whole batch as text, and returns one number per response.
"""

import functools
import os
import re
from pathlib import Path


def words(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]+(?:'[^\W\d_]+)?", text.lower())


def asks_a_question(queries: list[str], responses: list[str]) -> list[float]:
    """Sparse: PPO learns nothing until a question turns up by chance, which takes a long run."""
    return [float("?" in response) for response in responses]


def avoids_the_letter_e(queries: list[str], responses: list[str]) -> list[float]:
    """Counts different words without an e. Counting e's instead would reward saying nothing."""
    return [len({word for word in words(response) if "e" not in word}) / 4 for response in responses]


@functools.cache
def dictionary() -> set[str]:
    """The words of the text file that the environment variable WORDS names."""
    return set(words(Path(os.environ["WORDS"]).read_text(encoding="utf-8-sig")))


def whole_words(response: str) -> list[str]:
    """Without the first and last word if the response's edges may have cut them."""
    return words(re.sub(r"\A\S+|\S+\Z", "", response))


def real_word_share(queries: list[str], responses: list[str]) -> list[float]:
    return [sum(word in dictionary() for word in found) / max(len(found), 1) for found in map(whole_words, responses)]


def real_and_varied(queries: list[str], responses: list[str]) -> list[float]:
    """Letters in different real words, less those in made-up ones, so neither repeats nor short words pay."""
    scores = []
    for response in responses:
        found = whole_words(response)
        real = sum(len(word) for word in set(found) & dictionary())
        made_up = sum(len(word) for word in found if word not in dictionary())
        scores.append(5 * (real - made_up) / max(len(response), 1))
    return scores


def rouge_1(
    queries: list[str], responses: list[str], highlights: list[str] | None = None, summary: list[str] | None = None
) -> list[float]:
    """Of each response's first line, in percent, against the column `highlights` (CNN/DM) or `summary` (TL;DR)."""
    from rouge_score.rouge_scorer import RougeScorer

    if not (references := highlights or summary):
        raise ValueError("--queries needs a column highlights or summary")
    scorer = RougeScorer(["rouge1"], use_stemmer=True)
    lines = [response.strip().partition("\n")[0] for response in responses]
    return [100 * scorer.score(*pair)["rouge1"].fmeasure for pair in zip(references, lines, strict=True)]
