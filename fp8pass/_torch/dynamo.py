"""Private APIs of Dynamo. The functions that read the frame being compiled work only inside a backend."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import fx, nn

WRAPPER_ATTRIBUTES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
CHECKPOINT_FLAG = "skip_fwd_side_effects_in_bwd_under_checkpoint"
LAYER_INDEX = re.compile(r".*\.layer_idx$")
# Higher-order ops whose body runs once, under ordinary autograd: the positions of the body and of its first operand.
PLAIN_REGIONS = {
    "tag_activation_checkpoint": (0, 1),
    "wrap": (0, 1),
    "invoke_subgraph": (0, 2),
    "wrap_with_autocast": (4, 5),
    "wrap_with_set_grad_enabled": (1, 2),
}


class Traced(NamedTuple):
    """A live object, and the way to it from the variables of the frame being compiled."""

    value: Any
    source: Any


def current_output() -> Any:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output


def is_compiling_a_frame() -> bool:
    try:
        return current_output() is not None
    except AttributeError:
        return False


def _traced(variable: Any) -> Traced | None:
    value = vars(variable).get("value") if variable is not None else None
    return Traced(value, variable.source) if isinstance(value, nn.Module) and variable.source else None


def traced_modules() -> list[nn.Module]:
    return [found.value for found in map(_traced, current_output().side_effects.id_to_variable.values()) if found]


def calling_module(node: fx.Node) -> Traced | None:
    """The innermost module whose forward made a node. The stack's keys are ids; its names are relative to the frame."""
    identity = next(reversed(node.meta.get("nn_module_stack") or {}), "").partition("@")[0]
    return _traced(current_output().side_effects.id_to_variable.get(int(identity))) if identity.isdigit() else None


def frame_module() -> Traced | None:
    """The first module among the variables of the frame being compiled. The frame's own nodes have no module stack."""
    from torch._dynamo.source import LocalSource

    variables = current_output().local_scope
    names = [*current_output().root_tx.f_code.co_varnames, *variables]
    name = next((name for name in names if isinstance(variables.get(name), nn.Module)), None)
    return None if name is None else Traced(variables[name], LocalSource(name))


def access_path(placeholder: fx.Node) -> list[Traced]:
    """The value of a graph input, then each object through which the frame first reached it."""
    from torch._dynamo.guards import _get_closure_vars

    output = current_output()
    scope = {**_get_closure_vars(), "L": output.local_scope, "G": output.global_scope}
    path, source = [], getattr(placeholder, "_dynamo_source", None)
    while source is not None:
        try:
            path.append(Traced(eval(source.name, scope), source))
        except (NameError, AttributeError, LookupError, SyntaxError):  # a source that only guards can follow
            return []
        source = getattr(source, "base", None)
    return path


def follow_from_outermost(source: Any) -> tuple[Any, Callable[[Any], Any]]:
    """The source of the outermost module on the way to a value, and a function from such a module to that value."""
    from torch._dynamo.guards import _get_closure_vars

    output, helpers = current_output(), _get_closure_vars()
    scope = {**helpers, "L": output.local_scope, "G": output.global_scope}
    outermost, step = source, source
    while step is not None:
        if isinstance(eval(step.name, scope), nn.Module) and source.name.startswith(step.name):
            outermost = step
        step = getattr(step, "base", None)
    rest = source.name.removeprefix(outermost.name)
    if "L[" in rest or "G[" in rest:  # an index that is itself one of the frame's variables
        outermost, rest = source, ""
    return outermost, eval(f"lambda module: module{rest}", dict(helpers))


def label(source: Any) -> str:
    """What the code calls a value: its variable, attribute or key."""
    for field in ("member", "index", "local_name", "global_name"):
        if isinstance(name := getattr(source, field, None), str):
            return name
    return str(source.name)


def install_guard(source: Any, check: Callable[[Any], bool], text: str) -> None:
    """Reuse the code being compiled only when `check` accepts the object found at `source`."""
    from torch._dynamo import guards
    from torch._guards import Guard

    def fp8pass_verdict(builder: Any, guard: Any) -> None:
        builder.get_guard_manager(guard).add_lambda_guard(check, [text], None)

    guards.install_guard(Guard(source, fp8pass_verdict))


def install_state_guard(check: Callable[[], bool], text: str) -> None:
    """Reuse the code being compiled only while `check()` holds.

    Dynamo skips the guards of modules and of constants whose dicts have not changed, so this one is attached to a
    mutable object that every frame has.
    """
    from torch._dynamo.source import GlobalSource

    install_guard(GlobalSource("__builtins__"), lambda _: check(), text)


def may_guard_on_sizes() -> bool:
    """False if the user promised a range with mark_dynamic(min=, max=), which a guard inside it would violate."""
    from torch.fx.experimental.symbolic_shapes import StrictMinMaxConstraint

    contexts = [tracked.symbolic_context for tracked in current_output().tracked_fakes]
    sizes = [size for context in contexts for size in getattr(context, "constraint_sizes", None) or ()]
    return not any(isinstance(size, StrictMinMaxConstraint) for size in sizes)


