"""What happens when a check fails: the graph's effects are taken back, and the frame runs as it was written.

Dynamo applies a frame's Python side effects after its graph has returned, so there are none of those to take back.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from .._compat import tracer
from .._compat.pytree import tree_leaves
from .attempt import Guess, attempt, current_guesses
from .checks import failed_guess
from .history import History


def compile_checked(stock: Callable[..., Any], output: Any, module: GraphModule, inputs: list[Any]) -> Any:
    """The compiled graph returns ``False`` and its results, or ``True`` and the function that runs the frame again."""
    if not ((current := attempt.get()) and (guesses := current.guesses_in(output))):
        return stock(output, module, inputs)
    if reason := _cannot_be_taken_back(output, module):
        current.give_up({guess.branch for guess in guesses}, reason)
    history, written = current.history, _written_inputs(module)
    devices = {value.device for value in _tensors(module.graph.nodes) if value.device.type not in ("cpu", "meta")}
    generators = [torch.default_generator, *(torch.get_device_module(d).default_generators[d.index] for d in devices)]
    frame = functools.partial(FunctionType, _all_positional(output.root_tx.f_code), output.global_scope)
    compiled = stock(output, module, inputs)
    tracer.guard_attribute(output, history, "plan")

    def checked(*args: Any) -> tuple[bool, Any]:
        states = [generator.get_state() for generator in generators]
        inputs = [args[index] for index in written]
        contents = [tensor.untyped_storage().clone() for tensor in inputs]
        versions = {tensor: tensor._version for tensor in inputs if not tensor.is_inference()}
        try:
            results = compiled(*args)
        except Exception as error:
            # Any assertion can be the first to meet a wrong guess. An error of the user's comes again in eager.
            rerun = functools.partial(_rerun, frame, history, guesses, failed_guess(error), repr(error))
        else:
            history.note_hit()
            return False, results
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        for tensor, content in zip(inputs, contents, strict=True):
            tensor.untyped_storage().copy_(content)
        tracer.set_versions(tuple(versions), tuple(versions.values()))
        return True, torch.compiler.disable(rerun)

    return checked


def call_checked(stock: Callable[..., None], code: Any, name: str) -> None:
    stock(code, name)
    if current_guesses():
        tracer.return_from_rerun(code)


def _rerun(
    frame: Callable[..., Any], history: History, guesses: Sequence[Guess], wrong: int | None, error: str, *given: Any
) -> Any:
    arguments, closure = given
    result = frame(closure=closure)(*arguments)
    suspects = guesses if wrong is None else [guesses[wrong]]
    cause = (
        f"The graph raised {error}, which eager does not, near a guess" if wrong is None else "Data took the rare side"
    )
    may_break = all(guess.may_break for guess in suspects)
    history.note_miss(frozenset(guess.branch for guess in suspects), cause, may_break=may_break)
    return result


def _all_positional(code: CodeType) -> CodeType:
    flags = code.co_flags & ~(inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    return code.replace(co_argcount=len(tracer.parameters_of(code)), co_kwonlyargcount=0, co_flags=flags)


def _tensors(nodes: Iterable[Node]) -> list[Tensor]:
    values = tree_leaves([node.meta.get("example_value") for node in nodes])
    return [value for value in values if isinstance(value, Tensor)]


def _written_inputs(module: GraphModule) -> list[int]:
    """Inductor may write to these before a check. Batch norm's statistics have no version, but are written last."""
    written = [value for value in _tensors(module.graph.nodes) if not value.is_inference() and value._version]
    for node in filter(tracer.writes_unseen, module.graph.nodes):
        written += _tensors(node.all_input_nodes)
    inputs = (node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder"))
    return [
        index
        for index, value in enumerate(inputs)
        if isinstance(value, Tensor) and any(tracer.are_aliases(value, other) for other in written)
    ]


def _cannot_be_taken_back(output: Any, module: GraphModule) -> str | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return "other ranks would not run the call again with this one"
    return tracer.lasting_effect(output, module)
