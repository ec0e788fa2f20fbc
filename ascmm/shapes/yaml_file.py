"""A YAML file whose values remember their lines, within limits on size, nesting and aliases.

Scalars stay text, for the caller to parse: YAML's own guesses would read `0512` as 330 and `no` as false.
"""

import difflib
from collections.abc import Callable, Collection
from pathlib import Path
from reprlib import repr as brief
from typing import NamedTuple, TypeVar

import yaml

from ascmm.errors import InputError
from ascmm.shapes.text_file import TextFile, error_at, located, open_text

T = TypeVar("T")

MAX_YAML_DEPTH = 20
MAX_YAML_VALUES = 500_000  # an alias counts as all that it stands for
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_NULLS = ("", "~", "null", "Null", "NULL")


class Node(NamedTuple):
    """A value in a file. Each accessor raises an InputError with file and line if it is of another kind."""

    path: Path
    parsed: yaml.Node

    @property
    def line(self) -> int:
        return self.parsed.start_mark.line + 1

    @property
    def is_null(self) -> bool:
        return isinstance(self.parsed, yaml.ScalarNode) and not self.parsed.style and self.parsed.value in _NULLS

    def error(self, message: str) -> InputError:
        return error_at(self.path, self.line, message)

    def parse(self, parser: Callable[[str], T]) -> T:
        """A single value, through a parser that raises InputError."""
        if self.is_null or not isinstance(self.parsed, yaml.ScalarNode):
            raise self.error("a value is missing" if self.is_null else "expected a single value")
        with located(self.path, self.line):
            return parser(self.parsed.value.strip())

    def items(self) -> "list[Node]":
        """A list's items. A lone value stands for a list of one, and no value for an empty one."""
        if isinstance(self.parsed, yaml.SequenceNode):
            return [Node(self.path, item) for item in self.parsed.value]
        return [] if self.is_null else [self]

    def mapping(self, keys: Collection[str], spell: Callable[[str], str] = str.lower) -> "dict[str, Node]":
        """A mapping that has no keys but these. `spell` turns a key as it was typed into one of them."""
        if not isinstance(self.parsed, yaml.MappingNode):
            raise self.error(f"expected `key: value` pairs, with keys among {', '.join(keys)}")
        pairs: dict[str, Node] = {}
        for typed, value in self.parsed.value:
            if (key := (place := Node(self.path, typed)).parse(spell)) in pairs:
                raise place.error(f"the key {brief(key)} appears twice")
            if key not in keys and key != "<<":
                raise place.error(f"unknown key {brief(key)}; {_advise(key, keys)}")
            pairs[key] = Node(self.path, value)
        for merged in pairs.pop("<<").items() if "<<" in pairs else []:
            pairs = merged.mapping(keys, spell) | pairs
        return pairs


def load_yaml(path: Path) -> Node:
    with open_text(path) as file:
        return parse_yaml(file)


def parse_yaml(file: TextFile) -> Node:
    path, text = file.path, file.text().replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page
    try:
        _check_limits(path, text)
        documents = [node for each in yaml.compose_all(text, _LOADER) if not (node := Node(path, each)).is_null]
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


def _check_limits(path: Path, text: str) -> None:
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
            raise error_at(path, event.start_mark.line + 1, f"the file is over the limit of {limit}")


def _advise(key: str, keys: Collection[str]) -> str:
    if "\N{FULLWIDTH COLON}" in key or "\N{FULLWIDTH COMMA}" in key:
        return "type colons and commas in their narrow, English form"
    if ":" in key:
        return "put a space after the colon"
    close = difflib.get_close_matches(key, keys, n=1)
    return f"did you mean {close[0]!r}?" if close else f"the keys here are {', '.join(keys)}"
