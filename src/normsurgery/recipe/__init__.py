"""`load_recipe`: the options in a YAML training config."""

from __future__ import annotations

import contextlib
import difflib
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from yaml import MappingNode, Node, ScalarNode, SequenceNode

from normsurgery.notices import NormSurgeryWarning
from normsurgery.options import NAMES, PATTERNS, SWITCHES, OptionError, Options, OptionValues, suggest
from normsurgery.recipe.yaml_nodes import UnreadableYaml, read_nodes

OURS = "low_precision_norm"
COMPOSERS = {"low_precision_groupnorm": "groupnorm", "low_precision_layernorm": "layernorm"}
_ENTRIES = (OURS, *COMPOSERS)
# Launchers and Hydra configs keep the training config under one of these.
_SECTIONS = ("parameters", "trainer")
_TRUTHS = {
    **dict.fromkeys(("true", "yes", "on", "y"), True),
    **dict.fromkeys(("false", "no", "off", "n"), False),
}
_CORE_TAG = re.compile(r"tag:yaml\.org,2002:(str|bool|int|float|null|seq|map|timestamp)")


class RecipeError(OptionError):
    """A recipe cannot be read. The message names the file, the line and the key."""


def load_recipe(path: str | os.PathLike[str]) -> OptionValues:
    """Return the options in a YAML file, for `apply_low_precision_norm` or `LowPrecisionNorm`.

    The file is either a training config with an `algorithms:` block, or just the options.
    """
    try:
        return _options(read_nodes(Path(path).expanduser()), path)
    except UnreadableYaml as error:
        raise RecipeError(f"{path}{f', line {error.line}' if error.line else ''}: {error}") from None


def _options(root: Node | None, path: object) -> OptionValues:
    if not isinstance(root, MappingNode):
        _fail(root, f"expected `algorithms:` with a `{OURS}:` entry, or options such as `groupnorm: true`.")
    block = _find_block(root)
    if block is None and not any(_canonical(key, _ENTRIES) for key, _ in root.value):
        _refuse_config_without_block(root)
        return _body(root, ("_target_",))
    entries = _entries(root if block is None else block)
    if not entries:
        _fail(block, f"`algorithms` has no `{OURS}` entry. Add `{OURS}: {{}}` to it.")
    for key in _strays(root, block, entries):
        entry = next(iter(entries))
        _fail(
            key,
            f"`{key.value}` is an option of `{entry}`. Indent it under that entry, or else move it above.",
        )
    if OURS not in entries:
        return _from_composers(entries)
    if len(entries) > 1:
        others = " and ".join(name for name in entries if name != OURS)
        warnings.warn(
            f"{path}: `{OURS}` decides, so {others} can be removed.", NormSurgeryWarning, stacklevel=3
        )
    return _body(entries[OURS], ("_target_",))


def _find_block(root: MappingNode) -> Node | None:
    block = _child(root, "algorithms")
    for section in (_child(root, name) for name in _SECTIONS):
        if block is None and isinstance(section, MappingNode):
            block = _find_block(section)
    return block


def _strays(node: MappingNode, block: Node | None, entries: dict[str, Node | None]) -> Iterator[Node]:
    """Return valid options that have lost their indent, and so follow our entry in a mapping around the block."""
    last = max((body.end_mark.index for body in entries.values() if body is not None), default=0)
    is_empty = any(body is None or body.tag.endswith(":null") for body in entries.values())
    follows = False
    for key, value in node.value:
        name = _canonical(key, NAMES)
        if follows and name is not None:
            with contextlib.suppress(OptionError, UnreadableYaml):  # such as `backend: nccl`
                Options(**{name: _value(name, value)})
                yield key
        elif value.start_mark.index <= last <= value.end_mark.index:
            follows = True
            if value is not block and isinstance(value, MappingNode):
                yield from _strays(value, block, entries)
        else:
            follows = follows and is_empty


def _child(node: MappingNode, name: str) -> Node | None:
    matches = [(key, value) for key, value in node.value if _spelt(key) == _spelt(name)]
    if len(matches) > 1:
        _fail(matches[1][0], f"`{name}` is repeated. Merge it with the one on line {_line(matches[0][0])}.")
    return matches[0][1] if matches else None


def _entries(block: Node) -> dict[str, Node | None]:
    """Return our entry and Composer's, from a mapping of algorithms or a list of them."""
    pairs: list[tuple[Node, Node | None]] = []
    for item in block.value if isinstance(block, SequenceNode) else [block]:
        if not isinstance(item, MappingNode):
            pairs.append((item, None))
        else:
            pairs += item.value if _child(item, "_target_") is None else [(item, item)]
    entries: dict[str, Node | None] = {}
    for key, body in pairs:
        target = _child(body, "_target_") if isinstance(body, MappingNode) else None
        name = _canonical(str(target.value).rpartition(".")[2] if target else key, _ENTRIES)
        if name in entries:
            _fail(key, f"`{name}` is repeated. Keep one entry.")
        if name is not None:
            entries[name] = body
        elif _canonical(key, NAMES):
            _fail(key, f"`{key.value}` is an option. Indent it under `{OURS}:`.")
        elif target is None and (
            near := difflib.get_close_matches(str(key.value)[:80].lower(), _ENTRIES, 1, 0.85)
        ):
            _fail(key, f"unknown algorithm {key.value!r}. Did you mean {near[0]!r}?")
    return entries


