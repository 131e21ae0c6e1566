"""The CUDA path on a machine with no GPU.

A model on the CPU is traced, differentiated and partitioned as usual, except that fp8pass is told that the CPU is an
H100. Each graph that reaches Inductor is then used twice: a copy on fake CUDA tensors goes through Inductor's passes,
lowering and code generation and through Triton's compiler, and the graph itself is interpreted for the results.
So the autograd engine never meets a CUDA tensor, and only Python functions are replaced.
"""

import contextlib
import copy
import re
import types
from collections import Counter

import pytest
import torch
from torch import fx
from torch._dynamo.device_interface import CudaInterface
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx, config, scheduler
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import hints, triton_helpers, triton_heuristics
from torch.utils._pytree import tree_map_only

from fp8pass._torch import inductor
from fp8pass.cost.cards import named_gpu
from fp8pass.kernels import _triton
from fp8pass.ops import support

CUDA = torch.device("cuda", 0)
# These passes run real kernels.
NO_KERNELS = {"shape_padding": False, "joint_graph_constant_folding": False, "compile_threads": 1}


def _properties(card):
    shared = 232448 if card.capability[0] in (9, 10) else 101376
    return types.SimpleNamespace(
        name=card.name,
        gcnArchName=card.name,
        major=card.capability[0],
        minor=card.capability[1],
        multi_processor_count=card.processors,
        total_memory=80 << 30,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        warp_size=32,
        L2_cache_size=50 << 20,
        shared_memory_per_block=49152,
        shared_memory_per_block_optin=shared,
        shared_memory_per_multiprocessor=shared + 1024,
    )


@contextlib.contextmanager
def _pretend(card, build):
    """Answer the questions that Inductor and Triton ask about the GPU. No kernel is loaded."""
    import triton
    from triton.backends.compiler import GPUTarget

    found = _properties(card)
    sizes = {"max_shared_mem": found.shared_memory_per_block_optin, "multiprocessor_count": card.processors}
    driver = types.SimpleNamespace(
        utils=types.SimpleNamespace(get_device_properties=lambda index: sizes),
        get_current_target=lambda: GPUTarget("cuda", 10 * found.major + found.minor, 32),
        get_current_device=lambda: 0,
        get_benchmarker=lambda: None,
    )
    answers = {"get_device_properties": found, "current_device": 0, "device_count": 1, "is_bf16_supported": True}
    answers |= {"synchronize": None, "_lazy_init": None, "exchange_device": 0, "maybe_exchange_device": 0}
    answers |= {"_exchange_device": 0, "_maybe_exchange_device": 0}
    answers |= {"is_available": False}  # under PYTORCH_NVML_BASED_CUDA_CHECK it would follow `device_count`
    with pytest.MonkeyPatch.context() as patch:
        for owner in (torch.cuda, CudaInterface, CudaInterface.Worker):
            for name in filter(vars(owner).__contains__, answers):
                answer = lambda *args, value=answers[name], **kwargs: value  # noqa: E731
                patch.setattr(owner, name, staticmethod(answer) if isinstance(owner, type) else answer)
        patch.setattr(triton.runtime.driver, "_active", driver)
        patch.setattr(triton_helpers, "set_driver_to_gpu", lambda: None)
        patch.setattr(scheduler, "has_triton", lambda *args, **kwargs: True)
        patch.setattr(torch.utils._triton, "has_triton_tensor_descriptor_host_tma", lambda: found.major >= 9)
        patch.setattr(triton_heuristics.CachingAutotuner, "precompile", _compile_only if build else _skip)
        try:
            yield
        finally:
            hints.DeviceProperties.create.cache_clear()


def _skip(*args, **kwargs):
    pass


def _compile_only(autotuner, *args, **kwargs):
    if autotuner.custom_kernel:  # Inductor's own kernels are not ours to test
        autotuner._precompile_worker()


