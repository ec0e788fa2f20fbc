"""One vLLM worker: hook its matmuls, check our kernels before its graphs are captured, and log what is served."""

from collections import Counter
from collections.abc import Callable
from functools import wraps
from typing import Any

from ascmm.dispatch import misses
from ascmm.dispatch.warming import warm
from ascmm.lookup.active import local_soc, use
from ascmm.lookup.table import load
from ascmm.runtime.fallback import server_ops
from ascmm.servers import attempt, log
from ascmm.servers.census import LAUNCHED, NOT_TUNED, Census, outcomes
from ascmm.servers.hooks import FUSED, Hooks

UNFIT = NOT_TUNED, "stale", "estimate", "other chip"  # the outcomes that tuning for this model and host would change
MOST_UNFIT = 0.1  # of the weight bytes, before a warning
FIRST_REPORT = 10  # after so many steps, and again at each tenfold


class Plugin:
    """It follows one worker through its life. An error of ours takes the hooks off, and the server goes on."""

    def __init__(self, worker: Any, path: str | None) -> None:
        self.worker, self.table = worker, use(load(path, soc=local_soc())) if path else None
        self.census = Census(self.table)
        self.hooks = Hooks(self.table, self.census)
        # vLLM's first run measures its peak memory. What a check took then would be lost to the KV cache for good.
        self.hooks.only_watches = bool(self.table)
        self._steps, self._next_report, self._at_start = 0, FIRST_REPORT, Counter[str]()
        self._is_off = not hasattr(worker, "compile_or_warm_up_model")  # or hooks would cost time, and never serve
        # Not before the load: vllm-ascend tries some layers out then, at a size that no request has.
        self._around("load_model", after=self._install)
        self._around("compile_or_warm_up_model", before=self._warm_up, after=self._settle)
        self._around("execute_model", after=self._count_step)
        self._around("shutdown", before=misses.flush)

    def _install(self) -> None:
        server_ops()  # vllm-ascend loads its own operators only when it first needs one
        self.hooks.install()

    def _warm_up(self) -> None:
        """The eager run that vLLM makes before each capture checks the rest: sizes between the tuned ones, and W4A8.

        That needs the layer's assist matrix, which only a call shows.
        """
        self.hooks.only_watches = False
        if self.table:
            problems = {problem for problem in self.census.tuned_problems() if not problem.scheme.widens}
            warm(self.table, problems, "npu", self.worker.get_model())

    def _settle(self) -> None:
        """The graphs keep their kernels. From here on a hook sees eager calls only, and costs each some host time."""
        self.hooks.census = None
        self._warm_up()
        if self.table:
            self.table.expects_captures = False
        for kind in self.hooks.kinds:
            if kind == FUSED or not (misses.current or self.census.eager_gain_us(kind) > 0):
                self.hooks.remove(kind)
        self._describe_model()
        self._at_start = outcomes()
        misses.flush()

    def _describe_model(self) -> None:
        if not self.table:
            log.info("ascmm has no table. It lists this model's matmuls in ASCMM_MISSES, for ascmm-tune")
            return
        calls, weight_bytes = self.census.shares(self.hooks.kinds)
        our_bytes, left = weight_bytes.pop(LAUNCHED, 0), Counter(weight_bytes)
        log.info(
            "ascmm runs %.0f%% of this model's matmul calls and %.0f%% of its weight bytes, from %s. "
            "Bytes left to the server: %s. Hooks kept for eager steps: %s.",
            *(100 * calls[LAUNCHED], 100 * our_bytes, self.table.path),
            ", ".join(f"{outcome} {share:.0%}" for outcome, share in left.most_common()) or "none",
            ", ".join(self.hooks.kinds) or "none",
        )
        if (unfit := sum(left[outcome] for outcome in UNFIT)) > MOST_UNFIT:
            largest = max(self.census.untuned(), key=lambda layer: layer.weight_bytes, default=None)
            log.warning(
                "%s does not fit this model on this host: it has no current winner for %.0f%% of the weight bytes%s. "
                "Tune the model's folder with --backend npu and the server's --tp and --ep, or tune its ASCMM_MISSES.",
                *(self.table.path, 100 * unfit, f", such as {largest.problem}" if largest else ""),
            )

    def _count_step(self) -> None:
        self._steps += 1
        if self._steps == self._next_report and self.hooks.kinds:
            self._next_report *= 10
            counts = outcomes() - self._at_start
            ours, left = counts.pop(LAUNCHED, 0), [f"{reason} {calls}" for reason, calls in counts.most_common()]
            line = "ascmm after %d steps: %d eager calls ran its kernels. Left to the server: %s."
            log.info(line, self._steps, ours, ", ".join(left) or "none")

    def _around(self, name: str, before: Callable[[], Any] = bool, after: Callable[[], Any] = bool) -> None:
        if not (method := getattr(self.worker, name, None)):
            log.warning("ascmm cannot follow this worker's %s: there is no such method", name)
            return

        @wraps(method)
        def followed(*arguments: Any, **options: Any) -> Any:
            self._safely(before)
            result = method(*arguments, **options)
            self._safely(after)
            return result

        setattr(self.worker, name, followed)

    def _safely(self, step: Callable[[], Any]) -> None:
        if not self._is_off and not attempt(step):
            self._is_off = True
            self.hooks.remove(*self.hooks.kinds)
