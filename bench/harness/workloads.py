"""Named models and shapes, and the training step of each."""

import copy
import itertools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bench.harness.architectures import Gpt2Block, transformers_module, transformers_stack
from bench.harness.compiling import compile_only
from bench.harness.contenders import DEFAULT, STANDARD, inductor
from fp8pass import Fp8Warning
from fp8pass.demo.llama import Llama, Shape, Stack, initialise_

DTYPE = torch.bfloat16


@contextmanager
def creating_on(device: str) -> Iterator[None]:
    """New tensors are on the device, in DTYPE."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(DTYPE)
    try:
        with torch.device(device):
            yield
    finally:
        torch.set_default_dtype(previous)


class BlocksTask:
    """Forward and backward of a stack of blocks, on a random input and a random output gradient."""

    def __init__(self, model: Stack, shape: Shape) -> None:
        self.model = model
        self.inputs, self.output_grad = self._draw(shape, torch.Generator(model.cos.device).manual_seed(1))
        self._leaves = [*model.parameters(), *self.inputs]

    def _draw(self, shape: Shape, generator: torch.Generator) -> tuple[tuple[Tensor, ...], Tensor | None]:
        size = (shape.batch, shape.sequence, shape.width)
        x, grad = (torch.randn(size, generator=generator, device=generator.device, dtype=DTYPE) for _ in range(2))
        return (x.requires_grad_(),), grad

    def twin(self) -> Any:
        """The same task on the same tensors, with modules of its own that a contender may change."""
        shared = {id(tensor): tensor for tensor in itertools.chain(self.model.parameters(), self.model.buffers())}
        twin = copy.copy(self)
        twin.model = copy.deepcopy(self.model, shared)
        return twin

    def compile(self, backend: Any) -> None:
        self.model.compile(backend=backend, dynamic=False)
        compile_only(self.forward)

    def forward(self) -> Tensor:
        return self.model(*self.inputs)

    def forward_backward(self) -> Tensor:
        self.drop_gradients()
        output = self.forward()
        output.backward(self.output_grad)
        return output.detach()

    def step(self) -> None:
        self.forward_backward()

    def drop_gradients(self) -> None:
        for leaf in self._leaves:
            leaf.grad = None

    def release(self) -> None:
        """Gives back all the GPU memory that is not needed between steps."""
        self.drop_gradients()
        torch.cuda.empty_cache()


class TrainingTask(BlocksTask):
    """A whole training step of a language model with tied embeddings, compiled block by block."""

    model: Llama

    def __init__(self, model: Llama, shape: Shape) -> None:
        model.head.logits.weight = model.embedding.weight
        super().__init__(model, shape)
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def _draw(self, shape: Shape, generator: torch.Generator) -> tuple[tuple[Tensor, ...], Tensor | None]:
        draw = partial(torch.randint, shape.vocabulary, (shape.batch, shape.sequence), device=generator.device)
        return (draw(generator=generator), draw(generator=generator)), None

    def compile(self, backend: Any) -> None:
        for block in self.model.blocks:
            block.compile(backend=backend, dynamic=False)
        self.model.head.compile(backend=inductor, dynamic=False)
        tokens, targets = self.inputs
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Fp8Warning)  # stopping in the first block looks like missing the others
            compile_only(self.forward)
        compile_only(lambda: self.model.head(self.model.embedding(tokens), targets))

    def step(self) -> None:
        self.forward_backward()
        self.optimizer.step()


@dataclass(frozen=True)
class Workload:
    shape: Shape
    architecture: Callable[[Shape], nn.Module] = Stack
    task: Callable[[Any, Shape], BlocksTask] = BlocksTask
    imports: tuple[str, ...] = ()
    contenders: tuple[str, ...] = tuple(STANDARD)  # by default; bf16 always runs

    def build(self, device: str) -> BlocksTask:
        """The same weights and inputs in every process, created on the device in their final dtype."""
        with creating_on(device):
            model: Any = self.architecture(self.shape)
        initialise_(model, seed=0)
        return self.task(model, self.shape)

    def tiny(self) -> "Workload":
        kv_heads = 2 if self.shape.kv_heads == self.shape.heads else 1
        return replace(self, shape=Shape(128, 256, 2, kv_heads, min(2, self.shape.layers), batch=2, sequence=32))

    def load_libraries(self, device: str) -> None:
        """Takes a toy eager step, so that loading cuBLAS and cuDNN happens now and is charged to nobody."""
        toy = self.tiny().build(device)
        toy.step()
        toy.release()

    @property
    def idle_bytes(self) -> int:
        """About how much GPU memory the task keeps between steps."""
        s = self.shape
        parameters = s.layers * s.width * (2 * s.width + 2 * s.kv_heads * s.head_size + 3 * s.ffn)
        if self.task is TrainingTask:
            return 3 * (parameters + s.vocabulary * s.width) * DTYPE.itemsize
        return (parameters + 2 * s.tokens * s.width) * DTYPE.itemsize


def _from_transformers(family: str, shape: Shape) -> Workload:
    imports = (transformers_module(family),)
    return Workload(shape, partial(transformers_stack, family), imports=imports, contenders=(DEFAULT,))


LLAMA_8B = Shape(width=4096, ffn=14336, heads=32, kv_heads=8, layers=4, batch=2, sequence=4096)
LLAMA_1B = Shape(width=2048, ffn=8192, heads=32, kv_heads=8, layers=4, batch=8, sequence=2048)
GPT2 = Shape(width=768, ffn=3072, heads=12, kv_heads=12, layers=4, batch=32, sequence=1024)
WHOLE_LLAMA_1B = replace(LLAMA_1B, layers=16, batch=4, vocabulary=128256)

# In running order. GPT-2 feels the host's speed most, so it comes last, when nothing is compiling.
WORKLOADS = {
    "llama-8b": Workload(LLAMA_8B, contenders=(*STANDARD, "fp8pass-blockwise", "fp8pass-int8_training")),
    "hf-llama-8b": _from_transformers("Llama", LLAMA_8B),
    "hf-qwen-8b": _from_transformers("Qwen2", LLAMA_8B),
    "llama-1b": Workload(LLAMA_1B),
    "hf-llama-1b": _from_transformers("Llama", LLAMA_1B),
    "llama-1b-step": Workload(WHOLE_LLAMA_1B, Llama, TrainingTask, contenders=(DEFAULT, "torchao-rowwise")),
    "gpt2": Workload(GPT2, partial(Stack, block=Gpt2Block)),
}
