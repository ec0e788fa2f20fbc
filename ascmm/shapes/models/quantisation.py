"""Which scheme each module of a checkpoint is quantised with: by ModelSlim, compressed-tensors or MindIE."""

import fnmatch
import os
import re
from collections.abc import Callable
from functools import partial
from itertools import combinations
from pathlib import Path
from reprlib import repr as brief
from typing import Any, NamedTuple

from ascmm.errors import InputError
from ascmm.shapes.models.families import Model
from ascmm.shapes.text_file import open_text

DESCRIPTION = "quant_model_description"
MAX_DESCRIPTION_CHARACTERS = 128 * 2**20  # it names three tensors for each projection of each expert
QUANTISED_WITH = "quantised with"


class Quantisation(NamedTuple):
    """How a weight is stored, and what that makes of its matmul."""

    name: str
    x_dtype: str = ""
    weight_dtype: str = ""  # without these two, the layer is listed in the model's dtype
    out_dtype: str = ""  # if it is not the model's
    token_scale: bool = False
    epilogue: str = "none"
    offset_bias: bool = False  # the zero point of x is folded into an int32 bias
    exact: bool = False  # the listed problem is the one that runs
    assumed: bool = False  # the files do not say that this module has it

    @property
    def bits(self) -> int:
        """Of a stored weight, as in W4A16, fp8 or mxfp4; or 0 where the name does not say."""
        bits = re.search(r"(?:^w|fp|int)([1-8])(?!\d)", self.name, re.IGNORECASE)
        return int(bits[1]) if bits else 0

    @property
    def why_stand_in(self) -> str:
        """Why the listed problem only stands in for the one that runs; "" if it is that one."""
        return "" if self.exact else f"{QUANTISED_WITH} {self.name}"


FLOAT = Quantisation("FLOAT", exact=True)
STATIC = Quantisation("W8A8", "int8", "int8", offset_bias=True, exact=True)
DYNAMIC = Quantisation("W8A8_DYNAMIC", "int8", "int8", token_scale=True, exact=True)
INT4 = Quantisation("W4A8_DYNAMIC", "int8", "int4", "bf16", token_scale=True, exact=True)  # with a scale per column
INT4_GROUPS = INT4._replace(name="W4A8_PER_GROUP_DYNAMIC", exact=False)  # with a scale for each group of K
# W8A8S has sparse weights, stored densely. A mixed checkpoint runs dynamically, except on a node that only decodes.
_SCHEMES = {scheme.name: scheme for scheme in (FLOAT, STATIC, DYNAMIC, INT4, INT4_GROUPS)}
_SCHEMES |= {"W8A8S": STATIC, "W8A8_MIX": DYNAMIC, "W8A8_PDMIX": DYNAMIC}

# The scheme of a module, from its layer's index (None outside the layers) and its name in `Linear.modules`.
QuantisationOf = Callable[[int | None, str], Quantisation]

_WEIGHT = re.compile(
    r"(?:.*?\b(?:layers?|h)\.(?P<index>\d{1,6})\.(?P<module>.+?)|(?:.*\.)?(?:lm_)?head)(?:\.weight(?:_packed)?)?"
)
_SPARING_KEYS = ("modules_to_not_convert", "ignored_layers", "exclude_modules", "ignore")
_OTHER_TOWER = re.compile(r"visual|vision|audio|talker|mtp")
# Where checkpoints keep a language model's layers, alone and beside other towers.
_LAYERS = ("model.layers", "transformer.h", "transformer.encoder.layers", "gpt_neox.layers", "layers")
_NESTED_LAYERS = ("model.language_model.layers", "language_model.model.layers", "model.layers", "thinker.model.layers")


def find_quantisation(model: Model, folder: Path, engine: str) -> QuantisationOf:
    config = model.get("quantization_config", "compression_config")
    config = config if isinstance(config, dict) else {}
    named = str(model.get("quantize") or "")[:40].lower()
    suffixed = [] if named else sorted(folder.glob(f"{DESCRIPTION}_*.json"))[:1]
    paths = folder / f"{DESCRIPTION}_{named}.json", folder / f"{DESCRIPTION}.json", *suffixed
    for path in filter(os.path.isfile, paths):  # Path.is_file raises on a folder that may not be searched
        with open_text(path) as file:
            return _described(model, file.json(MAX_DESCRIPTION_CHARACTERS))
    if any(key.endswith(".weight") for key in config):  # older ModelSlim checkpoints hold the description here
        return _described(model, config)
    if named:
        return partial(_assumed, model)
    if not config and os.path.isfile(path := folder / "hf_quant_config.json"):  # noqa: PTH113, as above
        with open_text(path) as file:
            inner = file.json().get("quantization")
        config = inner if isinstance(inner, dict) and inner.get("quant_algo") else {}
    # ModelOpt's config has groups too. transformers turns the weights of compressed-tensors back to floats.
    if "config_groups" in config and "quant_algo" not in config and engine == "vllm":
        return _compressed_tensors(model, config)
    return _other_method(model, config) if config else lambda _index, _module: FLOAT


def _scheme(name: str, module: str) -> Quantisation:
    """As vllm-ascend runs it. Only experts multiply int8 by int4, and they always have a scale per token."""
    name = name.strip()[:40].upper()
    scheme = _SCHEMES.get(name, Quantisation(name))
    if ".experts." not in module:
        return Quantisation(name) if scheme in (INT4, INT4_GROUPS) else scheme
    return DYNAMIC if scheme is STATIC else scheme


