"""Graph capture, op counts, error budgets and small models."""

import contextlib
import copy
import re
import warnings
from collections import Counter

import torch
import torch.nn.functional as F
from torch import fx, nn
from torch._inductor import compile_fx, config

import fp8pass
from fp8pass import backend as backend_module
from fp8pass._torch import inductor
from fp8pass.kernels.codegen.program import decode
from fp8pass.ops.batch import BATCH, decode_calls
from fp8pass.ops.matmul.weight_gradient import WEIGHT_GRADIENT

# Relative errors against unquantized arithmetic. e4m3 rounds each operand by 2.6%, and e5m2 by 5.3%.
ONE_MATMUL, ONE_MATMUL_E5M2, A_FEW_LAYERS = 0.045, 0.07, 0.15
# The least error that shows that FP8 was used. QUANTIZED is for one op, or for fp32: one bf16 matmul errs by 0.004.
# Two bf16 runs of a whole model differ by up to 0.015, and ABOVE_BF16 lies between that and one e4m3 operand's 0.026.
QUANTIZED, ABOVE_BF16 = 0.01, 0.02


def error(got, want):
    """Relative error in the Frobenius norm. An all-zero result scores 1."""
    got, want = got.detach().double(), want.detach().double()
    return float((got - want).norm() / want.norm())


def op_name(node):
    """`linear`, `_scaled_mm`, `fp8pass.linear`, ..."""
    name = str(node.target) if hasattr(node.target, "namespace") else getattr(node.target, "__name__", node.target)
    return name.removeprefix("aten.").removesuffix(".default")


def calls(gm):
    modules = [module for module in gm.modules() if isinstance(module, fx.GraphModule)]
    return [node for module in modules for node in module.graph.nodes if node.op in ("call_function", "call_method")]


def count_ops(*modules):
    """A batch counts as itself and as each call in it, and a matmul that may add to `.grad` also as that matmul."""
    nodes = [node for gm in modules for node in calls(gm)]
    batched = [op for node in nodes if node.target == BATCH for op, _ in decode_calls(*node.args)]
    inner = [str(op).removesuffix(".default") for op in batched]
    inner += ["_scaled_mm" for node in nodes if node.target == WEIGHT_GRADIENT]
    return Counter(map(op_name, nodes)) + Counter(inner)


class Graphs:
    """Records the graphs that fp8pass backends see and make.

    On the CPU every pass runs, but the final graphs are interpreted rather than built with a C++ compiler, unless
    `generate_code` is set. On the GPU they are always built.
    """

    def __init__(self, monkeypatch):
        self.before, self.after, self.settings = Counter(), Counter(), []
        self.modules = {"forward": [], "backward": []}
        self.generate_code = False
        rewrite_graph = backend_module.rewrite_graph

        def recording_rewrite(gm, *args):
            self.before += count_ops(gm)
            outcome = rewrite_graph(gm, *args)
            self.after += count_ops(gm)
            return outcome

        monkeypatch.setattr(backend_module, "rewrite_graph", recording_rewrite)
        monkeypatch.setattr(inductor, "compile_graph", self._compile)

    def _compile(self, gm, example_inputs, settings):
        self.settings.append(settings)
        uncached = {**settings, "fx_graph_cache": False}
        with torch._functorch.config.patch(enable_autograd_cache=False):
            return compile_fx.compile_fx(gm, example_inputs, inner_compile=self._finish, config_patches=uncached)

    def _finish(self, gm, inputs, **options):
        self.modules["backward" if options.get("is_backward") else "forward"].append(gm)
        if self.generate_code or any(getattr(tensor, "is_cuda", False) for tensor in inputs):
            return compile_fx.compile_fx_inner(gm, inputs, **options)
        for module in gm.modules():
            compile_fx.view_to_reshape(module)
            if config.post_grad_custom_post_pass:
                config.post_grad_custom_post_pass(module.graph)
            module.recompile()
        return torch._functorch.aot_autograd.make_boxed_func(gm.forward)

    @property
    def count(self):
        return len(self.settings)

    @property
    def forward(self):
        return count_ops(*self.modules["forward"])

    @property
    def backward(self):
        return count_ops(*self.modules["backward"])

    def kernels(self, stage):
        """The outputs of each fused row kernel, as in "norm: quantize store"."""
        nodes = [node for gm in self.modules[stage] for node in calls(gm) if op_name(node) == "fp8pass.fused_rows"]
        programs = [decode(node.args[0]) for node in nodes]
        kinds = [(program, [o.kind for o in program.outputs if program.width(o) > 1]) for program in programs]
        return Counter(
            f"{'norm' if program.has('sum') else 'pointwise'}: {' '.join(outputs)}" for program, outputs in kinds
        )


