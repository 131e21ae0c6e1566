import re

import pytest
import torch

from bench.harness.contenders import Contender
from bench.harness.errors import relative_error
from bench.harness.serving import CONTENDERS, SERVICES, quantizable
from bench.inference import Server, doubt


class RefusesOneToken(Contender):
    def prepare(self, model):
        def backend(gm, inputs):
            def run(*args):
                if any(arg.shape[:2] == (1, 1) for arg in args):
                    raise RuntimeError("too few tokens")
                return gm(*args)

            return run

        return backend


def test_a_length_that_fails_does_not_cost_the_others(monkeypatch):
    monkeypatch.setattr("torch.set_grad_enabled", lambda mode: None)
    server = Server(SERVICES["llama-8b-linears"].tiny(), RefusesOneToken(), "cpu")
    monkeypatch.undo()
    server.build()
    server.rows = [{"compile_s": 0.0}, {"compile_s": 0.0}]
    server.first_step()
    assert "too few tokens" in server.row(0)["failure"] and server.time_round(0) is None
    assert server.time_round(1) > 0 and server.row(1)["error"] == 0


@pytest.mark.parametrize("name", ["flux", "llama-8b-prefill"])
@torch.no_grad()
def test_the_error_moves_when_any_one_matmul_is_spoiled(name):
    pytest.importorskip("diffusers")
    service = SERVICES[name].tiny()
    model, (x,) = service.build("cpu")
    want = service.contribution(x, model(x))

    def error():
        return relative_error([service.contribution(x, model(x))], [want])

    spoiled = {}
    for layer_name, layer in quantizable(model).items():
        with layer.register_forward_hook(lambda layer, inputs, output: -output):
            spoiled[layer_name] = error()
    assert error() == 0 and min(spoiled.values()) > 0.005
    contender = CONTENDERS["float8"]
    assert len(contender.converted(model, contender.prepare(model))) == len(spoiled)
    quantized = error()
    assert 0.02 < quantized < 0.2
    # Queries, keys and the prompt's short stream weigh little in any output. The rest must stand out from FP8's error.
    heavy = [error for name, error in spoiled.items() if not re.search(r"_[qk]$|\b[qk]_proj|add_|context", name)]
    assert len(heavy) >= 10 and min(heavy) > 3 * quantized


def test_a_row_that_cannot_show_quantization_is_doubted():
    bf16 = {"error": 0.0057}
    assert "under twice bf16's" in doubt({"converted": 20, "error": 0.0057}, bf16)
    assert "no layer" in doubt({"converted": 0, "error": 0.06}, bf16)
    assert doubt({"converted": 20, "error": 0.06}, bf16) is None
