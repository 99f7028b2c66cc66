"""A program as a graph that holds its constants, which is the form that torchao works on, and back again."""

import copy
import itertools
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, TensorArgument
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from ..._compat.export import copy_size_conditions
from ..._compat.shapes import is_known, on_fakes
from ...passes import nodes
from ...passes.nodes import value_of

aten = torch.ops.aten


def to_module(program: ExportedProgram) -> GraphModule:
    """It mutates nothing. Its weights are the model's own, so calibration would otherwise change the model."""
    functional = program.run_decompositions({})
    outputs = functional.graph_signature.output_specs
    if changed := [str(spec.target) for spec in outputs if spec.kind.name.endswith("_MUTATION")]:
        raise ValueError(
            f"The model writes to {', '.join(changed)} as it runs, but quantize() takes only one that changes neither "
            "its state nor its input. Leave that out in eval mode, or write to a copy."
        )
    module = functional.module(check_guards=False)
    # Each `.to()` leaves a check of its operand's dtype, which would keep a layer's result in fp32.
    for node in module.graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        if node.args[0].op != "placeholder":
            module.graph.erase_node(node)
    return module


def to_program(module: GraphModule, original: ExportedProgram) -> ExportedProgram:
    """Tracing the module again would take as long as the export did, and lose the sizes that it is tuned for."""
    graph, signature = module.graph, original.graph_signature
    graph.eliminate_dead_code()
    inputs, state = graph.find_nodes(op="placeholder"), {}
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(value := attribute_of(node), Tensor):
            with graph.inserting_before(inputs[0]):
                lifted = graph.placeholder(f"b_{node.name}")
            lifted.target, state[lifted.name] = lifted.name, value.detach()
            lifted.meta["val"] = value_of(inputs[0]).fake_mode.from_tensor(state[lifted.name], static_shapes=True)
            node.replace_all_uses_with(lifted)
            graph.erase_node(node)
    given = [InputSpec(InputKind.BUFFER, TensorArgument(name), name, persistent=True) for name in state]
    given += [copy.deepcopy(spec) for spec in signature.input_specs if spec.kind is InputKind.USER_INPUT]
    returned = [copy.deepcopy(spec) for spec in signature.output_specs if spec.kind is OutputKind.USER_OUTPUT]
    output = graph.output_node()
    output.args = (tuple(output.args[0]),)  # type: ignore[arg-type]
    for spec, node in zip([*given[len(state) :], *returned], [*inputs, *output.args[0]], strict=True):
        if isinstance(node, Node):
            spec.arg.name = node.name
    ranges, calls = dict(original.range_constraints), copy.deepcopy(original.module_call_graph[:1])
    signature = ExportGraphSignature(given, returned)
    parts = module, graph, signature, state, ranges, calls, original.example_inputs
    program = type(original)(*parts, verifiers=original.verifiers)
    copy_size_conditions(original, program)
    return program


def attribute_of(node: Any) -> Any:
    return attrgetter(node.target)(node.graph.owning_module)


def constant_nodes(module: GraphModule) -> set[Node]:
    """The tensors that follow from the weights alone."""
    found: set[Node] = set()
    for node in module.graph.nodes:
        is_pure = hasattr(node.target, "tags") and torch.Tag.nondeterministic_seeded not in node.target.tags
        is_fixed = node.op == "get_attr" or (is_pure and found.issuperset(node.all_input_nodes))
        if is_fixed and isinstance(node.meta.get("val"), Tensor):
            found.add(node)
    return found


def evaluate(node: Any) -> Any:
    """The value of a constant node, or of arguments that hold only such nodes."""
    if not isinstance(node, Node):
        return map_arg(node, evaluate)
    if node.op == "get_attr":
        return attribute_of(node).detach()
    return node.target(*evaluate(node.args), **evaluate(node.kwargs))  # type: ignore[operator]


def add_call(like: Node, target: Any, *args: Any) -> Node:
    """For composite ops too, which otherwise take no symbolic sizes."""
    with on_fakes(value_of(like).fake_mode):
        return nodes.add_call(like, target, *args)


def add_constant(like: Node, value: Tensor) -> Node:
    """A new node at the graph's insertion point."""
    module: Any = like.graph.owning_module
    name = next(name for i in itertools.count() if not hasattr(module, name := f"int8_{i}"))
    module.register_buffer(name, value)
    node = like.graph.get_attr(name)
    node.meta["val"] = value_of(like).fake_mode.from_tensor(value, static_shapes=True)
    return node


def in_layout_of(old: Node, new: Node) -> Node:
    """The views that follow were traced for the old layout. Inductor makes no copy for this."""
    value = value_of(old)
    is_last = is_known(value.stride(1) == 1) and not is_known(value.stride(3) == 1)
    copied = add_call(old, aten.clone.default, new)
    copied.kwargs = {"memory_format": torch.channels_last if is_last else torch.contiguous_format}
    copied.meta["val"] = value_of(new).clone(**copied.kwargs)
    return copied


def readers(node: Node) -> list[Node]:
    """The users that need more of it than its sizes."""
    return [user for user in node.users if user.target is not aten.sym_size.int]
