from bench.harness.contenders import Contender
from bench.harness.serving import SERVICES
from bench.inference import Server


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