def _on_cuda(gm, inputs):
    """A copy of an ATen graph, and of its inputs, with every tensor on the GPU."""
    mode, twins = torch._guards.detect_fake_mode(inputs), {}

    def move(tensor):  # one meta tensor on two fake devices, so that views stay views
        if id(tensor) not in twins:
            with torch._subclasses.fake_tensor.in_kernel_invocation_manager(mode), torch.no_grad():
                meta = tensor.detach()
            twins[id(tensor)] = type(tensor)(mode, meta, CUDA)
        return twins[id(tensor)]

    def moved(module):
        result = fx.GraphModule(module, copy.deepcopy(module.graph))
        for name, body in list(result.named_children()):
            setattr(result, name, moved(body))
        for node in result.graph.nodes:
            node.args, node.kwargs = tree_map_only(torch.device, lambda _: CUDA, (node.args, node.kwargs))
            if "val" in node.meta:
                node.meta["val"] = tree_map_only(torch.Tensor, move, node.meta["val"])
        result.recompile()
        return result

    gm = moved(gm)
    placeholders = gm.graph.find_nodes(op="placeholder")
    return gm, [node.meta.get("val", value) for node, value in zip(placeholders, inputs, strict=True)]


class _Interpreter(fx.Interpreter):
    def call_function(self, target, args, kwargs):
        if target is not torch.ops.aten._scaled_mm.default:  # the CPU's has no row scales in torch 2.11
            return super().call_function(target, args, kwargs)
        given = dict(zip((a.name for a in target._schema.arguments), args, strict=False)) | kwargs
        with torch.autocast("cpu", enabled=False):
            result = (given["self"].float() @ given["mat2"].float()) * given["scale_a"] * given["scale_b"]
        return (result if given.get("bias") is None else result + given["bias"]).to(given["out_dtype"])


class FakeCuda:
    """Records the CUDA wrapper code of each graph that an fp8pass backend compiles. Use the `fake_cuda` fixture.

    Code that asks `support.describe(device)` takes its CUDA branch; code that asks `tensor.is_cuda` does not. The
    results come from the ops' references. Set `card` before compiling to be another one than an H100.
    """

    def __init__(self, monkeypatch):
        self.card, self.code = "H100", {"forward": [], "backward": []}
        self.build = True  # whether Triton compiles our kernels, which takes most of the time
        self.compiled = []  # what Inductor returned for each graph; it cannot be called
        self.modules = []  # each graph, after our passes
        monkeypatch.setattr(support, "describe", lambda device: self._device)
        monkeypatch.setattr(support, "probe_rowwise_matmul", lambda device, dtype: None)
        monkeypatch.setattr(inductor, "compile_graph", self._compile)

    @property
    def _device(self):
        return named_gpu(self.card)

    def _compile(self, gm, example_inputs, settings):
        settings = {**settings, **NO_KERNELS, "fx_graph_cache": False}
        with torch._functorch.config.patch(enable_autograd_cache=False):
            return compile_fx.compile_fx(gm, example_inputs, inner_compile=self._finish, config_patches=settings)

    def inductor(self, gm, example_inputs, options=None):
        """A backend that stands for plain torch.compile."""
        return self._compile(gm, example_inputs, options or {})

    def _finish(self, gm, inputs, **options):
        codes = self.code["backward" if options.get("is_backward") else "forward"]
        with _pretend(self._device, self.build), pytest.MonkeyPatch.context() as patch:
            patch.setattr(GraphLowering, "save_output_code", codes.append)
            compiled = compile_fx.compile_fx_inner(*_on_cuda(gm, inputs), **options)
        self.compiled.append(compiled)
        compile_fx.view_to_reshape(gm)
        if config.post_grad_custom_post_pass:
            config.post_grad_custom_post_pass(gm.graph)
        self.modules.append(gm)
        return make_boxed_func(_Interpreter(gm).run)

    def _count(self, pattern, stage):
        return Counter(re.findall(pattern, "\n".join(self.code[stage]), re.MULTILINE))

    def launches(self, stage):
        """How often the wrappers launch each of our kernels, by its name less `fp8pass_`."""
        return self._count(r"^ *fp8pass_(\w+?)_\d+\.run\(", stage)

    def python_calls(self, stage):
        """How often the wrappers call each of our ops through Python's dispatcher."""
        return self._count(r"^[^#\n]*= torch\.ops\.fp8pass\.(\w+)\.default\(", stage)

    def matmuls(self, stage):
        """How often the wrappers call each of torch's matmuls: `mm`, `addmm`, `_scaled_mm`, ..."""
        return self._count(r"^[^#\n]*(?:extern_kernels|torch\.ops\.aten)\.(\w*mm)(?:_v2)?(?:\.\w+)?\(", stage)


@pytest.fixture
def fake_cuda(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("the GPU's own tests cover this")
    if torch.version.cuda is None or not _triton.AVAILABLE:
        pytest.skip("needs Triton and a CUDA build of torch")
    return FakeCuda(monkeypatch)
