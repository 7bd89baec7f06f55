"""Which fields of a row the converter has used, and prompts built from several fields."""

import re
import string
from collections.abc import Iterable, Iterator
from typing import Any

from rlhf_tools.data.tables import field_name
from rlhf_tools.errors import UserError
from rlhf_tools.files import Row


class Watched(dict[str, Any]):
    """A row that notes the fields that are read."""

    def __init__(self, row: Row) -> None:
        super().__init__(row)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return super().get(name, default)


def leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Each number and text in a field, with its name as --template takes it."""
    if isinstance(value, dict):
        for name, entry in value.items():
            yield from leaves(f"{path}.{name}", entry)
    elif isinstance(value, list):
        for index, entry in enumerate(value):
            yield from leaves(f"{path}[{index}]", entry)
    elif value is not None and str(value).strip():
        yield path, value


def template_fields(template: str) -> list[str]:
    try:
        return [path for _, path, _, _ in string.Formatter().parse(template) if path is not None]
    except ValueError as error:
        raise UserError(f"--template: {error}. Write a brace that is no field twice.") from error


def steps_of(path: str) -> list[str]:
    return re.findall(r"[^.\[\]]+", path)


def look_up(row: Row, path: str) -> Any:
    """NAME, NAME.INNER or NAME[0].INNER. [-1] is the last item."""
    value: Any = row
    for step in [path] if field_name(path) in map(field_name, row) else steps_of(path) or [""]:
        if isinstance(value, list) and re.fullmatch(r"-?\d+", step) and -len(value) <= int(step) < len(value):
            value = value[int(step)]
            continue
        named = {field_name(name): entry for name, entry in value.items()} if isinstance(value, dict) else {}
        if field_name(step) not in named:
            paths = [inner for name, entry in row.items() for inner, _ in leaves(name, entry)]
            raise UserError(f"it has no column {path!r}, only {(paths or list(row))[:20]}")
        value = named[field_name(step)]
    return value


def filled(template: str, row: Row) -> str:
    text = ""
    for literal, path, _, _ in string.Formatter().parse(template):
        value = None if path is None else look_up(row, path)
        if isinstance(value, dict | list):
            raise UserError(
                f"{path} holds several values. In --template, name {list(dict(leaves(str(path), value)))[:9]}"
            )
        text += literal.replace("\\n", "\n") + ("" if value is None else str(value))
    return text


def text_of(parts: Iterable[Any]) -> str:
    return "\0".join(str(value).strip() for part in parts for _, value in leaves("", part))


def field_roles(given: Row, read: set[str], prompts: list[Any], responses: list[Any]) -> dict[str, list[str]]:
    """The fields by what became of them: prompt, responses, label or left. `read` has plain names."""
    roles: dict[str, list[str]] = {"prompt": [], "responses": [], "label": [], "left": []}
    places = {"prompt": text_of(prompts), "responses": text_of(responses)}

    def went_into(value: Any, in_part: bool = True) -> list[str]:
        texts = [str(text).strip() for path, text in leaves("", value) if not path.endswith((".role", ".from"))]
        whole = [role for role, place in places.items() if any(text in place.split("\0") for text in texts)]
        parts = [role for role, place in places.items() if any(len(x) > 3 and overlaps(x, place) for x in texts)]
        return whole or parts * in_part

    for name, value in given.items():
        if field_name(name) not in read:
            roles["left"].append(name)
        elif isinstance(value, dict) and went_into(value) and not value.keys() & {"role", "from"}:
            in_part = not went_into(value, in_part=False)  # a post may quote its title
            for inner, entry in value.items():
                for role in went_into(entry, in_part) or ["left"]:
                    roles[role].append(f"{name}.{inner}")
        elif value not in (None, "", []):
            is_prompt_part = field_name(name) in ("input", "context") and overlaps(str(value), places["prompt"])
            for role in ["prompt"] if is_prompt_part else went_into(value) or ["label"]:
                roles[role].append(name)
    return roles


def overlaps(text: str, place: str) -> bool:
    """A field may be a part of a prompt or response, or hold one, as a transcript does."""
    return text in place or any(len(piece) > 3 and piece in text for piece in place.split("\0"))
