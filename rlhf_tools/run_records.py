"""Load groups of runs, from folders or from wandb."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from rlhf_tools.errors import UserError

Row = dict[str, Any]


@dataclass
class Record:
    name: str
    settings: Row
    finished: bool
    updates: list[Row]
    reward_steps: list[Row] = field(default_factory=list)
    samples: list[Row] = field(default_factory=list)
    evaluations: list[Row] = field(default_factory=list)  # of --eval-interval
    held_out: Row = field(default_factory=dict)  # the final policy's results
    code: dict[str, str] = field(default_factory=dict)  # the text of each file, by its role
    reward_model: Row = field(default_factory=dict)  # its results on held-out labels


@dataclass
class Group:
    name: str
    runs: list[Record]

    @property
    def finished(self) -> list[Record]:
        return [run for run in self.runs if run.finished]


def read_log(path: Path) -> list[Row]:
    """Without a last line that a crash has torn."""
    lines = path.read_text(encoding="utf-8-sig").strip().splitlines() if path.exists() else []
    whole = lines if not lines or lines[-1].endswith("}") else lines[:-1]
    return [json.loads(line) for line in whole if line.strip()]


def with_summary(record: Record, summary: Row) -> Record:
    """Without the share of positive judgements, where the judge's sign means nothing."""
    record.held_out = summary.get("after") or record.held_out
    record.reward_model = summary.get("reward_model") or {}
    if not summary.get("judge_has_sign", "sst-2" in str(record.settings.get("judge"))):  # where it is not recorded
        for row in record.held_out, *record.updates, *record.evaluations:
            for name in "judge_positive", "objective/judge_positive", "eval/judge_positive":
                row.pop(name, None)
    return record


def folder_runs(folder: Path) -> list[Record]:
    """A sweep's run that died before it made its folder has left only its log."""
    runs = []
    for run in sorted(
        {p.parent for p in folder.rglob("args.json")} | {p.with_suffix("") for p in folder.rglob("seed*.log")}
    ):
        try:
            settings = json.loads((run / "args.json").read_bytes()) if (run / "args.json").exists() else {}
            names = ("metrics", "reward_metrics", "samples", "eval_metrics")
            logs = [read_log(run / f"{name}.jsonl") for name in names]
            summary = json.loads((run / "summary.json").read_bytes()) if (run / "summary.json").exists() else None
            if not isinstance(settings, dict) or not all(isinstance(row, dict) for log in logs for row in log):
                raise ValueError("it does not hold JSON objects")
        except ValueError as error:
            raise UserError(f"a file in {run} is damaged: {error}.") from error
        files = {role: run / f"code/{role}.py" for role in settings.get("code", {})} | {"script": run / "script.py"}
        code = {role: path.read_text("utf-8", "replace") for role, path in files.items() if path.exists()}
        updates, steps, samples, evaluations = logs
        record = Record(str(run), settings, summary is not None, updates, steps, samples, evaluations, code=code)
        runs.append(with_summary(record, summary or {}))
    return runs


def wandb_filter(source: str) -> tuple[str, Row]:
    """wandb:ENTITY/PROJECT?KEY=VALUE&KEY=VALUE, with keys of the config."""
    path, _, query = source.removeprefix("wandb:").partition("?")
    if path.count("/") != 1:
        raise UserError(f"{source} must have the form wandb:ENTITY/PROJECT?KEY=VALUE.")

    def typed(text: str) -> Any:
        try:
            return json.loads(text)
        except ValueError:
            return text

    return path, {f"config.{key}": text if key == "git_commit" else typed(text) for key, text in parse_qsl(query)}


def wandb_runs(source: str) -> list[Record]:
    import wandb

    def last_per_step(history: list[Row], key: str) -> list[Row]:
        """A resumed run has sent the rows after its checkpoint twice."""
        rows = {row["global_step"]: row for row in history if row.get(key) is not None}
        return [{k: v for k, v in rows[step].items() if v is not None and k[0] != "_"} for step in sorted(rows)]

    def part_of(row: Row, section: str) -> Row:
        return {key.removeprefix(f"{section}/"): row[key] for key in row if key.startswith(f"{section}/")}

    runs, (path, filters) = [], wandb_filter(source)
    try:
        for run in wandb.Api().runs(path, filters):
            history = list(run.scan_history())
            updates, steps = (last_per_step(history, key) for key in ("objective/kl", "train_reward/minibatch/loss"))
            record = Record(run.name, dict(run.config), run.state == "finished", updates, steps)
            record.evaluations = last_per_step(history, "eval/kl")
            for row in record.evaluations[-1:]:
                record.held_out = part_of(row, "eval")
            last = {key: value for row in history for key, value in row.items() if value is not None}
            summary = {name: part_of(last, name) for name in ("after", "reward_model")}
            runs.append(with_summary(record, summary))
    except (wandb.Error, ValueError, OSError) as error:
        raise UserError(f"cannot read {source}: {error}") from error
    return runs


def load_group(source: str) -> Group:
    runs = wandb_runs(source) if source.startswith("wandb:") else folder_runs(Path(source))
    if not runs:
        raise UserError(f"{source} holds no run.")
    return Group(source, runs)
