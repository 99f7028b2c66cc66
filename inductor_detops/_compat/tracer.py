"""Dynamo's bytecode interpreter, the graph that it builds and the bytecode that it writes."""

import dis
import inspect
from collections.abc import Callable
from types import CodeType, MethodDescriptorType
from typing import Any, NoReturn

import torch
from torch._dynamo import exc, symbolic_convert
from torch._dynamo.bytecode_transformation import create_call_function, create_instruction
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import AttrSource, CallMethodItemSource, GlobalSource
from torch._dynamo.variables import ConstantVariable, SymNodeVariable, TensorVariable, VariableTracker
from torch._higher_order_ops.effects import has_effects
from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_mutation

TRANSLATORS: tuple[Any, ...] = (
    symbolic_convert.InstructionTranslator,
    symbolic_convert.InliningInstructionTranslator,
    symbolic_convert.InliningGeneratorInstructionTranslator,
)
JUMPS = {code for name, code in dis.opmap.items() if name.startswith("POP_JUMP") and name.endswith(("TRUE", "FALSE"))}
_JUMP_IF_FALSE = "POP_JUMP_IF_FALSE" if "POP_JUMP_IF_FALSE" in dis.opmap else "POP_JUMP_FORWARD_IF_FALSE"
_PLAIN = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, int, float)
are_aliases = torch._C._is_alias_of  # type: ignore[attr-defined]
set_versions = torch._C._autograd._unsafe_set_version_counter


def is_plain_branch(tx: Any, jump: Any) -> bool:
    """Neither an ``assert``, which Dynamo keeps in the graph itself, nor inside a higher-order op."""
    following = next(step for step in tx.instructions[tx.instruction_pointer :] if step.opname != "NOT_TAKEN")
    asserts = following.opname == "LOAD_ASSERTION_ERROR" or following.argval is AssertionError
    return not (asserts and jump.opname.endswith("TRUE")) and tx.output.is_root_tracer()


def may_break(tx: Any) -> bool:
    return not (tx.output.root_tx.one_graph or tx.error_on_graph_break)


def frames_of(tx: Any) -> list[Any]:
    return [tx, *frames_of(tx.parent)] if tx else []


def value_of(variable: Any) -> Any:
    return variable.as_proxy().node.meta["example_value"]


def record(tx: Any, function: Callable[..., Any], *args: Any) -> Any:
    """Traces a call of one of torch's functions or of a tensor's methods."""
    variables = [arg if isinstance(arg, VariableTracker) else ConstantVariable.create(arg) for arg in args]
    if isinstance(function, MethodDescriptorType):
        return variables[0].call_method(tx, function.__name__, variables[1:], {})
    return VariableTracker.build(tx, function).call_function(tx, variables, {})


def restart(output: Any) -> NoReturn:
    """Has Dynamo trace the frame again, along another path."""
    output.root_tx.speculation_log.clear()
    raise exc.RestartAnalysis(restart_reason="inductor_detops has given up a guess")


def guard_attribute(output: Any, owner: object, name: str) -> None:
    source = AttrSource(GlobalSource(output.install_global("__detops_guesses", owner)), name)
    install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))


def _overloads(target: Any) -> list[Any]:
    is_packet = isinstance(target, torch._ops.OpOverloadPacket)
    return [getattr(target, name) for name in target.overloads()] if is_packet else [target]


def writes_unseen(node: torch.fx.Node) -> bool:
    """Whether it may write to an argument without raising that tensor's version."""
    custom = [op for op in _overloads(node.target) if isinstance(op, torch._ops.OpOverload) and op.namespace != "aten"]
    return any(op._schema.is_mutable for op in custom) or node.target is triton_kernel_wrapper_mutation


def lasting_effect(output: Any, module: torch.fx.GraphModule) -> str | None:
    """What the frame does, by the end of its graph, to anything but tensors and torch's own generators."""
    if output.random_calls:
        return "Python's random numbers would be drawn twice"
    if output.shape_env.specializations or output.backward_state:
        return "the graph has parts that are compiled later"
    for node in (node for part in module.modules() for node in getattr(getattr(part, "graph", None), "nodes", ())):
        if any(map(has_effects, _overloads(node.target))):
            return f"{node.target} would have its effect twice"
        if node.op == "placeholder" and not isinstance(node.meta.get("example_value", 0), _PLAIN):
            return f"the graph can change {node.name}, which is no tensor"
    return None


def python_effect(output: Any) -> str | None:
    """What the frame does beside computing its result in one graph."""
    if output.compile_subgraph_reason.graph_break:
        return "the model is not one graph"
    changed = (each.source for each in output.side_effects._get_modified_vars() if not is_new(each))
    return next((f"the model changes {getattr(source, 'name', 'an object')}" for source in changed), None)


def is_new(variable: Any) -> bool:
    return type(variable.mutation_type).__name__.endswith("New")


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def has_forward_hooks(module: torch.nn.Module) -> bool:
    everywhere = torch.nn.modules.module._global_forward_hooks, torch.nn.modules.module._global_forward_pre_hooks
    return any([module._forward_hooks, module._forward_pre_hooks, *everywhere])


def parameters_of(code: CodeType) -> tuple[str, ...]:
    starred = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]


def return_from_rerun(code: Any) -> None:
    """Given ``failed, value`` on the stack: ``if failed: return value(arguments, closure)``. ``value`` stays."""
    frame, rerun, carry_on = code.tx.f_code, code.new_var("rerun"), create_instruction("NOP")
    code.append_output(create_instruction("UNPACK_SEQUENCE", arg=2))
    code.extend_output([create_instruction(_JUMP_IF_FALSE, target=carry_on), code.create_store(rerun)])
    code.add_push_null(lambda: code.append_output(code.create_load(rerun)))
    arguments = [
        (code.create_load_deref if n in frame.co_cellvars else code.create_load)(n) for n in parameters_of(frame)
    ]
    for loads in (arguments, [code.create_load_closure(name) for name in frame.co_freevars]):
        code.extend_output([*loads, create_instruction("BUILD_TUPLE", arg=len(loads))])
    code.extend_output([*create_call_function(2, False), create_instruction("RETURN_VALUE"), carry_on])