def specialize_layer_indices(gm: fx.GraphModule) -> None:
    """Give a graph that computes with a symbolic `layer_idx` its value, under a guard.

    The symbol is there only so that blocks can index a cache with shared code. Inductor cannot compile all arithmetic
    on it, such as a remainder that is then multiplied by a float.
    """
    for node in gm.graph.find_nodes(op="placeholder"):
        source, value = getattr(node, "_dynamo_source", None), node.meta.get("example_value")
        if node.users and isinstance(value, torch.SymInt) and source and LAYER_INDEX.match(source.name):
            for user in list(node.users):
                user.args, user.kwargs = fx.node.map_arg(
                    (user.args, user.kwargs), functools.partial(_constant_for, node, int(value))
                )
            gm.recompile()


def _constant_for(replaced: fx.Node, value: int, node: fx.Node) -> fx.Node | int:
    return value if node is replaced else node


def captured_whole_frame(gm: fx.GraphModule) -> bool:
    reason = getattr(gm, "compile_subgraph_reason", None)
    resumed = current_output().root_tx.f_code.co_name.startswith("torch_dynamo_resume")
    return reason is not None and not reason.graph_break and not resumed


def exhausted_function() -> str | None:
    """The function being compiled, if this is the last version of it that Dynamo will compile."""
    from torch._dynamo import config, eval_frame

    code = current_output().root_tx.f_code
    versions = len(eval_frame._debug_get_cache_entry_list(code)) + 1
    return f"{code.co_name} ({code.co_filename}:{code.co_firstlineno})" if versions == config.recompile_limit else None


def is_compile_wrapper(frame: FrameType) -> bool:
    return frame.f_code.co_name == "compile_wrapper" and frame.f_globals.get("__name__") == "torch._dynamo.eval_frame"


def region_name(node: fx.Node) -> str | None:
    return node.target.name() if isinstance(node.target, torch._ops.HigherOrderOperator) else None


def has_one_plain_backward(gm: fx.GraphModule) -> bool:
    """Whether AOTAutograd will neither unwrap a tensor subclass nor give a region a backward graph of its own."""
    inlined = {None, "autograd_function_apply", *PLAIN_REGIONS} - {"invoke_subgraph"}
    graphs = (module.graph for module in gm.modules() if isinstance(module, fx.GraphModule))
    inputs = [node.meta.get("example_value") for node in gm.graph.find_nodes(op="placeholder")]
    unwraps = any(hasattr(value, "__tensor_flatten__") for value in inputs)
    return not unwraps and all(region_name(node) in inlined for graph in graphs for node in graph.nodes)


def _checkpoints(gm: fx.GraphModule) -> list[fx.Node]:
    graphs = (module.graph for module in gm.modules() if isinstance(module, fx.GraphModule))
    return [node for graph in graphs for node in graph.nodes if region_name(node) == "tag_activation_checkpoint"]


def checkpointed_devices(gm: fx.GraphModule) -> set[torch.device]:
    """Return the devices on which a graph's backward recomputes something."""
    values = (value for node in _checkpoints(gm) for value in node.meta.get("example_value") or ())
    return {value.device for value in values if isinstance(value, torch.Tensor) and value.requires_grad}


def drop_checkpoints(gm: fx.GraphModule) -> None:
    """Turn each checkpoint into a plain call of its body."""
    for node in _checkpoints(gm):
        node.target, node.kwargs = torch.ops.higher_order.wrap, {}
        node.graph.owning_module.recompile()  # type: ignore[union-attr]


def frame_code() -> CodeType:
    return current_output().root_tx.f_code


def describe_frame() -> str:
    """Say in a few words what is being compiled."""
    module = frame_module()
    name = current_output().root_tx.f_code.co_name if module is None else type(module.value).__name__
    return f"{name} for {'training' if torch.is_grad_enabled() else 'inference'}"


def show_policy_plain_matmuls(body: fx.GraphModule, plain_calls: Callable[..., Any]) -> None:
    """Make a selective checkpoint's policy, written for the plain matmuls, apply to the FP8 ones too."""
    make_contexts = body.meta.get("_checkpoint_context_fn")
    if make_contexts is None:
        return

    def make_translated_contexts() -> Any:
        contexts = make_contexts()
        for context in contexts:
            if hasattr(context, "policy_fn"):
                context.policy_fn = functools.partial(_translate_policy, context.policy_fn, plain_calls)
        return contexts

    if cache_hash := getattr(make_contexts, "cache_hash", None) or getattr(
        getattr(make_contexts, "func", None), "cache_hash", None
    ):
        make_translated_contexts.cache_hash = cache_hash  # type: ignore[attr-defined]
    body.meta["_checkpoint_context_fn"] = make_translated_contexts


def _translate_policy(
    policy: Callable[..., Any], plain_calls: Callable[..., Any], context: Any, op: Any, *args: Any, **kwargs: Any
) -> Any:
    from torch.utils.checkpoint import CheckpointPolicy

    answer = policy(context, op, *args, **kwargs)
    saves = (True, CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)
    for call in plain_calls(op, args):
        if answer not in saves:
            answer = policy(context, *call)
    return answer
