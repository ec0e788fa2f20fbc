"""From the arguments of a call to the parameters of its kernel."""

import inspect
from collections.abc import Collection, Iterable
from itertools import chain, combinations, islice
from typing import Any

from asc.codegen.specialization import PointerArgType

from ascmm.errors import InputError
from ascmm.user_kernels.call import NUMBER_TYPES, KernelCall
from ascmm.user_kernels.definition import Definition

CONFIGS_ASKED = 256  # `derive` is called for so many, to find which arguments it gives
ASKED_FIRST = ("reference", "legal", "derive")  # so what they name must come from the caller


def bind(
    definition: Definition, signature: inspect.Signature, args: tuple, kwargs: dict, option_names: Iterable[str] = ()
) -> dict[str, Any]:
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        hint = f". Options: {', '.join(sorted(option_names))}" * ("keyword" in str(error) and bool(option_names))
        raise definition.error(f"{error}; it takes {', '.join(signature.parameters)}, and no knob{hint}") from None
    bound.apply_defaults()
    return bound.arguments


def signature_without_derived(definition: Definition, args: tuple, kwargs: dict[str, Any]) -> inspect.Signature:
    """The parameters that callers pass: the kernel's, less those that `derive` gives.

    Only calling `derive` shows which those are, and that needs the arguments by name. So this guesses which parameters
    the call has left out, and takes the first guess that `derive` confirms.
    """
    parameters = definition.signature.parameters
    named = {*kwargs, *definition.key, *definition.outputs, *chain(*map(definition.names, ASKED_FIRST))}
    unnamed = [
        name for name, each in reversed([*parameters.items()]) if name not in named or each.default is not each.empty
    ]
    errors: list[InputError] = []  # errors from a guess that the arguments fit go first, as they say more

    def without(names: Collection[str]) -> inspect.Signature:
        return inspect.Signature([each for name, each in parameters.items() if name not in names])

    for left_out in combinations(unnamed, min(len(unnamed), max(0, len(parameters) - len(args) - len(kwargs)))):
        call = None
        try:
            required = [name for name in left_out if parameters[name].default is inspect.Parameter.empty]
            call = KernelCall(definition, bind(definition, without(required), args, kwargs))
            if not (configs := list(islice(filter(call.is_legal, definition.configs()), CONFIGS_ASKED))):
                raise call.no_legal_config()
            derived = {name for knobs in configs for name in call.derived(knobs)} - named
            bind(definition, signature := without(derived), args, kwargs)
            return signature
        except InputError as error:
            errors.insert(0 if call else len(errors), error)
    raise errors[0]


def takes_number(definition: Definition, name: str, array: Any) -> bool:
    """Whether an array with no dimensions stands for its value, as pyasc-dev takes such a tensor."""
    annotation = str(definition.parameters[name].annotation)
    if "GlobalAddress" in annotation or name in definition.outputs:
        return False
    is_pointer = isinstance(definition.kernel.get_arg_type(array), PointerArgType)
    return not is_pointer or bool(NUMBER_TYPES.search(annotation))
