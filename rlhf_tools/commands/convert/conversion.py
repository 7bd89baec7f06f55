"""What has been read from the rows so far: the labels or prompts, the fields that they used, and what was skipped."""

from collections import Counter
from dataclasses import dataclass, field

from rlhf_tools.commands.convert.converted import responses_of, without_repeat, written
from rlhf_tools.commands.convert.field_use import look_up
from rlhf_tools.commands.convert.found import PROMPT_FIELDS, Found
from rlhf_tools.commands.convert.request import NAME_THEM, Request, read_given
from rlhf_tools.data.tables import field_name
from rlhf_tools.errors import UserError, printable
from rlhf_tools.files import Row


def columns_beside_a_prompt(row: Row, left: list[str]) -> Row:
    """Reward functions may take whatever is no part of the prompt. `left` has the fields that it did not read."""
    columns = {}
    for name, value in row.items():
        is_in_the_prompt = name not in left and field_name(name) in PROMPT_FIELDS and name != "turns"
        is_a_name_of_ours = field_name(name) in ("prompt", "query", "messages")
        if not is_in_the_prompt and not is_a_name_of_ours:
            columns[name] = value
    return columns


@dataclass
class Conversion:
    found: list[Found] = field(default_factory=list)
    beside: list[Row] = field(default_factory=list)  # the columns that go with each
    layouts: Counter[str] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)
    used: dict[str, None] = field(default_factory=dict)  # this and the next are fields, in the file's order
    unused: dict[str, None] = field(default_factory=dict)

    def add(self, request: Request, row: Row, keep: tuple[str, ...], drop_repeated_prompt: bool) -> None:
        layout, entries, left = read_given(request, row)
        self.layouts[layout] += 1
        beside = {name: look_up(row, name) for name in keep}
        beside |= {name: value for name, value in row.items() if field_name(name) == "split"}
        if layout == "prompts":
            beside |= columns_beside_a_prompt(row, left)
        left = [name for name in left if name not in beside]
        self.used.update(dict.fromkeys(name for name in row if name not in left))
        self.unused.update(dict.fromkeys(left))
        for entry in entries:
            if isinstance(entry, str):
                self.skipped[entry] += 1
            elif not entry.prompt and layout == "prompts":  # a label without one is the script's to refuse
                self.skipped["without a prompt"] += 1
            else:
                self.found.append(without_repeat(entry) if drop_repeated_prompt else entry)
                self.beside.append(beside)

    def check(self, request: Request) -> None:
        if len(self.layouts) > 1 and self.layouts.keys() & {"prompts", "ratings"}:
            raise UserError(f"its rows hold different things: {dict(self.layouts)}. Convert them separately")
        if not self.found:
            raise UserError(f"none of its {self.layouts.total()} rows is usable: {dict(self.skipped)}")
        texts = {str(text).lower() for found in self.found for text in responses_of(found).values()}
        are_pointers = texts <= {"true", "false"} or texts <= {"0", "1", "2"}
        if are_pointers and len(texts) > 1 and not request.named():
            raise UserError(f"its responses are only truth values or indices. {NAME_THEM}")

    @property
    def left(self) -> list[str]:
        return [name for name in self.unused if name not in self.used]

    def rows(self) -> list[Row]:
        return [beside | written(found) for beside, found in zip(self.beside, self.found, strict=True)]

    def report(self) -> str:
        fields = f"Used: {', '.join(self.used)}. Not used: {', '.join(self.left) or 'none'}."
        if any(found.completion for found in self.found):
            fields += " A dialogue's last answer is no part of its prompt, and is in the column `completion`."
        reasons = "".join(f"; {count} {reason}" for reason, count in self.skipped.items())
        counts = f"{len(self.found)} converted, {self.skipped.total()} skipped{reasons}"
        entries = f"{self.layouts.total()} rows hold {len(self.found) + self.skipped.total()} entries: {counts}."
        return printable(f"Layout: {', '.join(self.layouts)}.\n{fields}\n{entries}")
