"""A preference that a tiny model can learn, and functions that misbehave, for FILE.py:NAME flags."""

import os
import signal
from pathlib import Path


def vowels(queries, responses):
    return [sum(map(response.count, "aeiou")) for response in responses]


def most_vowels(queries, candidates):
    for group in candidates:
        counts = vowels(None, group)
        yield counts.index(max(counts))


def nth_call():
    """True on the call that the environment variable FAULT_AT names. The count is in a file, so it outlives a kill."""
    with Path("calls").open("a") as file:
        file.write(".")
    return str(Path("calls").stat().st_size) == os.environ.get("FAULT_AT")


def faulty_vowels(queries, responses):
    if nth_call():
        if os.environ.get("FAULT") == "nan":
            return [float("nan")] * len(responses)
        os.kill(os.getpid(), getattr(signal, os.environ.get("FAULT", "SIGINT")))
    return vowels(queries, responses)


def faulty_labeler(queries, candidates):
    for answer in most_vowels(queries, candidates):
        if nth_call():
            raise KeyboardInterrupt
        yield answer
