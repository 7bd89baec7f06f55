"""Time and peak memory of reading a generated label file, including Python's start and the loaded libraries.

python benchmark/loading.py --rows 50000
"""

import csv
import json
import random
import tempfile
import time
from pathlib import Path
from typing import Literal

from rlhf_tools.commands.command_line import run_tool
from speed import run_process

ROOT = Path(__file__).resolve().parents[1]
WORDS = ["the", "film", "was", "long", "and", "slow", "but", "we", "liked", "its", "quiet", "ending", "very", "much"]


def write_labels(path: Path, layout: str, rows: int) -> None:
    generator = random.Random(0)
    with path.open("w", newline="") as file:
        if layout == "openai":  # the lengths of the summarisation files
            for number in range(rows):
                row = {f"sample{i}": generator.choices(range(50257), k=75) for i in range(4)}
                whole = row | {"query": generator.choices(range(50257), k=500), "best": number % 4}
                file.write(("," if number else "[") + json.dumps(whole))
            file.write("]")
        else:
            table = csv.writer(file)
            table.writerow(["prompt", "chosen", "rejected"])
            table.writerows([" ".join(generator.choices(WORDS, k=k)) for k in (20, 10, 10)] for _ in range(rows))


def loading(rows: int = 50_000, layout: Literal["csv", "openai"] = "csv") -> None:
    """Run train_reward_sentiment.py --dry-run on a file of this many rows."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "labels")
        write_labels(path, layout, rows)
        flags = ["--preset", "small", "--labels", path, "--query-length", 500, "--response-length", 75, "--dry-run"]
        started = time.monotonic()
        memory = run_process([ROOT / "train_reward_sentiment.py", *flags], Path(folder, "log"))
        print(f"{rows} rows, {path.stat().st_size / 1e6:.0f} MB: {time.monotonic() - started:.0f} s, {memory:.2f} GiB")


if __name__ == "__main__":
    run_tool(loading)
