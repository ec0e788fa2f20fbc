"""Which names and counts still stand, of all that runs have listed.

A model keeps its own until it is listed again, whatever other models share its shapes.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from pathlib import PurePath

from ascmm.problems import AnyProblem, Listing, Origin, Shape
from ascmm.provenance import digest


def standing(listings: Sequence[Listing]) -> list[Listing]:
    """Those that no later listing of the same problem, and no later version of their file, has replaced."""
    counts: dict[Origin, dict[Hashable, int]] = defaultdict(dict)  # of each workload, by layer
    by_problem: dict[AnyProblem, list[Listing]] = defaultdict(list)
    for each in listings:
        by_problem[each.shape.problem].append(each)
        if each.shape.origin.workload:
            counts[_workload(each)][each.shape.layer] = each.shape.count

    @cache
    def is_same_model(old: Origin, new: Origin) -> bool:
        if old == new:
            return True
        if old.source != new.source:  # a copy in another folder, or on another host
            return (title(old.source), old.workload, counts[old]) == (title(new.source), new.workload, counts[new])
        # A list with lines added or removed. Any other change may be another model, saved under the same name.
        return is_list[old] and (counts[old].keys() <= counts[new].keys() or counts[old].keys() >= counts[new].keys())

    def replaces(new: Listing, old: Listing) -> bool:
        was, now = old.shape.origin, new.shape.origin
        if new.at_ns <= old.at_ns or (new.skipped and not old.skipped):
            return False
        if not was.source:  # from a program, or from release 0.1, which kept no source
            return not now.source or not old.shape.name or new.shape.name in old.shape.name.split(", ")
        return was.tokens == now.tokens and is_same_model(_workload(old), _workload(new))

    @cache
    def edited_ns(old: Origin) -> int:
        """When a list was last read with lines added or removed."""
        edits = (new for new in counts if new.source == old.source and new != old and is_list[new])
        return max((read_ns[new] for new in edits if old in counts and is_same_model(old, new)), default=0)

    is_list = {_workload(each): not each.shape.origin.tokens for each in listings}
    read_ns = {_workload(each): each.at_ns for each in sorted(listings, key=lambda each: each.at_ns)}
    current = (old for old in listings if old.at_ns >= edited_ns(_workload(old)))
    return [old for old in current if not any(replaces(new, old) for new in by_problem[old.shape.problem])]


def _workload(listing: Listing) -> Origin:
    return Origin(listing.shape.origin.source, listing.shape.origin.workload)


@cache
def title(source: str) -> str:
    """A file's name; but for a config.json its model's, which is that of its folder."""
    path = PurePath(source)
    if path.name != "config.json":
        return re.sub("#[0-9a-f]{12}$", "", path.name)  # see `public_source`
    cached = (part.split("--")[-1] for part in path.parts if part.startswith("models--"))  # Hugging Face's cache
    return next(cached, path.parent.name or path.name)


@cache
def public_source(source: str) -> str:
    """The title of a list of shapes, and a digest of its path, which tells it from others of that title."""
    return f"{title(source)}#{digest(ascii(source))}" if PurePath(source).is_absolute() else source


def combined(shapes: Iterable[Shape]) -> dict[AnyProblem, Shape]:
    """One shape a problem, with all of its names and the sum of its counts. Of a model's steps, one counts."""
    names: dict[AnyProblem, dict[str, None]] = defaultdict(dict)
    counts: dict[AnyProblem, Counter[Origin]] = defaultdict(Counter)
    live_shares: dict[AnyProblem, float] = defaultdict(float)
    for shape in shapes:
        names[shape.problem][shape.name] = None
        live_shares[shape.problem] = max(live_shares[shape.problem], shape.live_share)
        counts[shape.problem][shape.origin.without_times()] += shape.count
    return {
        problem: Shape(
            problem,
            ", ".join(filter(None, names[problem])),
            sum({(origin.source, origin.workload): count for origin, count in counts[problem].items()}.values()),
            live_share=live_shares[problem],
        )
        for problem in names
    }
