"""shapes.yaml: shapes typed by hand, with defaults, models and imports. Its values remember their lines.

Scalars stay text, for the caller to parse: YAML's own guesses would read `0512` as 330 and `no` as false.
"""

import difflib
import os
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from reprlib import repr as brief
from typing import NamedTuple, TypeVar

import yaml

from ascmm.errors import InputError
from ascmm.shapes.entries import COLUMNS, DEFAULTS, PARSERS, Defaults, Sweep, parse_default
from ascmm.shapes.table import column_name
from ascmm.shapes.text_file import TextFile, open_text
from ascmm.shapes.values import GROUPED, parse_sizes, split_shape

T = TypeVar("T")
ReadFile = Callable[[Path, Defaults], None]  # adds the shapes of a file that this one names

MAX_YAML_DEPTH = 20
MAX_YAML_VALUES = 500_000  # an alias counts as all that it stands for
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_NULLS = ("", "~", "null", "Null", "NULL")


class Node(NamedTuple):
    """A value in a file. Each accessor raises an InputError with file and line if it is of another kind."""

    file: TextFile
    parsed: yaml.Node

    @property
    def line(self) -> int:
        return self.parsed.start_mark.line + 1

    @property
    def is_null(self) -> bool:
        return isinstance(self.parsed, yaml.ScalarNode) and not self.parsed.style and self.parsed.value in _NULLS

    def error(self, message: str) -> InputError:
        return self.file.error(message, self.line)

    def parse(self, parser: Callable[[str], T]) -> T:
        """A single value, through a parser that raises InputError."""
        if self.is_null or not isinstance(self.parsed, yaml.ScalarNode):
            raise self.error("a value is missing" if self.is_null else "expected a single value")
        with self.file.at(self.line):
            return parser(self.parsed.value.strip())

    def items(self) -> "list[Node]":
        """A list's items. A lone value stands for a list of one, and no value for an empty one."""
        if isinstance(self.parsed, yaml.SequenceNode):
            return [Node(self.file, item) for item in self.parsed.value]
        return [] if self.is_null else [self]

    def mapping(self, keys: Collection[str], spell: Callable[[str], str] = str.lower) -> "dict[str, Node]":
        """A mapping that has no keys but these. `spell` turns a key as it was typed into one of them."""
        if not isinstance(self.parsed, yaml.MappingNode):
            raise self.error(f"expected `key: value` pairs, with keys among {', '.join(keys)}")
        pairs: dict[str, Node] = {}
        for typed, value in self.parsed.value:
            if (key := (place := Node(self.file, typed)).parse(spell)) in pairs:
                raise place.error(f"the key {brief(key)} appears twice")
            if key not in keys and key != "<<":
                raise place.error(f"unknown key {brief(key)}; {_advise(key, keys)}")
            pairs[key] = Node(self.file, value)
        for merged in pairs.pop("<<").items() if "<<" in pairs else []:
            pairs = merged.mapping(keys, spell) | pairs
        return pairs


def read(file: TextFile, defaults: Defaults, read_file: ReadFile) -> Iterator[Sweep]:
    sections = _given(_parse(file), ["shapes", "models", "import", *DEFAULTS], bare="shapes")
    defaults = _defaults(sections, defaults)
    for section, node in sections.items():
        for entry in node.items():
            if section == "shapes":
                yield _read_shape(entry, defaults)
            elif section == "models":
                _read_model(entry, defaults, read_file)
            elif section == "import":
                _follow(entry, defaults, read_file)
    defaults.warn_of_unused()


def _given(node: Node, keys: Collection[str], bare: str) -> dict[str, Node]:
    """The keys that have a value, spelt in any way that a column may be. A value with no key is that of `bare`."""
    if not isinstance(node.parsed, yaml.MappingNode):
        return {bare: node}
    pairs = node.mapping(keys, spell=lambda key: COLUMNS.get(column_name(key), key.lower()))
    return {key: value for key, value in pairs.items() if not value.is_null}


def _defaults(nodes: dict[str, Node], outer: Defaults) -> Defaults:
    given = {key: node for key, node in nodes.items() if key in DEFAULTS}
    values = {
        key: _sizes(node, key) if key in ("m", "tp") else node.parse(partial(parse_default, key))
        for key, node in given.items()
    }
    return Defaults(values, outer, {key: f"{node.file.path}, line {node.line}: {key}" for key, node in given.items()})


def _sizes(node: Node, what: str) -> tuple[int, ...]:
    def parse(text: str) -> tuple[int, ...]:
        if len(sizes := parse_sizes(text, what)) > 1 and GROUPED.fullmatch(text):  # 16,384 is one number for n and k
            raise InputError(f"{what} {brief(text)} may be one number or several; remove the separator, or use [a, b]")
        return sizes

    if not node.items():
        raise node.error(f"{what} is empty")
    return tuple(dict.fromkeys(size for item in node.items() for size in item.parse(parse)))


