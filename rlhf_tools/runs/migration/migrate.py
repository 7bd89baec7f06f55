"""Turns a stopped run of an earlier release into one of format 2, when it is resumed.

The new files are first written to a folder of their own, which one rename declares whole. Only then do they take the
old ones' places, args.json last. So after a kill at any point, the next resume either starts afresh or completes that.
"""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import filelock
import torch

from rlhf_tools.files import Row, read_json, read_log, write_json
from rlhf_tools.runs.migration.old_checkpoints import old_checkpoints, upgraded_state
from rlhf_tools.runs.migration.old_data import rebuilt_inputs
from rlhf_tools.runs.migration.old_records import upgraded_record
from rlhf_tools.runs.migration.old_split import labels_with_sides

STAGED = ".migrated"


def stage_files(script: Any, args: Any, record: Row, inputs: Any) -> None:
    folder = Path(args.output_dir)
    files = upgraded_state(folder)
    if args.labels and files:
        counts = files["checkpoints/last.pt"]["rounds"][-1].get("labels", {})
        now = script.sorted_labels(args, inputs.data.labels, inputs.data.notes["labels_read"]).counts()
        script.require(counts in ({}, now), f"--labels {args.labels} has changed: the run had {counts}.")
    rows = labels_with_sides(read_log(folder / "labels.jsonl"), inputs, args.held_out_fraction)
    facts = {"format_version": 2, "open_settings": [], "digests": record["digests"] | inputs.digests}
    with script.atomic(folder / STAGED) as staged:
        (staged / "checkpoints").mkdir(parents=True)
        for name, content in files.items():
            torch.save(content, staged / name)
        inputs.data.save(staged / "prepared_data.jsonl")
        (staged / "labels.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        write_json(staged / "args.json", vars(args) | record | facts)


def replace_files(script: Any, args: Any, record: Row, inputs: Any) -> Row:
    folder = Path(args.output_dir)
    staged = folder / STAGED
    with script.blame(f"cannot migrate {folder}"), filelock.FileLock(folder / ".lock", timeout=0):
        if not staged.exists():
            stage_files(script, args, record, inputs)
        (folder / "checkpoints").mkdir(exist_ok=True)
        for path in [*staged.glob("checkpoints/*"), *staged.glob("*.jsonl"), staged / "args.json"]:
            path.replace(folder / path.relative_to(staged))
        shutil.rmtree(staged)
        for path in old_checkpoints(folder):
            path.unlink()
    script.say(f"{folder} is of an earlier release, and now has today's format.")
    return read_json(folder / "args.json")


def migrate(args: Any, definitions: Row) -> Row:
    """`definitions` are the globals of the script that resumes. All processes call this, and get the new args.json."""
    script = SimpleNamespace(**definitions)
    record = upgraded_record(script.on_main(script.read_json, Path(args.output_dir, "args.json")))
    script.require(record["format_version"] == 1, f"{args.output_dir} is of a later release. Upgrade the package.")
    script.require_same({"stage": script.STAGE}, record["digests"], {})
    if "centre_scores" in record:
        args.centre_scores = record["centre_scores"]
    if record["labeler"] == "browser":
        args.labeler = "browser"
    return script.on_main(replace_files, script, args, record, rebuilt_inputs(script, args, record))
