"""Tells a file's format from its first lines, and hands it to that format's reader."""

import re
from collections.abc import Iterable

from ascmm.records import Shape
from ascmm.shapes import ascend_profile, model_config, mstuner, plain_csv, tunableop
from ascmm.shapes.entries import Defaults, ReadFile, Skip, error_at
from ascmm.shapes.table import COMMENT, Header, find_header
from ascmm.shapes.text_file import TextFile
from ascmm.shapes.values import TIMES

TELLING_LINES = 100  # not counting blank lines and comments

_KNOWN_COLUMNS = {*plain_csv.COLUMNS, *ascend_profile.COLUMNS}
_YAML_LINE = re.compile(r"""---|%YAML|-(\s|$)|[\[{]|["']?\w+["']?\s*:""")
_BARE_SHAPE = re.compile(rf'"?[-\d.]+({TIMES}[-\d.]+)+"?')


def read_by_content(file: TextFile, defaults: Defaults, read_file: ReadFile) -> Iterable[Shape | Skip]:
    numbered = list(enumerate(file.head.split("\n"), start=1))
    telling = [(number, line) for number, line in numbered if line.strip() and not COMMENT.match(line.strip())]
    lines = dict(telling[:TELLING_LINES])
    if not lines:
        return []
    if model_config.matches(file.head):
        return model_config.read(file, defaults)

    # Tables come before YAML, because a title such as `Model: Llama` looks like YAML.
    not_yaml = {number: line for number, line in lines.items() if not _YAML_LINE.match(line.strip())}
    header = find_header(not_yaml, _KNOWN_COLUMNS)
    for table_format in mstuner, plain_csv, ascend_profile:
        if table_format.matches(header):
            return table_format.read(file, header, defaults)
    if tunableop.matches(file.head):
        return tunableop.read(file)
    if min(lines) not in not_yaml:
        from ascmm.shapes import shapes_yaml  # PyYAML stays off the serving path

        return shapes_yaml.read(file, defaults, read_file)
    for number in list(lines)[:2]:  # the first may be a title
        if _BARE_SHAPE.fullmatch(lines[number].strip()):
            return plain_csv.read(file, Header(number - 1, ",", ["shape"]), defaults)
        if number not in not_yaml:
            raise error_at(file.path, min(lines), "not valid YAML: start a title with #, and end a key with a colon")
    # numpy.savetxt writes its header as a comment.
    comments = {number: line.strip().lstrip("#") for number, line in numbered[: min(lines) - 1][-TELLING_LINES:]}
    if plain_csv.matches(header := find_header(comments, _KNOWN_COLUMNS)):
        return plain_csv.read(file, header, defaults)
    raise error_at(
        file.path,
        min(lines),
        "cannot tell the format. A table needs a header row with the columns m, n and k; "
        "for the other formats see `ascmm shapes --help`",
    )
