import contextlib
import types

import pytest
import torch

from tests.compiling.conftest import captured  # noqa: F401

pytest.importorskip("transformers")


def storages(result):
    return [x.untyped_storage() for x in torch.utils._pytree.tree_leaves(result) if isinstance(x, torch.Tensor)]


@pytest.fixture
def replays(monkeypatch, captured):  # noqa: F811
    """Stands for CUDA graphs on the CPU. A replay runs a captured step's ops and graphs, and none of its Python."""
    from fp8pass.generation import entry, traces

    counts, add, tapes = types.SimpleNamespace(captures=0, replays=0), traces.Trace.add, []

    def add_to_tape(trace, function, arguments, run):
        result = add(trace, function, arguments, run)
        if tapes:
            tapes[0].append((torch.autocast("cpu", enabled=torch.is_autocast_enabled("cpu"))(run), storages(result)))
        return result

    def replay(tape):
        counts.replays += 1
        for run, kept in tape:
            for old, new in zip(kept, storages(run()), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)

    @contextlib.contextmanager
    def capturing():
        counts.captures += 1
        tapes.append(tape := [])
        try:
            yield types.SimpleNamespace(replay=lambda: replay(tape))
        finally:
            tapes.clear()

    monkeypatch.setattr(traces.Trace, "add", add_to_tape)
    monkeypatch.setattr(entry.Generation, "pool", lambda *args: types.SimpleNamespace(capturing=capturing))
    return counts
