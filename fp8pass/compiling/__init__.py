"""compile_: choose how to compile a model, and install the compiled calls in its modules."""

from fp8pass.compiling.compile import compile_

__all__ = ["compile_"]
