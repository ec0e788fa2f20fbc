"""A YAML file as a tree of text that remembers its lines, within limits on size, nesting and aliases.

Scalars stay text, for the caller to parse: YAML's own guesses would read `0512` as 330 and `no` as false.
"""

import difflib
import json
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from reprlib import repr as brief
from typing import Any, TypeVar

import yaml

from ascmm.errors import InputError
from ascmm.shapes.text_file import TextFile, error_at, located, open_text

T = TypeVar("T")

MAX_YAML_DEPTH = 20
MAX_YAML_VALUES = 500_000  # an alias counts as all that it stands for
_LOADER = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader
_NULLS = ("", "~", "null", "Null", "NULL")
# JSON escapes a character past U+FFFF, such as an emoji, as two halves, which YAML refuses.
_JSON_ESCAPE = re.compile(r"(\\ud[89ab][\da-f]{2}\\ud[c-f][\da-f]{2})|\\.", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Node:
    """A value in a file. Each accessor raises an InputError with file and line if it is of another kind."""

    path: Path
    line: int
    value: "str | list[Node] | dict[str, Node] | None"
    key_line: int = 0  # where its key stands, in a mapping

    def error(self, message: str) -> InputError:
        return error_at(self.path, self.line, message)

    def parse(self, parser: Callable[[str], T]) -> T:
        """A single value, through a parser that raises InputError."""
        if not isinstance(self.value, str):
            raise self.error("a value is missing" if self.value is None else "expected a single value")
        with located(self.path, self.line):
            return parser(self.value)

    def items(self) -> "list[Node]":
        """A list's items. A lone value stands for a list of one, and no value for an empty one."""
        if self.value is None:
            return []
        return self.value if isinstance(self.value, list) else [self]

    def mapping(self, keys: Collection[str]) -> "dict[str, Node]":
        """A mapping that has no keys but these. They are in lower case, however they were typed."""
        if not isinstance(self.value, dict):
            raise self.error(f"expected `key: value` pairs, with keys among {', '.join(keys)}")
        for key, node in self.value.items():
            if key not in keys:
                raise error_at(self.path, node.key_line, f"unknown key {brief(key)}; {_advise(key, keys)}")
        return self.value

    def given(self, keys: Collection[str]) -> "dict[str, Node]":
        """As `mapping`, without the keys that have no value. They count as an empty cell of a table does."""
        return {key: node for key, node in self.mapping(keys).items() if node.value is not None}


def load_yaml(path: Path) -> Node:
    with open_text(path) as file:
        return parse_yaml(file)


def parse_yaml(file: TextFile) -> Node:
    path, text = file.path, file.text().replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page
    if text.lstrip().startswith(("{", "[")):
        text = _JSON_ESCAPE.sub(lambda escape: json.loads(f'"{escape[1].lower()}"') if escape[1] else escape[0], text)
    try:
        return _TreeBuilder(path, yaml.parse(text, _LOADER)).document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        message = f"not valid YAML: {error.problem}"
        if error.context_mark:
            message += f" ({error.context} from line {error.context_mark.line + 1})"
        if "\t" in "".join(text.split("\n")[line - 1 : line]):
            message += "; indent with spaces, not tabs"
        raise error_at(path, line, message) from None
    except yaml.reader.ReaderError as error:
        raise error_at(path, None, f"not valid YAML: {error.reason}") from None


def _advise(key: str, keys: Collection[str]) -> str:
    if ":" in key:
        return "put a space after the colon"
    close = difflib.get_close_matches(key, keys, n=1)
    return f"did you mean {close[0]!r}?" if close else f"the keys here are {', '.join(keys)}"


class _TreeBuilder:
    """Builds from the parser's events, so that a file past a limit is refused before it is read whole."""

    def __init__(self, path: Path, events: Iterator[Any]) -> None:
        self.path = path
        self.events = events
        self.values = 0
        self.anchors: dict[str, tuple[Node, int]] = {}  # each with the number of values in it

    def document(self) -> Node:
        nodes = (self._node(event, 0) for event in self.events if isinstance(event, yaml.NodeEvent))
        documents = [node for node in nodes if node.value is not None]
        if len(documents) > 1:
            raise documents[1].error("a second YAML document starts here; remove the `---` above it")
        return documents[0] if documents else Node(self.path, 1, None)

    def _node(self, event: Any, depth: int) -> Node:
        line = event.start_mark.line + 1
        if depth > MAX_YAML_DEPTH:
            raise error_at(self.path, line, f"the nesting is over the limit of {MAX_YAML_DEPTH} levels")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise error_at(self.path, line, f"the alias *{event.anchor} has no complete anchor above it")
            node, size = self.anchors[event.anchor]
            self._count(size, line)
            return node

        values_before = self.values
        self._count(1, line)
        if isinstance(event, yaml.ScalarEvent):
            self._count(len(event.value) // 20, line)  # or an alias could repeat a huge text for free
            is_null = not event.style and event.value in _NULLS
            node = Node(self.path, line, None if is_null else event.value.strip())
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node(self.path, line, self._children(depth))
        else:
            node = Node(self.path, line, _pair_up(self._children(depth)))
        if event.anchor:
            self.anchors[event.anchor] = node, self.values - values_before
        return node

    def _children(self, depth: int) -> list[Node]:
        children = []
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            children.append(self._node(event, depth + 1))
        return children

    def _count(self, values: int, line: int) -> None:
        self.values += values
        if self.values > MAX_YAML_VALUES:
            message = f"the file is over the limit of {MAX_YAML_VALUES:,} values, with aliases expanded"
            raise error_at(self.path, line, message)


def _pair_up(children: list[Node]) -> dict[str, Node]:
    pairs: dict[str, Node] = {}
    for key_node, node in zip(children[::2], children[1::2], strict=True):
        key = key_node.parse(str.lower)
        if key in pairs:
            raise key_node.error(f"the key {brief(key)} appears twice")
        pairs[key] = Node(node.path, node.line, node.value, key_node.line)

    for merged in pairs.pop("<<").items() if "<<" in pairs else []:
        if not isinstance(merged.value, dict):
            raise merged.error("`<<` merges mappings only")
        pairs |= {key: node for key, node in merged.value.items() if key not in pairs}
    return pairs
