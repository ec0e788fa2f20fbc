"""One rank of a vllm-ascend server with no engine around it: the real model and layers, and no other rank.

vLLM's own `WorkerWrapperBase` loads the plug-ins and starts `Worker`, which stands in for vllm-ascend's.
"""

from contextlib import contextmanager
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import torch
import torch_npu
from vllm import ModelRegistry
from vllm.config import CompilationConfig, ModelConfig, ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.forward_context import set_forward_context
from vllm.plugins import load_general_plugins
from vllm.v1.worker.worker_base import WorkerWrapperBase

TOKENS = 4
MODELS = {"Qwen3ForCausalLM": "qwen3", "DeepseekV3ForCausalLM": "deepseek_v2"}


class Group(SimpleNamespace):
    """Rank 0 of a group whose other ranks add nothing."""

    def __init__(self, size):
        super().__init__(world_size=size, rank=0, rank_in_group=0, is_first_rank=True, is_last_rank=True)
        self.device_group = SimpleNamespace(size=lambda: size, rank=lambda: 0)

    def all_reduce(self, tensor):
        return tensor


@contextmanager
def started(folder, tp=1, **ascend_options):
    """A worker that has its device and its model, and has not yet captured its graphs."""
    load_general_plugins()
    for architecture, module in MODELS.items():  # or vLLM starts a process to look at the class
        ModelRegistry.register_model(
            architecture, getattr(import_module(f"vllm.model_executor.models.{module}"), architecture)
        )
    config = VllmConfig(
        model_config=ModelConfig(str(folder), skip_tokenizer_init=True, max_model_len=128),
        parallel_config=ParallelConfig(
            tensor_parallel_size=tp, distributed_executor_backend="mp", worker_cls=f"{__name__}.Worker"
        ),
        compilation_config=CompilationConfig(cudagraph_capture_sizes=[TOKENS]),
        additional_config={"refresh": True, **ascend_options},
    )
    groups = {"_TP": Group(tp), "_EP": Group(tp)} | {name: Group(1) for name in ("_PP", "_DP", "_PCP", "_DCP")}
    with (
        mock.patch.multiple(parallel_state, **groups),
        mock.patch("vllm_ascend.distributed.parallel_state._MC2", SimpleNamespace()),
        set_current_vllm_config(config),
        torch.inference_mode(),
    ):
        wrapper = WorkerWrapperBase()
        wrapper.init_worker([{"vllm_config": config}])
        wrapper.init_device()
        try:
            wrapper.load_model()
            yield wrapper
        finally:
            for hook in vars(wrapper.worker).get("ascmm_hooks", {}).values():
                hook.close()


class Worker:
    def __init__(self, vllm_config):
        from vllm_ascend import ops, utils
        from vllm_ascend.ascend_config import init_ascend_config

        self.vllm_config = vllm_config
        ops.register_dummy_fusion_op()
        # This happens once in a process, and only for a model with MLA would it bring the fp32 router.
        utils.register_ascend_customop(SimpleNamespace(model_config=SimpleNamespace(is_deepseek_mla=True)))
        utils.set_weight_prefetch_method(init_ascend_config(vllm_config).weight_prefetch_config)

    def init_device(self):
        torch.npu.set_device(0)
        torch_npu.npu.config.allow_internal_format = True

    def load_model(self):
        from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading
        from vllm.utils.torch_utils import set_default_torch_dtype

        config = self.vllm_config
        with set_default_torch_dtype(config.model_config.dtype):
            self.model = initialize_model(config)
        torch.manual_seed(0)
        for name, parameter in self.model.named_parameters():
            parameter.data = _weights(name, parameter).npu()
        process_weights_after_loading(self.model, config.model_config, torch.device("npu"))

    def get_model(self):
        return self.model

    def overwrite_scales(self, gain):
        """As a trainer's extension does, unseen by any hook."""
        for name, parameter in self.model.named_parameters():
            if name.endswith("weight_scale"):
                parameter.data.copy_(parameter.cpu() * gain)

    def compile_or_warm_up_model(self):
        """Capture the matmuls with no run before, as npugraph_ex does."""
        self.graph, calls = torch.npu.NPUGraph(), self.calls()
        with torch.npu.graph(self.graph), set_forward_context(None, self.vllm_config):
            self._captured = calls, {name: call() for name, call in calls.items()}

    def replay(self):
        self.graph.replay()
        return {name: y.cpu() for name, y in self._captured[1].items()}

    def run_eagerly(self):
        with set_forward_context(None, self.vllm_config):
            return {name: call().cpu() for name, call in self.calls().items()}

    def calls(self):
        """Each module that multiplies, as a function of no arguments."""
        torch.manual_seed(1)
        dtype = self.vllm_config.model_config.dtype
        found = (_calls_of(name, module, dtype) for name, module in self.model.named_modules())
        return {name: call for each in found for name, call in each}


def _weights(name, parameter):
    if name.endswith("offset"):
        return torch.zeros_like(parameter, device="cpu")
    if not name.endswith("scale"):
        shape, dtype = parameter.shape, parameter.dtype
        return (torch.randn(shape) / 8 if dtype.is_floating_point else torch.randint(-100, 100, shape)).to(dtype)
    # Every form of a scale holds these exactly.
    scale = torch.randint(64, 128, parameter.shape) * 2.0 ** {"input_scale": -12, "deq_scale": -21}.get(
        name.rpartition(".")[2], -16
    )
    return scale.view(torch.int32).long() if parameter.dtype is torch.int64 else scale.to(parameter.dtype)


def _calls_of(name, module, dtype):
    from vllm.model_executor.layers.fused_moe import FusedMoE
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    def activations(*shape):
        return torch.randn(shape).to(dtype).npu()

    if isinstance(module, LinearBase) and not name.endswith("kv_b_proj"):
        x = activations(TOKENS, getattr(module, "input_size_per_partition", module.input_size))
        yield name, lambda: module(x)[0]
    elif isinstance(module, ParallelLMHead):
        x = activations(TOKENS, module.embedding_dim)
        yield name, lambda: module.quant_method.apply(module, x)
    elif isinstance(module, FusedMoE):
        x = activations(TOKENS * module.top_k, module.hidden_size)
        counts = torch.bincount(torch.arange(len(x)) % 3, minlength=module.local_num_experts).npu()
        yield name, lambda: _experts(module, x.clone(), counts)
    elif hasattr(mla := getattr(module, "impl", None), "W_UV"):
        query, latent = activations(TOKENS, mla.q_lora_rank), activations(mla.num_heads, TOKENS, mla.kv_lora_rank)
        yield f"{name}.k_up", lambda: mla._q_proj_and_k_up_proj(query)[0]
        yield f"{name}.v_up", lambda: mla._v_up_proj(latent)


def _experts(layer, x, counts):
    """What a MoE layer runs between sorting its tokens and adding them up, which take operators that we lack."""
    from vllm_ascend.ascend_config import get_ascend_config
    from vllm_ascend.ops.fused_moe import moe_mlp

    if layer.w13_weight.dtype is not torch.int8:
        return moe_mlp.unquant_apply_mlp(x, layer.w13_weight, layer.w2_weight, counts, need_trans=False)[0]
    weights = layer.w13_weight, layer.w13_weight_scale_fp32, layer.w2_weight, layer.w2_weight_scale
    fusion = get_ascend_config().ascend_fusion_config.fusion_ops_gmmswigluquant
    return moe_mlp.quant_apply_mlp(x, *([each] for each in weights), counts, fusion=fusion, act_quant_type=torch.int8)[
        0
    ]