def results(model, *inputs, call=None):
    """The output, the inputs' gradients and the parameters' gradients, by name."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    model.zero_grad()
    output = (model if call is None else call)(*inputs)
    grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    output.backward(grad.to(output))
    found = {"output": output.detach().clone(), **{f"input {index}": x.grad for index, x in enumerate(inputs)}}
    found |= {name: parameter.grad for name, parameter in model.named_parameters()}
    return {name: value.clone() for name, value in found.items() if value is not None}


def assert_close(got, want, budget):
    assert got.keys() == want.keys()
    for name in want:
        assert (got[name].dtype, got[name].shape) == (want[name].dtype, want[name].shape), name
        assert want[name].isfinite().all() and got[name].isfinite().all(), f"{name} is not finite"
        if want[name].norm() > 1e-5:  # some gradients, such as that of attention's key bias, are only rounding noise
            assert error(got[name], want[name]) < budget, name


def assert_quantized(got, want, layers=()):
    """Most matrices are further off than bf16 would leave them, or with `layers`, each of those layers' gradients is.

    A vector's terms can cancel, so its error shows nothing. An error also spreads to other layers, so a test that
    depends on exactly which ones ran in FP8 must count their ops as well.
    """
    matrices = [name for name in want if want[name].norm() > 1e-5 and (want[name].dim() > 1 or name == "output")]
    exact = [name for name in matrices if error(got[name], want[name]) <= ABOVE_BF16]
    missed = [layer for layer in layers if f"{layer}.weight" not in set(matrices) - set(exact)]
    assert not missed if layers else 2 * len(exact) <= len(matrices), f"FP8 was not used for {missed or exact}"


def assert_fp8(got, want, budget=A_FEW_LAYERS, layers=()):
    """Close to the unquantized results, and not as close as they would be without FP8."""
    assert_close(got, want, budget)
    assert_quantized(got, want, layers)


def eager_fp8(model, names, recipe="rowwise_fp8_wgrad"):
    """A copy of a model with exactly these layers in FP8. Call it before compiling: it resets the caches."""
    patterns = [f"^{re.escape(name)}$" for name in names]
    return fp8pass.convert_linears_to_fp8(copy.deepcopy(model), recipe, patterns, multi_kernel=False, protect=False)


@contextlib.contextmanager
def fp8_warnings():
    """The messages of fp8pass's warnings, less the notice about the CPU."""
    messages = []

    def show(message, category, *rest):
        if category is fp8pass.Fp8Warning and "emulated" not in str(message):
            messages.append(str(message))

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = show
        yield messages


class Block(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.a, self.b = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.b(F.relu(self.a(x)) ** 2)


class Net(nn.Module):
    def __init__(self, depth=2, block=Block, width=32):
        super().__init__()
        self.blocks = nn.ModuleList(block(width) for _ in range(depth))
        self.head = nn.Linear(width, 16)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Module(nn.Module):
    """A model written in one expression: `Module(lambda m, x: m.a(x), a=nn.Linear(...))`."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def block_layers(*indices):
    return [f"blocks.{index}.{name}" for index in indices for name in "ab"]


def compile_and_run(model, *inputs, filter="", compile_options=None, **options):
    """FP8 results, unquantized results, and the report."""
    want = results(model, *inputs)
    backend = fp8pass.fp8_backend(filter, **{"when": "always", **options})
    got = results(model, *inputs, call=torch.compile(model, backend=backend, **(compile_options or {})))
    return got, want, backend.report()
