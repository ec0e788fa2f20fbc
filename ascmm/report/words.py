"""How the table and the page spell things."""

from dataclasses import replace

from ascmm.hardware import chip
from ascmm.records import AnyProblem, Config, Problem, Target


def source_of_times(target: Target) -> str:
    caveat = chip(target.soc).design.caveat if target.traits.embedded else ""
    return f"Times are {target.traits.source_of_times}. {caveat}".strip()


def brief(config: Config) -> str:
    """The family and its tile, as `direct 128x256x64`."""
    for prefix in ("tile", "base", "block"):
        if all(f"{prefix}_{axis}" in config for axis in "mnk"):
            return f"{config.family} " + "x".join(str(config[f"{prefix}_{axis}"]) for axis in "mnk")
    return str(config)


def contrast(config: Config, other: Config | None) -> str:
    """`brief`, and where that would read the same for both, the knobs that differ."""
    if other is None or brief(other) != brief(config):
        return brief(config)
    return brief(config) + "".join(f" {name}={value}" for name, value in config.items() if other.get(name) != value)


def duration(time_us: float) -> str:
    for unit, scale in (("s", 1e6), ("ms", 1e3)):
        if abs(time_us) >= scale:
            return f"{time_us / scale:,.2f} {unit}"
    return f"{time_us:.1f} us"


def sizes(problem: AnyProblem) -> str:
    """A matmul's MxNxK, or the name and sizes of another operation."""
    return str(problem).partition(" ")[0] if isinstance(problem, Problem) else str(replace(problem, dtypes=()))


def form(problem: AnyProblem) -> str:
    """The dtypes, and what else sets the problem apart from the usual one."""
    return " ".join(word for word in str(problem).removeprefix(sizes(problem)).split() if word != "nk")


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def ratio(speed_up: float | None) -> str:
    return f"{speed_up:.2f}x" if speed_up else ""
