"""The names that a released script had and today's does not define. Nothing else in this project uses them.

A script that is imported, not run, calls `add_names`. A function here whose first parameter is `script` is bound to it.
"""

import functools
import importlib
import inspect
from typing import Any

from rlhf_tools.released import methods

HOMES = ("released.data", "released.models", "released.running")  # in the order in which they are searched
# Those that have only moved, by their module today.
MOVED = {
    "rlhf_tools.extras.adapters": "adapter_base unwrapped",
    "rlhf_tools.extras.chat": "to_messages",
    "rlhf_tools.extras.files": "SUFFIXES UNICODE ENCODINGS SPLITS TAB_HEADER LABELS_MIRROR download suffix_of "
    "read_text json_rows data_files data_set_rows",
    "rlhf_tools.extras.labelling": "columns_for",
    "rlhf_tools.extras.launcher": "launcher check_launcher default_threads",
    "rlhf_tools.extras.layers": "prefers_onednn cpu_matmul CpuProduct product CpuConv1D CpuLinear",
    "rlhf_tools.extras.layouts": "is_messages pointed_columns to_number pick_columns",
    "rlhf_tools.extras.memory": "memory_size",
    "rlhf_tools.extras.plots": "plot_curves",
    "rlhf_tools.extras.process": "as_switches keeping_freed_memory",
    "rlhf_tools.extras.records": "located",
    "rlhf_tools.extras.recovery": "is_whole",
    "rlhf_tools.extras.stops": "on_signal wait_for",
    "rlhf_tools.extras.tables": "MAX_ROW_CHARACTERS KNOWN_FIELD field_name csv_rows as_a_sheet",
    "rlhf_tools.released.blocks": "Layout branches_of make_layout attention mismatch decode_step compiled_decoder "
    "rows_to_keep cache_rows",
    "transformers": "AutoConfig AutoModelForCausalLM AutoModelForSequenceClassification AutoTokenizer",
}
# The reward scripts had these of the policy scripts' too.
OF_POLICIES = (
    "draw_batch policy_outputs Totals moments save_policy load_reference start_round describe update_metrics "
    "sample_rows show record_evaluation evaluate_policy save_and_evaluate PolicyTraining"
)


class Script:
    """A script's names as attributes, the released ones included."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.names = names
        self.released: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        if name not in self.names and name not in self.released:
            self.released[name] = self.find(name)
        return self.names[name] if name in self.names else self.released[name]

    def find(self, name: str) -> Any:
        for place in (place for place, names in MOVED.items() if name in names.split()):
            return getattr(importlib.import_module(place), name)
        if name in OF_POLICIES.split():
            return getattr(importlib.import_module(f"train_policy_{self.names['DEFAULT_TASK']}"), name)
        for home in () if name.startswith("_") else HOMES:
            module = importlib.import_module(f"rlhf_tools.{home}")
            if name in module.NAMES.split():
                found = getattr(module, name)
                is_bound = inspect.isfunction(found) and "script" in inspect.signature(found).parameters
                if is_bound and name[0].isupper():  # it makes a class or a value
                    return found(self)
                return functools.partial(found, self) if is_bound else found
        raise AttributeError(f"module {self.names['__name__']!r} has no attribute {name!r}")


def add_names(names: dict[str, Any]) -> None:
    script = Script(names)
    names["__getattr__"] = script.__getattr__
    methods.add_to(script)
