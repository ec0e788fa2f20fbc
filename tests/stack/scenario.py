"""What a test asks of an engine, and what it gets back. This imports neither vLLM nor torch."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from importlib import import_module
from typing import NamedTuple

from ascmm.problems import Problem
from ascmm.shapes.reading import Workload
from tests.stack import checkpoints

ENGINE = "tests.stack.engine"
REQUESTS = 2  # the most in a step
PROMPT = list(range(16))
# One request alone, then two. The short prompt has a length for which nothing is tuned.
PROMPTS = [[PROMPT], [[7, 8, 9]], [PROMPT[::-1], PROMPT[5:] + PROMPT[:5]]]


class Launch(NamedTuple):
    problem: Problem
    source: str
    is_captured: bool


class Rank(NamedTuple):
    asked: set[Problem]  # of the plug-in, whether or not it launched a kernel
    launches: set[Launch]  # of our kernels: in the graphs, and for the prompts
    vendors_in_graphs: set[str]  # CANN's matmuls that the stand-in holds in a graph
    fused_bytes: list[int]  # of each weight that went to a fused op
    log: list[str]  # the plug-in's lines


class Outcome(NamedTuple):
    tokens: list
    tokens_after_overwrite: list
    ranks: list[Rank]


@dataclass
class Scenario:
    config: dict
    schemes: tuple[str, ...] = ()  # the arguments of `checkpoints.write`
    tp: int = 1
    ep: int = 1
    drafts: int = 0
    nz_mode: int = 1
    prefill_sizes: tuple[int, ...] = ()  # to tune, beside the decode steps
    options: dict = field(default_factory=dict)  # any others of vLLM's

    @property
    def decode_sizes(self):
        return [requests * (1 + self.drafts) for requests in range(1, REQUESTS + 1)]

    def write(self, folder):
        return checkpoints.write(folder, self.config, *self.schemes)

    def listings(self, folder, sizes):
        """What a user gets from the folder alone."""
        layout = "nz" if self.nz_mode == 2 else "nk"
        workload = Workload(m=sizes, tp=[self.tp], ep=self.ep, speculative=self.drafts, layout=layout)
        workload.read(folder)
        return workload.listings()

    def start(self, folder, **environment):
        """A future of the `Outcome`."""
        options = self._options() | {"max_num_seqs": REQUESTS}
        options["compilation_config"] = {"cudagraph_capture_sizes": self.decode_sizes}
        return _in_new_process("run", folder, options, PROMPTS, {name: str(each) for name, each in environment.items()})

    def default_steps(self, folder):
        return _in_new_process("default_steps", folder, self._options()).result()

    def _options(self):
        ngrams = {"method": "ngram", "num_speculative_tokens": self.drafts, "prompt_lookup_max": 1}
        drafter = (
            {"method": "mtp", "num_speculative_tokens": self.drafts}
            if "num_nextn_predict_layers" in self.config
            else ngrams
        )
        return self.options | {
            "tensor_parallel_size": self.tp,
            "enable_expert_parallel": self.ep > 1,
            "speculative_config": drafter if self.drafts else None,
            "additional_config": {"weight_nz_mode": self.nz_mode},
        }


def _in_new_process(function, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([ENGINE])
    pool = ProcessPoolExecutor(1, context)
    future = pool.submit(_call, function, *arguments)
    pool.shutdown(wait=False)
    return future


def _call(function, *arguments):
    return getattr(import_module(ENGINE), function)(*arguments)
