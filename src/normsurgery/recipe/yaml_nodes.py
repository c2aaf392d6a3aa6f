"""Reading a YAML file as far as its nodes. No object is ever constructed, so no code can run."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import charset_normalizer
import yaml

LARGEST_FILE = 256 << 10  # bytes
MOST_VALUES = 100_000  # with aliases expanded
MOST_CHARACTERS = 1 << 20  # likewise
DEEPEST_NESTING = 64
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


class UnreadableYaml(ValueError):
    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem)
        self.line = line


class _MergingLoader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: str | None) -> yaml.MappingNode:
        """Resolve `<<`, and drop what it overrides. Keys that the mapping itself repeats stay, to be reported."""
        node = super().compose_mapping_node(anchor)
        own = [(key, value) for key, value in node.value if not key.tag.endswith(":merge")]
        self.flatten_mapping(node)
        last_of_each = {str(key.value): (key, value) for key, value in node.value}
        for key, _ in own:
            last_of_each.pop(str(key.value), None)
        node.value = [*last_of_each.values(), *own]
        return node


def read_nodes(path: Path) -> yaml.Node | None:
    with path.open("rb") as file:
        data = file.read(LARGEST_FILE + 1)
    if len(data) > LARGEST_FILE:
        raise UnreadableYaml(f"the file is larger than the limit of {LARGEST_FILE >> 10} KiB.")
    decoded = charset_normalizer.from_bytes(data, cp_isolation=ENCODINGS, threshold=1.0).best()
    if decoded is None:
        raise UnreadableYaml("not a YAML text file: it is not in UTF-8, UTF-16, UTF-32 or Windows-1252.")
    try:
        text = str(decoded).replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page
        _check_size(text)
        return yaml.compose(text, _MergingLoader)
    except yaml.MarkedYAMLError as error:
        hint = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        if "alias" in f"{error.context} {error.problem}":
            hint = " Put a glob that starts with * in quotes."
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise UnreadableYaml(f"not valid YAML: {problem}.{hint}", _line(error.problem_mark)) from None
    except yaml.YAMLError as error:
        raise UnreadableYaml(f"not a YAML text file: {error}") from None


def _line(mark: Any) -> int | None:
    return None if mark is None else mark.line + 1


def _check_size(text: str) -> None:
    """Count values from the parser's events, so that a runaway file is refused before it is built."""
    values, characters, sizes, unfinished = 0, 0, {}, []
    for event in yaml.parse(text, yaml.SafeLoader):
        line, more = _line(event.start_mark), (0, 0)
        if isinstance(event, yaml.CollectionStartEvent):
            unfinished.append((event.anchor, values, characters))
            sizes[event.anchor], more = (MOST_VALUES, 0), (1, 0)  # an alias inside its own anchor never ends
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before = unfinished.pop()
            sizes[anchor] = values - values_before, characters - characters_before
        elif isinstance(event, yaml.AliasEvent):
            more = sizes.get(event.anchor, (1, 0))
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = more = 1, len(event.value)
        values, characters = values + more[0], characters + more[1]
        if values > MOST_VALUES or characters > MOST_CHARACTERS:
            limit = f"{MOST_VALUES:,} values" if values > MOST_VALUES else f"{MOST_CHARACTERS:,} characters"
            raise UnreadableYaml(f"with aliases expanded, it holds more than the limit of {limit}.", line)
        if len(unfinished) > DEEPEST_NESTING:
            raise UnreadableYaml(f"it nests deeper than the limit of {DEEPEST_NESTING} levels.", line)
