"""The real vLLM engine over the stand-in. Importing this takes long, so one process does, and forks the engines.

An engine changes its process for good, so each process gets one call.
"""

# ruff: noqa: E402
import gc
import itertools
import json
import logging
import os
import re
import sys
import tempfile
import zlib
from importlib import import_module

import psutil

# By default vLLM probes an outside address, to learn its own.
if {name for name, interface in psutil.net_if_stats().items() if interface.isup} != {"lo"}:
    raise RuntimeError("an engine starts only where loopback is all the network: use `python -m tests.stack COMMAND`")
os.environ |= {  # vLLM reads some of these when it is imported
    "HOME": tempfile.mkdtemp(dir=os.environ["ASCMM_LOCK_DIR"]),  # for caches and settings; it goes with the stand-in
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",  # to send functions to our own workers
    "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:False",
    "NUMBA_DISABLE_JIT": "1",
}

import torch
import torch_npu
from transformers import CONFIG_MAPPING, AutoConfig, PretrainedConfig
from vllm import LLM, EngineArgs, SamplingParams
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext

current_platform.pre_register_and_update()

import tests.stack.model_ops  # noqa: F401
from tests.stack.scenario import Launch, Outcome, Rank
from tests.standin.acl import runtime as acl
from tests.standin.experts import unpacked

for _module in "qwen3", "glm4_moe", "deepseek_v2":
    import_module(f"vllm.model_executor.models.{_module}")
for _module in "vllm_ascend.patch.worker", "npugraph_ex", "torch._inductor.compile_fx":  # or each engine imports them
    import_module(_module)
registry._run_in_subprocess = lambda look_at_class: look_at_class()  # a new process would import everything again

TUNERS_OWN = "alembic", "matplotlib", "optuna", "sqlalchemy", "threadpoolctl"  # serving must not need them
MATMUL_OPERANDS = re.compile(r".*(proj|proj_with_mqa|experts|gate|lm_head)\.(w\d+_)?(weight|weight_scale|deq_scale)")
OPTIONS = {
    "load_format": "seeded",
    "skip_tokenizer_init": True,
    "max_model_len": 64,
    "max_num_batched_tokens": 32,
    "kv_cache_memory_bytes": 2 << 20,
    "enable_prefix_caching": False,
}

log_lines, asked, launches = [], set(), set()  # of this process


class KeepLines(logging.Handler):
    def emit(self, record):
        log_lines.append(f"{record.levelname} {record.getMessage()}")


def run(folder, options, prompts, environment):
    """Generate for each batch of prompts. Then overwrite the weights in place, and generate for the last again."""
    os.environ.update(environment | {"VLLM_CACHE_ROOT": tempfile.mkdtemp(dir=os.environ["HOME"])})
    sys.modules.update(dict.fromkeys(TUNERS_OWN))
    logging.getLogger("vllm.ascmm").addHandler(KeepLines())
    _watch_launches()
    _declare_config(folder)
    ascend = {"enable_cpu_binding": False} | options.get("additional_config", {})
    llm = LLM(str(folder), **OPTIONS | options | {"additional_config": ascend})
    try:
        llm.collective_rpc(_forget_eager_launches)
        tokens = [_generate(llm, batch) for batch in prompts]
        llm.apply_model(_overwrite)
        return Outcome(tokens, _generate(llm, prompts[-1]), llm.collective_rpc(_describe))
    finally:
        if options["tensor_parallel_size"] > 1:  # it takes seconds, and only workers of their own need it
            llm.llm_engine.engine_core.shutdown()


def default_steps(folder, options):
    """The tokens in each graph that `vllm serve` captures by default, and in its largest step."""
    config = EngineArgs(str(folder), skip_tokenizer_init=True, **options).create_engine_config(
        UsageContext.OPENAI_API_SERVER
    )
    if config.num_speculative_tokens:  # as the worker does later
        config.compilation_config.adjust_cudagraph_sizes_for_spec_decode(1 + config.num_speculative_tokens, 1)
    return config.compilation_config.cudagraph_capture_sizes, config.scheduler_config.max_num_batched_tokens


def _declare_config(folder):
    """A real checkpoint of a model that transformers lacks brings a class for its config."""
    if (model_type := json.loads((folder / "config.json").read_text())["model_type"]) not in CONFIG_MAPPING:
        AutoConfig.register(model_type, type("Config", (PretrainedConfig,), {"model_type": model_type}))


