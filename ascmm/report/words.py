"""How the tables and the page spell things."""

from dataclasses import replace
from typing import Any

from ascmm.hardware import Target, chip
from ascmm.problems import AnyProblem, Problem
from ascmm.records import Config

VENDORS_OP, HAND_RULE, CATLASS = "the vendor's op", "the hand rule", "CATLASS's tiling"
BASELINES = {
    VENDORS_OP: "The vendor's op is what torch_npu runs without ascmm.",
    HAND_RULE: "The hand rule is the fixed tiling of PyAsc's example, not what a server runs: tune on an NPU for that.",
    CATLASS: "CATLASS's tiling, from the vendor's template library, runs on our kernel where the hand rule has none.",
}
REASONS = {  # why a layer is not served
    "estimate": "its time is simulated",
    "stale": "CANN, PyAsc, torch_npu or the kernel has changed since it was timed; tune again",
    "vendor wins": "the vendor's op was the fastest",
    "no evidence": "it was not measured to be faster than the vendor's op",
    "found wrong": "its config failed a later check; tune again",
    "host time": "our launch or our hook costs the host more than it saves, so it can run only in a captured graph",
    "fused": "the server runs it inside an operator of its own",
    "fused with a floating-point bias": "the server's op adds a bias that would take us a second kernel",
    "fused with an fp32 bias": "it saves less than converting the bias would take",
    "fused with a transpose": "it saves less than transposing its output would take",
    "other quantisation": "the checkpoint stores it in a type that we have no kernel for, so a stand-in was tuned",
    "unsupported call": "the plug-in has no hook for this kind of matmul; ascmm's own torch ops can run it",
    "not a matmul": "only your own program launches it",
    "other target": "a server takes the winners for a cold L2 and the most cores",
    "plugin not installed": "a server knows only the kernel families that are installed as packages",
    "not tuned": "it has no winner",
}
PIPES = {
    "mte2": "loads from global memory",
    "mte1": "moves from L1 to the cube",
    "cube": "multiplies",
    "fixpipe": "stores the cube's results",
    "scalar": "issues instructions",
    "vector": "computes on vectors",
    "mte3": "stores the vector core's results",
}
MOSTLY_IDLE = "No pipe is busy half of the time: the launch and the waits for data take most of it."


def baseline_name(problem: AnyProblem) -> str:
    """The name of the config that a winner's `baseline_us` was timed with."""
    if not isinstance(problem, Problem):
        return "its operation's baseline"
    return CATLASS if problem.variants else HAND_RULE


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
    return " ".join([brief(config), *(f"{name}={value}" for name, value in differences(config, other).items())])


def differences(config: Config, other: Config) -> dict[str, Any]:
    """The knobs of `config` that differ from the other's; all of them, if the families differ."""
    return {name: value for name, value in config.items() if config.family != other.family or other.get(name) != value}


def printable(text: str) -> str:
    """For a terminal, which would obey a control character."""
    return text if text.isprintable() else "".join(each if each.isprintable() else " " for each in text)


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


def percent(share: float | None, digits: int = 0) -> str:
    """A small share reads as <1%, never as 0%."""
    if share is None:
        return ""
    least = 10 ** -(digits + 2)
    return f"<{least:.{digits}%}" if 0 < share < least else f"{share:.{digits}%}"


def ratio(other_us: float | None, time_us: float) -> str:
    return f"{other_us / time_us:.2f}x" if other_us else ""
