"""How the table and the page spell things."""

from ascmm.records import Config, Problem, Target


def source_of_times(target: Target) -> str:
    return f"Times are {target.traits.source_of_times}."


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


def sizes(problem: Problem) -> str:
    return f"{problem.m}x{problem.n}x{problem.k}"


def form(problem: Problem) -> str:
    """The dtypes, and what else sets the problem apart from the usual one."""
    return str(problem).partition(" ")[2].replace(" nk", "")


def ratio(speed_up: float | None) -> str:
    return f"{speed_up:.2f}x" if speed_up else ""
