"""shapes.yaml: shapes typed by hand, with defaults, models and imports of other files."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ascmm.records import Shape
from ascmm.shapes.text_file import TextFile, located
from ascmm.shapes.values import FIELDS, Defaults, parse_sizes_in_file, split_shape
from ascmm.shapes.yaml_file import Node, parse_yaml

DEFAULT_KEYS = ("dtype", "layout", "m", "tp")
ReadFile = Callable[[Path, Defaults], Iterator[Shape]]  # reads a file that this one names


def read(file: TextFile, defaults: Defaults, read_file: ReadFile) -> Iterator[Shape]:
    root = parse_yaml(file)
    is_mapping = isinstance(root.value, dict)
    sections = root.given(["shapes", "models", "import", *DEFAULT_KEYS]) if is_mapping else {"shapes": root}
    defaults = _with_defaults(defaults, sections)
    for section, node in sections.items():
        for entry in node.items():
            if section == "shapes":
                yield from _read_shape(entry, defaults)
            elif section == "models":
                yield from _read_model(entry, defaults, read_file)
            elif section == "import":
                yield from _follow(entry, defaults, read_file)


def _read_shape(entry: Node, defaults: Defaults) -> list[Shape]:
    nodes = entry.given([*FIELDS, "shape"]) if isinstance(entry.value, dict) else {"shape": entry}
    if "shape" in nodes:
        if nodes.keys() & set("mnk"):
            raise entry.error("give either shape, or m, n and k")
        nodes |= _split(nodes.pop("shape"))
    defaults = _with_defaults(defaults, nodes)
    fields = {key: node.parse(FIELDS[key]) for key, node in nodes.items() if key not in DEFAULT_KEYS}
    with located(entry.path, entry.line):
        return defaults.expand(**fields)


def _split(shape: Node) -> dict[str, Node]:
    """The sizes of `[128, 512, 512]` or `128x512x512`."""
    if isinstance(shape.value, str):
        return {key: replace(shape, value=size) for key, size in shape.parse(split_shape).items()}
    if len(shape.items()) != 3:
        raise shape.error(f"a shape is three sizes, [M, N, K], but this has {len(shape.items())}")
    return dict(zip("mnk", shape.items(), strict=True))


def _read_model(entry: Node, defaults: Defaults, read_file: ReadFile) -> Iterator[Shape]:
    nodes = {"config": entry} if isinstance(entry.value, str) else entry.given(["config", *DEFAULT_KEYS])
    if "config" not in nodes:
        raise entry.error("a model needs `config`, the path of its config.json")
    defaults = _with_defaults(defaults, nodes)
    for shape in _follow(nodes["config"], defaults, read_file):
        # A model is often served in another dtype than its config names, so the entry's own comes first.
        dtype = defaults.dtype if "dtype" in nodes else shape.problem.dtype
        yield replace(shape, problem=replace(shape.problem, dtype=dtype, out_dtype=""))


def _follow(link: Node, defaults: Defaults, read_file: ReadFile) -> Iterator[Shape]:
    text = link.parse(str)
    if "\0" in text:
        raise link.error("a path cannot hold a null character")
    path = os.path.expanduser(text.replace("\\", "/"))  # noqa: PTH111, since Path's raises on an unknown user
    with located(link.path, link.line):
        yield from read_file(link.path.parent / path, defaults)


def _with_defaults(defaults: Defaults, nodes: dict[str, Node]) -> Defaults:
    changes: dict[str, Any] = {key: nodes[key].parse(FIELDS[key]) for key in ("dtype", "layout") if key in nodes}
    changes |= {key: _sizes(nodes[key], key) for key in ("m", "tp") if key in nodes}
    return replace(defaults, **changes)


def _sizes(node: Node, what: str) -> tuple[int, ...]:
    if not node.items():
        raise node.error(f"{what} is empty")
    sizes = (size for item in node.items() for size in item.parse(partial(parse_sizes_in_file, what=what)))
    return tuple(dict.fromkeys(sizes))