def _generate(llm, prompts):
    greedy = SamplingParams(temperature=0, max_tokens=5, detokenize=False, ignore_eos=True)
    answers = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy, use_tqdm=False)
    return [list(answer.outputs[0].token_ids) for answer in answers]


def _watch_launches():
    from ascmm.dispatch.counting import stats  # only now, as the dispatcher reads the environment when it is imported
    from ascmm.servers import hooks

    def try_kernel(tensors, options, table, original=hooks.try_kernel):
        asked.add(hooks.ServerCall(tensors, options).problem())
        if (y := original(tensors, options, table)) is not None:
            launches.add(Launch(stats().last.problem, stats().last.source, torch.npu.is_current_stream_capturing()))
        return y

    hooks.try_kernel = try_kernel


def _forget_eager_launches(worker):
    launches.intersection_update({each for each in launches if each.is_captured})


def _describe(worker):
    layers = worker.ascmm.census.layers.values() if hasattr(worker, "ascmm") else ()
    fused = sorted(layer.weight_bytes for layer in layers if layer.kind == "fused")
    operators = (task.args[0] for task in acl.captured_tasks() if getattr(task, "func", None) is acl.operators.run)
    vendors = {name for name in operators if re.search("matmul|mm", name, re.IGNORECASE)}
    return Rank(asked, launches, vendors, fused, log_lines)


@register_model_loader("seeded")
class SeededLoader(DummyModelLoader):
    """vLLM's own dummy weights are too small to tell tokens apart, and leave int8 unset."""

    def load_weights(self, model, model_config):
        for name, parameter in model.named_parameters():
            parameter.data.copy_(_values(name, parameter, seed=0))


@register_model_loader("filled later")
class LateLoader(SeededLoader):
    """Like vllm-ascend's `rfork`: the layers are prepared with empty weights, and these are then filled in place."""

    def load_weights(self, model, model_config):
        super().load_weights(model, model_config)
        for tensor in _matmul_operands(model).values():
            tensor.zero_()

    def load_model(self, *arguments, **options):
        _overwrite(model := super().load_model(*arguments, **options), seed=2)
        return model


@torch.inference_mode()
def _overwrite(model, seed=1):
    for name, tensor in _matmul_operands(model).items():
        values = _values(name.removesuffix("_fp32"), tensor, seed).npu()
        tensor.copy_(torch_npu.npu_format_cast(values, torch_npu.get_npu_format(tensor)))
    for layer, name in itertools.product(model.modules(), ("w13", "w2")):
        if (assist := getattr(layer, f"{name}_scale_bias", None)) is not None:  # W4A8's, which follows from the others
            weight = unpacked(getattr(layer, f"{name}_weight").data.view(torch.int8).cpu().view(torch.int32))
            scale = getattr(layer, f"{name}_weight_scale").data.cpu().int().view(torch.float32).flatten(1)
            assist.data.copy_(8 * weight.sum(1) * scale)


def _matmul_operands(model):
    """With the fp32 copies that the server keeps of some."""
    tensors = {f"{at}.{name}": each for at, module in model.named_modules() for name, each in vars(module).items()}
    tensors |= {name: parameter.data for name, parameter in model.named_parameters()}
    operands = {name: each for name, each in tensors.items() if MATMUL_OPERANDS.fullmatch(name.removesuffix("_fp32"))}
    return {name: each.view(torch.int8) if each.dtype is torch.int32 else each for name, each in operands.items()}


def _values(name, tensor, seed):
    random = {"generator": torch.Generator().manual_seed(zlib.crc32(name.encode(), seed)), "device": "cpu"}
    shape, dtype, kind = tensor.shape, tensor.dtype, name.rpartition(".")[2]
    if kind.endswith("offset") or name.endswith("norm.weight"):
        return torch.full(shape, kind == "weight", dtype=dtype, device="cpu")
    if kind.endswith("scale"):  # every form of a scale holds these exactly
        scale = torch.randint(64, 128, shape, **random) * 2.0 ** {"input_scale": -12, "deq_scale": -21}.get(kind, -16)
        scale *= 16 if dtype is torch.int64 and "experts" in name else 1  # the weights are int4
        return scale.float().view(torch.int32).long() if dtype is torch.int64 else scale.to(dtype)
    if dtype.is_floating_point:
        return (torch.randn(shape, **random) / 8).to(dtype)
    return torch.randint(-100, 100, shape, dtype=dtype, **random)


gc.freeze()  # vLLM collects garbage for each graph, and would walk all that was imported