def _described(model: Model, description: dict[str, Any]) -> QuantisationOf:
    """ModelSlim's file maps each `<module>.weight` to its scheme."""
    names = {}
    for key, name in description.items():
        if (weight := _WEIGHT.fullmatch(key)) and not _OTHER_TOWER.search(key):
            names[weight["index"] and int(weight["index"]), weight["module"] or "lm_head"] = str(name)

    def scheme_of(index: int | None, module: str) -> Quantisation:
        stacked = re.sub(r"experts\.0\.(gate|up)_", "experts.gate_up_", module).replace("experts.0.", "experts.")
        for spelling in model.stored_name(module), module, stacked:
            if name := names.get((index, spelling)):
                scheme = _scheme(name, module)
                return INT4_GROUPS if scheme is INT4 and description.get("group_size", 256) else scheme
        return FLOAT if index is None else Quantisation(f"a scheme that {DESCRIPTION}.json does not name")

    return scheme_of


def _assumed(model: Model, index: int | None, module: str) -> Quantisation:
    """MindIE's config names the scheme, but only the description says which layers were left as floats."""
    part = "moe_quantize" if ".experts." in module else "mla_quantize" if "self_attn" in module else "quantize"
    scheme = _scheme(str(model.get(part, "quantize")), module)
    if index is None or scheme is FLOAT:
        return FLOAT
    return scheme._replace(name=f"{scheme.name}, assumed since {DESCRIPTION}.json is missing", assumed=True)


def _other_method(model: Model, config: dict[str, Any]) -> QuantisationOf:
    """Such as fp8 or AWQ. We run none of them, so only the name and the modules that it spares matter."""
    method = str(config.get("quant_algo") or config.get("quant_method") or "an unnamed method").lower()
    method += f" int{config['bits']}" if "bits" in config else ""
    spared = {str(name) for key in _SPARING_KEYS if isinstance(config.get(key), list) for name in config[key]}
    wildcards = re.compile("|".join(fnmatch.translate(f"*.{name}.*") for name in spared if "*" in name) or "(?!)")

    def is_spared(name: str) -> bool:
        """By whole parts of its name: `gate` spares the router, and not `gate_proj`."""
        parts = name.split(".")
        runs = (".".join(parts[start:end]) for start, end in combinations(range(len(parts) + 1), 2))
        return not spared.isdisjoint(runs) or bool(wildcards.match(f"..{name}."))

    def scheme_of(index: int | None, module: str) -> Quantisation:
        if index is None or any(map(is_spared, _full_names(model, index, module))):
            return FLOAT
        return Quantisation(str((".experts." in module and model.get("expert_dtype")) or method)[:40])

    return scheme_of


def _compressed_tensors(model: Model, config: dict[str, Any]) -> QuantisationOf:
    """Each group gives a scheme to its `targets`: classes, names or `re:` patterns. `ignore` takes modules back out."""
    try:
        is_ignored = _matcher(config.get("ignore") or [])
        groups = [(group, _matcher(group["targets"])) for group in config["config_groups"].values()]
        schemes = [(_group_scheme(group), matches) for group, matches in groups]
    except (AttributeError, KeyError, TypeError):
        raise InputError("the config_groups of quantization_config are not as compressed-tensors writes them") from None

    def scheme_of(index: int | None, module: str) -> Quantisation:
        names = _full_names(model, index, module)
        if index is None or is_ignored(names):  # vllm-ascend never quantises the head by this config
            return FLOAT
        for candidates in names, ["Linear", "FusedMoE"] if ".experts." in module else ["Linear"]:
            for name, matches in schemes:
                if matches(candidates):
                    return _scheme(name, module)._replace(offset_bias=False)
        return FLOAT

    return scheme_of


def _full_names(model: Model, index: int | None, module: str) -> list[str]:
    return [f"{prefix}.{index}.{model.stored_name(module)}" for prefix in (_NESTED_LAYERS if model.nested else _LAYERS)]


def _group_scheme(group: dict[str, Any]) -> str:
    """The scheme under ModelSlim's name."""
    weights, inputs = group["weights"], group.get("input_activations") or {}
    name = f"W{weights['num_bits']}A{inputs.get('num_bits', 16)}"
    if weights.get("type", "int") != "int":
        name += f"_FP{weights['num_bits']}"
    elif inputs.get("symmetric") is False:
        name += "_ASYMMETRIC"
    elif weights.get("strategy") not in (None, "channel", "tensor") and name in ("W8A8", "W4A8"):
        name += "_PER_GROUP"
    return name + "_DYNAMIC" * bool(inputs.get("dynamic"))


def _matcher(targets: list[str]) -> Callable[[list[str]], bool]:
    """Tells whether any of a module's names is among these."""
    targets = [targets] if isinstance(targets, str) else targets
    try:
        patterns = [re.compile(target.removeprefix("re:")) for target in targets if target.startswith("re:")]
    except re.error as error:
        raise InputError(f"quantization_config has the bad pattern {brief(error.pattern)}: {error.msg}") from None
    literals = set(targets)
    return lambda names: any(name in literals or any(each.match(name) for each in patterns) for name in names)
