"""An old run's args.json and summary.json, in today's terms."""

from rlhf_tools.files import Row

MOVED = ("legacy_data", "inherited", "stage", "algorithm", "mixed_precision", "labels_digest", "queries_digest")


def upgraded_record(saved: Row) -> Row:
    """Its `data_version` says whose rules read and split its data: 1 to 3, for releases 0.1 to 0.3."""
    if saved.get("format_version") != 1:
        return saved
    record = {name: value for name, value in saved.items() if name not in MOVED}
    is_policy = "total_episodes" in saved
    record["data_version"] = 1 if saved.get("legacy_data", True) else saved.get("data_version", 2)
    if is_policy:
        record.setdefault("centre_scores", False)
    record["paths"] = {name: path for name, path in saved.get("paths", {}).items() if path}
    if str(saved.get("labeler")).endswith("label_in_browser.py:ask"):
        record["labeler"] = "browser"
        record["paths"].pop("labeler", None)
    record["digests"] = {
        "labels": saved.get("labels_digest"),
        "queries": saved.get("queries_digest"),
        "stage": "policy" if is_policy else "reward",
        "algorithm": saved.get("algorithm") or "experiment",
        "mixed_precision": saved.get("mixed_precision", "no"),
    }
    return record


def upgraded_summary(settings: Row, summary: Row) -> Row:
    """The held-out KL is from the model that the run started with, and `raw_score` is that of --reward."""
    if settings.get("format_version") != 1:
        return summary
    summary = dict(summary)
    for stage in summary.keys() & {"before", "after"}:
        results = summary[stage] = dict(summary[stage] or {})
        if "kl_initial" in results:
            results["kl"] = results.pop("kl_initial")
        if settings.get("reward") and "score" in results:
            results["raw_score"] = results["score"]
        if not summary.get("judge_has_sign", True):
            results.pop("judge_positive", None)
    return summary