def _read_shape(entry: Node, defaults: Defaults) -> Sweep:
    nodes = _given(entry, [*PARSERS, "shape"], bare="shape")
    if "shape" in nodes:
        if nodes.keys() & set("mnk"):
            raise entry.error("give either shape, or m, n and k")
        nodes |= _split(nodes.pop("shape"))
    if "m" in nodes:  # which may be a list here
        defaults = Defaults({"m": _sizes(nodes.pop("m"), "m")}, defaults)
    fields = {key: node.parse(PARSERS[key]) for key, node in nodes.items()}
    with entry.file.at(entry.line):
        return defaults.expand(**fields)


def _split(shape: Node) -> dict[str, Node]:
    """The sizes of `[128, 512, 512]` or `128x512x512`."""
    if isinstance(shape.parsed, yaml.ScalarNode):
        sizes, mark = shape.parse(split_shape), shape.parsed.start_mark
        return {key: Node(shape.file, yaml.ScalarNode("", size, mark, style="'")) for key, size in sizes.items()}
    if len(shape.items()) != 3:
        raise shape.error(f"a shape is three sizes, [M, N, K], but this has {len(shape.items())}")
    return dict(zip("mnk", shape.items(), strict=True))


def _read_model(entry: Node, defaults: Defaults, read_file: ReadFile) -> None:
    nodes = _given(entry, ["config", *DEFAULTS], bare="config")
    if "config" not in nodes:
        raise entry.error("a model needs `config`, the path of its config.json")
    own = _defaults(nodes, defaults)
    served = {"served_dtype": own["dtype"]} if "dtype" in nodes else {}  # which outranks the config's
    _follow(nodes["config"], Defaults(served, own), read_file)
    own.warn_of_unused()


def _follow(link: Node, defaults: Defaults, read_file: ReadFile) -> None:
    text = link.parse(str)
    if "\0" in text:
        raise link.error("a path cannot hold a null character")
    path = os.path.expanduser(text.replace("\\", "/"))  # noqa: PTH111, since Path's raises on an unknown user
    with link.file.at(link.line):
        read_file(link.file.path.parent / path, defaults)


def load_yaml(path: Path) -> Node:
    """For YAML files of other kinds."""
    with open_text(path) as file:
        return _parse(file)


def _parse(file: TextFile) -> Node:
    text = file.text().replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page
    try:
        _check_limits(file, text)
        documents = [node for each in yaml.compose_all(text, _LOADER) if not (node := Node(file, each)).is_null]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        message = f"not valid YAML: {error.problem}"
        if error.context_mark:
            message += f" ({error.context} from line {error.context_mark.line + 1})"
        if "\t" in "".join(text.split("\n")[line - 1 : line]):
            message += "; indent with spaces, not tabs"
        raise file.error(message, line) from None
    except yaml.reader.ReaderError as error:
        raise file.error(f"not valid YAML: {error.reason}") from None
    if len(documents) > 1:
        raise documents[1].error("a second YAML document starts here; remove the `---` above it")
    if not documents:
        raise file.error("the file holds no value")
    return documents[0]


def _check_limits(file: TextFile, text: str) -> None:
    """Counts the depth and the values before any tree is built: `compose` overflows the C stack on deep nesting."""
    size_of: dict[str | None, int] = {}  # by anchor
    values, enclosing = 0, []
    for event in yaml.parse(text, _LOADER):
        if isinstance(event, yaml.AliasEvent):
            values += size_of.get(event.anchor, 0)
        elif isinstance(event, yaml.NodeEvent):
            enclosing.append((event.anchor, values))
            size_of[event.anchor] = MAX_YAML_VALUES  # until its end is seen: an alias inside it would never end
            values += 1 + len(getattr(event, "value", "")) // 20  # a long text counts as several
        if isinstance(event, yaml.ScalarEvent | yaml.CollectionEndEvent):
            anchor, values_before = enclosing.pop()
            size_of[anchor] = values - values_before
        if len(enclosing) > MAX_YAML_DEPTH or values > MAX_YAML_VALUES:
            limit = f"{MAX_YAML_DEPTH} levels of nesting, or {MAX_YAML_VALUES:,} values with aliases expanded"
            assert event.start_mark
            raise file.error(f"the file is over the limit of {limit}", event.start_mark.line + 1)


def _advise(key: str, keys: Collection[str]) -> str:
    if "\N{FULLWIDTH COLON}" in key or "\N{FULLWIDTH COMMA}" in key:
        return "type colons and commas in their narrow, English form"
    if ":" in key:
        return "put a space after the colon"
    close = difflib.get_close_matches(key, keys, n=1)
    return f"did you mean {close[0]!r}?" if close else f"the keys here are {', '.join(keys)}"