def _refuse_config_without_block(root: MappingNode) -> None:
    keys = [key for key, _ in root.value if isinstance(key, ScalarNode)]
    for key in keys:
        if near := difflib.get_close_matches(key.value.lower(), ["algorithms", *_ENTRIES], 1, 0.8):
            _fail(key, f"unknown key {key.value!r}. Did you mean {near[0]!r}?")
    if keys and not any(
        difflib.get_close_matches(key.value.lower(), [*NAMES, "_target_"], 1, 0.75) for key in keys
    ):
        _fail(
            root,
            f"there is no `algorithms:` block, and {keys[0].value!r} is not an option. "
            f"Add `algorithms: {{{OURS}: {{}}}}`.",
        )


def _from_composers(entries: dict[str, Node | None]) -> OptionValues:
    """Each entry turns on its own norm type, and no other. As in Composer's method, every output has 16 bits."""
    # The precision is whatever autocast is using at the time.
    bodies = {COMPOSERS[name]: _body(node, ("_target_", "precision")) for name, node in entries.items()}
    active = {kind: body for kind, body in bodies.items() if body.pop("enabled", True)}
    if not active:
        return {"enabled": False}
    first, *others = active.values()
    if others and others[0] != first:
        _fail(
            list(entries.values())[1],
            f"{' and '.join(entries)} have different settings. Use one `{OURS}` entry.",
        )
    return (
        {kind: kind in active for kind in ("groupnorm", "layernorm", "rmsnorm")}
        | {"output_dtype": "autocast"}
        | first
    )


def _body(node: Node | None, ignored: tuple[str, ...]) -> OptionValues:
    if node is None or node.tag.endswith(":null"):
        return {}
    _refuse_tag(node)
    if not isinstance(node, MappingNode):
        if (truth := _truth(node)) is None:
            _fail(node, f"`{OURS}` must hold options, as in `groupnorm: true` on an indented line.")
        return {"enabled": truth}
    options: OptionValues = {}
    for key, value in node.value:
        if key.value in ignored:
            continue
        name = _canonical(key, NAMES)
        if name is None:
            shown = key.value if isinstance(key, ScalarNode) else "(not a name)"
            _fail(key, f"unknown option {shown!r}. {suggest(shown, NAMES)}")
        if name in options:
            _fail(key, f"`{key.value}` repeats the option `{name}`. Keep one of them.")
        try:
            checked = getattr(Options(**{name: _value(name, value)}), name)
        except OptionError as error:
            _fail(key, str(error))
        options[name] = list(checked) if isinstance(checked, tuple) else checked
    return options


def _value(name: str, node: Node) -> Any:
    _refuse_tag(node)
    if isinstance(node, SequenceNode):
        return [_value(name, item) for item in node.value]
    if isinstance(node, MappingNode):
        _fail(node, f"`{name}` cannot be a mapping. Write `{name}: <value>` on one line.")
    if node.tag.endswith(":null"):
        return None
    if name in SWITCHES and _truth(node) is not None:
        return _truth(node)
    if "${" in node.value:
        _fail(
            node,
            f"`{name}` holds the interpolation {node.value}. Write the value, or build the algorithm with Hydra.",
        )
    if name in (*PATTERNS, "attribute") and not node.tag.endswith(":str"):
        _fail(
            node,
            f'`{name}` takes module names, not {node.value}. If that is a name, quote it: "{node.value}".',
        )
    return node.value.strip()


def _truth(node: Node) -> bool | None:
    return _TRUTHS.get(node.value.strip().lower()) if isinstance(node, ScalarNode) else None


def _refuse_tag(node: Node) -> None:
    if not _CORE_TAG.fullmatch(node.tag):
        _fail(node, f"the tag {node.tag} is not allowed here. Write a plain value.")


def _spelt(key: Node | str) -> str:
    """Drop case and separators, so that GroupNorm, group_norm and groupnorm are one name."""
    text = key if isinstance(key, str) else key.value if isinstance(key, ScalarNode) else ""
    return re.sub(r"(?<=[a-z0-9])[\s_-]+(?=[a-z0-9])", "", text.strip().lower())


def _canonical(key: Node | str, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if _spelt(name) == _spelt(key)), None)


def _line(node: Node) -> int:
    return node.start_mark.line + 1


def _fail(node: Node | None, problem: str) -> NoReturn:
    raise UnreadableYaml(problem, None if node is None else _line(node))
