"""A Hugging Face config.json: the linear layers of one tensor-parallel rank, at each M."""

import json
import logging
import re
from collections.abc import Iterator
from typing import Any

from ascmm.errors import InputError
from ascmm.records import Problem, Shape
from ascmm.shapes.architectures import Model, find_architecture
from ascmm.shapes.dtypes import parse_dtype
from ascmm.shapes.entries import Defaults, error_at, located
from ascmm.shapes.limits import MAX_DIMENSION
from ascmm.shapes.model_layers import linear_layers
from ascmm.shapes.text_file import TextFile
from ascmm.shapes.values import M_SETS

log = logging.getLogger(__name__)

_TELLING_KEY = re.compile(r"""["'](model_type|architectures|hidden_size|_class_name)["']\s*:""")
_TEXT_MODEL_KEYS = ("thinker_config", "text_config", "llm_config", "language_config")


def matches(head: str) -> bool:
    return head.lstrip().startswith(("{", "//", "/*")) and bool(_TELLING_KEY.search(head))


def read(file: TextFile, defaults: Defaults) -> Iterator[Shape]:
    config = _load(file)
    with located(file.path):
        model = _text_model(config)
        named_dtype = model.get("dtype", "torch_dtype")
        dtype = defaults.dtype if named_dtype in (None, "auto") else parse_dtype(str(named_dtype))
        layers = [(tp, layer) for tp in defaults.tp for layer in linear_layers(model, tp) if layer.calls]
        for _, layer in layers:
            if max(layer.n, layer.k) > MAX_DIMENSION:
                raise InputError(f"{layer.name} is {layer.n}x{layer.k}, over the limit of {MAX_DIMENSION:,}")

    if "vision_config" in config:
        log.warning("%s: only the language model is listed; ascmm.record finds the rest", file.path)
    if model.get("quantization_config"):
        log.warning("%s: the checkpoint is quantised, but its layers are listed as %s", file.path, dtype)
    for tp, layer in layers:
        for m in defaults.m or M_SETS["decode"] + M_SETS["prefill"]:
            problem = Problem(m, layer.n, layer.k, dtype, bias=layer.bias, layout=defaults.layout)
            yield Shape(problem, f"tp{tp}.{layer.name}", layer.calls)


def _load(file: TextFile) -> dict[str, Any]:
    text = file.text()
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise error_at(file.path, error.lineno, f"not valid JSON: {error.msg}") from None
    except (RecursionError, ValueError):
        raise error_at(file.path, None, "the JSON is nested too deeply, or a number is too long") from None


def _text_model(config: dict[str, Any]) -> Model:
    """A multimodal config nests its language model's, which inherits the keys that it lacks."""
    nested = False
    for key in _TEXT_MODEL_KEYS:
        if isinstance(inner := config.get(key), dict):
            config = config | {name: value for name, value in inner.items() if value is not None}
            nested = True
    return find_architecture(config, nested=nested)
