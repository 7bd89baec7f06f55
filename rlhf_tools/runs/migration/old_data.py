"""An old run kept no data. This prepares it again by that release's rules, so that the same queries are held out."""

import copy
from typing import Any

from rlhf_tools.files import Row
from rlhf_tools.runs.migration.old_rules import OldRules
from rlhf_tools.runs.migration.old_split import Found, choose_sides


def rebuilt_inputs(script: Any, args: Any, record: Row) -> Any:
    """The script's Inputs, without scorers, for the upgraded `record` of an old run. All processes call this."""
    base = script.load_language_model(args, args.base_model)
    codec = script.load_codec(args, base.model)
    script.find_marks(args, codec)
    rules = OldRules(script, args, codec, record["data_version"])
    digests = {name: record["digests"][name] for name in ("labels", "queries")}

    def read(function: Any, *arguments: Any) -> Any:
        with script.blame("this run of an earlier release needs its data once more"):
            return function(*arguments)

    labels: list[Any] = []
    labelled: list[Found] = []
    count = 0
    if args.labels:
        labels, labelled, count = script.on_main(read, rules.read_labels, digests["labels"])
    if args.queries:
        found = script.on_main(read, rules.read_queries)
    else:
        found = [copy.deepcopy(each) for each in labelled if each.query.tokens]
    found = found or rules.write_queries(base)
    choose_sides(found, args.held_out_fraction, labelled if rules.version > 1 else [])
    queries: dict[tuple[bytes, str], Any] = {}
    for each in found:
        queries.setdefault(rules.identity(each.query), each.query)

    data = script.Data(digests | {"labels_read": count}, labels, list(queries.values()))
    trained = [query for query in data.queries if not query.held_out]
    held_out = [query for query in data.queries if query.held_out]
    return script.Inputs(codec, base, data, trained, held_out, data.notes | {"base_model": script.digest_of(base)})
