"""Names and layouts of torch's internals that we read, and whose change would raise nothing."""

import collections
import sys

import pytest
import torch
from torch import nn
from torch._functorch.aot_autograd import aot_module_simplified
from torch._functorch.partitioners import default_partition
from torch._higher_order_ops import triton_kernel_wrap
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import fp8pass
from fp8pass._torch import dynamo, inductor
from tests.harness import Module, op_name

TABLE = {"global": nn.Linear(4, 4)}


def ask(function, question, *inputs):
    """What `question(gm)` answers inside the backend, for each graph."""
    answers = []
    torch.compile(function, backend=lambda gm, _: answers.append(question(gm)) or gm.forward)(*inputs)
    return answers


def test_a_backend_can_tell_that_dynamo_called_it():
    assert ask(torch.sin, lambda gm: dynamo.is_compiling_a_frame(), torch.ones(2)) == [True]
    assert not dynamo.is_compiling_a_frame()


def test_each_weight_can_be_followed_back_to_its_module():
    class Owner(nn.Module):
        def __init__(self):
            super().__init__()
            self.attribute, self.sequence = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4))
            self.list, self.dict = nn.ModuleList([nn.Linear(4, 4)]), nn.ModuleDict({"a key": nn.Linear(4, 4)})

        def forward(self, x, argument):
            for layer in (self.attribute, self.sequence, *self.list, self.dict["a key"], argument, TABLE["global"]):
                x = layer(x)
            return enclosed(x)

    def owners(gm):
        paths = [dynamo.access_path(node) for node in gm.graph.find_nodes(op="placeholder")]
        modules = [[step.value for step in path if isinstance(step.value, nn.Module)] for path in paths]
        found = {id(path[0].value): along[0] for path, along in zip(paths, modules, strict=True) if along}
        callers = [dynamo.calling_module(node).value for node in gm.graph.nodes if op_name(node) == "linear"]
        return found, callers

    model, argument, enclosed = Owner(), nn.Linear(4, 4), nn.Linear(4, 4)
    ((found, callers),) = ask(model, owners, torch.ones(4), argument)
    layers = [*(m for m in model.modules() if isinstance(m, nn.Linear)), argument, TABLE["global"], enclosed]
    assert [found.get(id(layer.weight)) for layer in layers] == callers == layers


def test_a_frame_with_a_graph_break_is_not_taken_for_a_whole_one():
    def broken(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    assert ask(lambda x: x.sin(), dynamo.captured_whole_frame, torch.ones(2)) == [True]
    assert ask(broken, dynamo.captured_whole_frame, torch.ones(2)) == [False, False]


def test_the_frame_of_torch_compiles_wrapper_is_recognised():
    def wrappers(gm):
        frame, count = sys._getframe(), 0
        while frame := frame.f_back:
            count += dynamo.is_compile_wrapper(frame)
        return count

    assert ask(lambda x: x.sin(), wrappers, torch.ones(2)) == [1] and wrappers(None) == 0


def test_the_last_version_before_the_recompile_limit_is_recognised():
    answers = []

    def scaled(x, mode):
        return x * len(mode)

    compiled = torch.compile(scaled, backend=lambda gm, _: answers.append(dynamo.exhausted_function()) or gm.forward)
    with torch._dynamo.config.patch(recompile_limit=2):
        for mode in ("a", "bb", "ccc"):
            compiled(torch.ones(2), mode)
    assert len(answers) == 2 and answers[0] is None and answers[1].startswith("scaled")


@pytest.mark.parametrize("bounds", [{}, {"min": 2, "max": 64}])
def test_a_promised_range_of_sizes_is_seen(bounds):
    x = torch.ones(8)
    torch._dynamo.mark_dynamic(x, 0, **bounds)
    assert ask(lambda x: x.sin(), lambda gm: dynamo.may_guard_on_sizes(), x) == [not bounds]


def test_wrappers_keep_their_modules_under_the_attributes_that_names_leave_out():
    from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE

    wrapped = [torch.compile(nn.ReLU(), backend="eager"), checkpoint_wrapper(nn.ReLU())]
    attributes = {name for wrapper in wrapped for name, _ in wrapper.named_children()}
    assert {*attributes, FSDP_WRAPPED_MODULE} == set(dynamo.WRAPPER_ATTRIBUTES)


def test_the_bodies_of_plain_regions_are_where_we_look_for_them():
    region = torch.compiler.nested_compile_region(lambda x: x.sin())

    class Contexts(nn.Module):
        def forward(self, x):
            with torch.autocast("cpu"):
                x = x @ x
            with torch.no_grad():
                return x.cos()

    def regions(gm):
        nodes = {name: node for node in gm.graph.nodes if (name := dynamo.region_name(node))}
        for name, node in nodes.items():
            body, first_operand = dynamo.PLAIN_REGIONS[name]
            operands = gm.get_submodule(node.args[body].target).graph.find_nodes(op="placeholder")
            assert len(node.args[first_operand:]) == len(operands) == 1
        return nodes.keys()

    x = torch.ones(2, 2, requires_grad=True)
    (traced,) = ask(lambda x: region(region(checkpoint(torch.tanh, x, use_reentrant=False))), regions, x)
    (kept,) = ask(
        lambda x: checkpoint(torch.tanh, x, use_reentrant=False),
        lambda gm: dynamo.drop_checkpoints(gm) or regions(gm),
        x,
    )
    assert traced | kept | regions(torch.export.export(Contexts(), (x,)).graph_module) == dynamo.PLAIN_REGIONS.keys()


def test_a_joint_graph_marks_gradients_checkpoints_and_origins():
    seen = {}

    def partition(joint, inputs, **options):
        nodes = {op_name(node): node for node in reversed(joint.graph.nodes)}
        seen["gradients"] = sum(map(inductor.is_incoming_gradient, joint.graph.nodes))
        seen["forward"] = [op_name(node) for node in inductor.forward_outputs(joint.graph)]
        seen["checkpointed"] = [inductor.is_checkpointed(nodes[name]) for name in ("tanh", "exp")]
        seen["origin"] = inductor.traced_from(nodes["exp"])
        return default_partition(joint, inputs, **options)

    def backend(gm, inputs):
        return aot_module_simplified(gm, inputs, lambda gm, _: gm.forward, partition_fn=partition)

    x = torch.ones(2, requires_grad=True)
    torch.compile(lambda x: torch.exp(checkpoint(torch.tanh, x, use_reentrant=False)), backend=backend)(x)
    assert seen == {"gradients": 1, "forward": ["exp"], "checkpointed": [True, False], "origin": torch.exp}


def test_inductor_analyses_a_kernel_once_however_often_it_is_launched(fake_cuda, monkeypatch):
    analysed, generate = collections.Counter(), triton_kernel_wrap.generate_ttir

    def counting(kernel, *args):
        analysed[kernel] += 1
        return generate(kernel, *args)

    monkeypatch.setattr(triton_kernel_wrap, "generate_ttir", counting)
    model = Module(lambda m, x: m.a(m.a(m.a(m.a(x)))), a=nn.Linear(176, 176, bias=False)).bfloat16()
    with torch.no_grad():
        torch.compile(model, backend=fp8pass.fp8_backend("", when="always"))(torch.ones(16, 176).bfloat16())
    assert 0 < analysed.total() < 4 <= fake_cuda.launches("forward").total()
