"""shapes.yaml: shapes typed by hand, with defaults, models and imports of other files."""

import logging
import os
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from ascmm.shapes.entries import COLUMNS, DEFAULTS, PARSERS, Defaults, Sweep, parse_default, why_unused
from ascmm.shapes.table import column_name
from ascmm.shapes.text_file import TextFile, located
from ascmm.shapes.values import parse_sizes_in_file, split_shape
from ascmm.shapes.yaml_file import Node, parse_yaml

log = logging.getLogger(__name__)

ReadFile = Callable[[Path, Defaults], None]  # adds the shapes of a file that this one names


def read(file: TextFile, defaults: Defaults, read_file: ReadFile) -> Iterator[Sweep]:
    root = parse_yaml(file)
    is_mapping = isinstance(root.parsed, yaml.MappingNode)
    sections = _given(root, ["shapes", "models", "import", *DEFAULTS]) if is_mapping else {"shapes": root}
    defaults = Defaults(_default_values(sections), defaults)
    for section, node in sections.items():
        for entry in node.items():
            if section == "shapes":
                yield _read_shape(entry, defaults)
            elif section == "models":
                _read_model(entry, defaults, read_file)
            elif section == "import":
                _follow(entry, defaults, read_file)
    _warn_of_unused(defaults, sections)


def _given(node: Node, keys: Collection[str]) -> dict[str, Node]:
    """A key may be spelt in any way that a column may. A key with no value is left out, like an empty cell."""
    pairs = node.mapping(keys, spell=lambda key: COLUMNS.get(column_name(key), key.lower()))
    return {key: value for key, value in pairs.items() if not value.is_null}


def _read_shape(entry: Node, defaults: Defaults) -> Sweep:
    nodes = _given(entry, [*PARSERS, "shape"]) if isinstance(entry.parsed, yaml.MappingNode) else {"shape": entry}
    if "shape" in nodes:
        if nodes.keys() & set("mnk"):
            raise entry.error("give either shape, or m, n and k")
        nodes |= _split(nodes.pop("shape"))
    if "m" in nodes:  # which may be a list here
        defaults = Defaults({"m": _sizes(nodes.pop("m"), "m")}, defaults)
    fields = {key: node.parse(PARSERS[key]) for key, node in nodes.items()}
    with located(entry.path, entry.line):
        return defaults.expand(**fields)


def _split(shape: Node) -> dict[str, Node]:
    """The sizes of `[128, 512, 512]` or `128x512x512`."""
    if isinstance(shape.parsed, yaml.ScalarNode):
        sizes, mark = shape.parse(split_shape), shape.parsed.start_mark
        return {key: Node(shape.path, yaml.ScalarNode("", size, mark, style="'")) for key, size in sizes.items()}
    if len(shape.items()) != 3:
        raise shape.error(f"a shape is three sizes, [M, N, K], but this has {len(shape.items())}")
    return dict(zip("mnk", shape.items(), strict=True))


def _read_model(entry: Node, defaults: Defaults, read_file: ReadFile) -> None:
    nodes = {"config": entry} if isinstance(entry.parsed, yaml.ScalarNode) else _given(entry, ["config", *DEFAULTS])
    if "config" not in nodes:
        raise entry.error("a model needs `config`, the path of its config.json")
    values = _default_values(nodes)
    if "dtype" in values:  # a model is often served in another dtype than its config names
        values["served_dtype"] = values["dtype"]
    defaults = Defaults(values, defaults)
    _follow(nodes["config"], defaults, read_file)
    _warn_of_unused(defaults, {key: node for key, node in nodes.items() if key != "dtype"})


def _follow(link: Node, defaults: Defaults, read_file: ReadFile) -> None:
    text = link.parse(str)
    if "\0" in text:
        raise link.error("a path cannot hold a null character")
    path = os.path.expanduser(text.replace("\\", "/"))  # noqa: PTH111, since Path's raises on an unknown user
    with located(link.path, link.line):
        read_file(link.path.parent / path, defaults)


def _default_values(nodes: dict[str, Node]) -> dict[str, Any]:
    return {
        key: _sizes(nodes[key], key) if key in ("m", "tp") else nodes[key].parse(partial(parse_default, key))
        for key in DEFAULTS
        if key in nodes
    }


def _warn_of_unused(defaults: Defaults, nodes: dict[str, Node]) -> None:
    for key, node in nodes.items():
        if key in defaults.unused:
            log.warning("%s, line %d: %s has no effect: %s", node.path, node.line, key, why_unused(key))


def _sizes(node: Node, what: str) -> tuple[int, ...]:
    if not node.items():
        raise node.error(f"{what} is empty")
    sizes = (size for item in node.items() for size in item.parse(partial(parse_sizes_in_file, what=what)))
    return tuple(dict.fromkeys(sizes))
