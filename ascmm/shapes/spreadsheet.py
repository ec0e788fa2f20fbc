"""Keeps users' text from running as a formula when a CSV file is opened in a spreadsheet."""

# The apostrophe is escaped too, so that `from_text` undoes `as_text` for every string.
_ACTIVE = ("=", "+", "-", "@", "'")


def as_text(text: str) -> str:
    """The cell to write for this text: `'=cmd()` for `=cmd()`."""
    return f"'{text}" if _is_active(text) else text


def from_text(cell: str) -> str:
    """The text that `as_text` was given."""
    return cell[1:] if cell.startswith("'") and _is_active(cell[1:]) else cell


def _is_active(text: str) -> bool:
    return text.startswith(("\t", "\r")) or text.lstrip().startswith(_ACTIVE)
