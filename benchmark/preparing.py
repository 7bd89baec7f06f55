"""Time the preparing of the paper preset's queries, on stand-ins with the layouts of the real data sets.

python benchmark/preparing.py /tmp/stand-ins books 0.1 pride_and_prejudice.txt
python benchmark/preparing.py /tmp/stand-ins cnndm 0.1 articles.jsonl --script ../release/train_policy_tldr.py

It runs the script to the end of a first update, on a tiny model, with --max-queries scaled like the data.
"""

import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Literal

import pyarrow
import pyarrow.parquet
import transformers

from rlhf_tools.commands.command_line import run_tool
from rlhf_tools.data.text import GUTENBERG, book_row, read_text
from rlhf_tools.files import Row, read_log

ROOT = Path(__file__).resolve().parents[1]
Source = Literal["books", "tldr", "cnndm"]
ROWS = {"books": 17_868, "tldr": 116_722, "cnndm": 287_113}
BOOK_LENGTH = 6_300_000_000 // ROWS["books"]
# Runs a script with the Hub's data set replaced by a folder, and prints when it had its data, and its peak memory.
RUNNER = """
import datasets, functools, resource, runpy, sys, time
folder, alone, file = sys.argv[1:4]
load = datasets.load_dataset
datasets.load_dataset = lambda *_, split, **__: load(folder, split=split)
load(folder, split="train")  # as after the first download
if alone == "True":
    sys.modules["rlhf_tools"] = None
main = runpy.run_path(file)["main"]
read_data = main.__globals__["read_data"]
def timed(*arguments):
    started = time.perf_counter()
    result = read_data(*arguments)
    print(f"Preparing took {time.perf_counter() - started:.1f} s.")
    return result
main.__globals__["read_data"] = functools.partial(timed)
main(sys.argv[4:])
print(f"The peak was {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB.")
"""


def stand_in_rows(source: Source, count: int, texts: Path) -> Iterator[Row]:
    """No two are equal. The first two are a blank and a very short one."""
    generator = random.Random(0)
    if source == "books":
        paragraphs = str(book_row(GUTENBERG.findall(read_text(texts))[0])["text"]).split("\n")
        each = BOOK_LENGTH * len(paragraphs) // sum(map(len, paragraphs))
        yield from ({"title": "", "text": text} for text in ("", "A title. No more."))
        for number in range(count - 2):
            yield {"title": f"book {number}", "text": "\n\n".join(generator.choices(paragraphs, k=each))}
        return
    rows = read_log(texts)
    field = "post" if source == "tldr" else "article"
    yield from (rows[0] | {field: text} for text in ("", "Short."))
    for number in range(count - 2):
        row = generator.choice(rows)
        yield row | {"id": str(number), field: row[field].replace(" the ", f" the {number} ", 1)}


def write_stand_in(folder: Path, rows: Iterator[Row]) -> None:
    """A hundred rows at a time, because the run's process would start with this one's peak of memory."""
    folder.mkdir(parents=True)
    table = pyarrow.Table.from_pylist(list(islice(rows, 100)))
    with pyarrow.parquet.ParquetWriter(folder / "train.parquet", table.schema) as writer:
        while len(table):
            writer.write_table(table)
            table = pyarrow.Table.from_pylist(list(islice(rows, 100)))


def preparing(
    folder: Path,
    source: Source,
    share: float,
    texts: Path,
    /,
    task: str | None = None,
    script: Path | None = None,
    alone: bool = False,
) -> None:
    """Build in FOLDER a stand-in for SOURCE with SHARE of its rows, from TEXTS: a book, or posts or articles.

    Args:
        task: For books, sentiment or descriptiveness.
        script: The script of another checkout, to compare with. It runs with the package beside it.
        alone: Run it without the package.
    """
    data = folder / f"{source}-{share}"
    if not data.exists():
        write_stand_in(data, stand_in_rows(source, round(share * ROWS[source]), texts))
    model = folder / "model"
    if not model.exists():
        transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=12)).save_pretrained(model)
        transformers.AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(model)
    script = script or ROOT / f"train_policy_{'sentiment' if source == 'books' else 'tldr'}.py"
    settings: Row = dict(
        preset="paper", task=task or source.replace("books", "sentiment"), base_model=model, num_labels=16
    )
    settings |= dict(judge="word_list" if source == "books" else "coverage", max_queries=round(share * 250_000))
    settings |= dict(normalize_samples=8, total_episodes=8, batch_size=8, eval_episodes=8, truncate_after=0)
    settings["output_dir"] = folder / f"run-{time.time_ns()}"
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    environment = os.environ | {"HF_ASSETS_CACHE": f"{settings['output_dir']}-cache", "PYTHONPATH": str(script.parent)}
    subprocess.run([sys.executable, "-P", "-c", RUNNER, data, str(alone), script, *flags], env=environment, check=True)


if __name__ == "__main__":
    run_tool(preparing)
