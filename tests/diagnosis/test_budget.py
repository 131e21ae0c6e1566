"""Report.suggest."""

import copy
import pickle
import re

import pytest
import torch
from torch import nn

import fp8pass
from fp8pass import explain
from fp8pass.diagnosis.budget import fold_patterns, pattern_for
from tests.harness import Module, Net, error

pytestmark = pytest.mark.usefixtures("no_forecast")


def error_with(model, x, exclude):
    converted = fp8pass.convert_linears_to_fp8(copy.deepcopy(model), exclude=exclude, multi_kernel=False)
    return error(converted(x), model(x))


def test_the_budget_holds_on_a_batch_that_was_not_seen():
    model, (x, unseen) = Net(6), torch.randn(2, 64, 32)
    report = explain(model, x)
    whole = report.totals.output_error
    loose, middle, tight = (report.suggest(whole * share) for share in (2.1, 0.9, 0.6))
    assert loose == [] and 0 < len(middle) < len(tight) < 12
    assert error_with(model, unseen, middle) <= 0.9 * whole and 0 < error_with(model, unseen, tight) <= 0.6 * whole


def test_of_two_layers_that_do_equal_harm_the_cheaper_goes():
    def forward(m, x):
        return m.large(x.repeat(1, 16) * torch.linspace(0.5, 1.3, 512)) + m.small(x)

    model, x = Module(forward, large=nn.Linear(512, 32), small=nn.Linear(32, 32)), torch.randn(64, 32)
    report = explain(model, x, filter="")
    assert report.findings["large"].error_share == pytest.approx(0.5, abs=0.15)
    assert report.suggest(0.9 * report.totals.output_error, margin=0) == ["^small$"]


@pytest.mark.parametrize(("exclude", "kept"), [(r"0\.a", r"0\.a"), (lambda name, _: "0.a" in name, r"^blocks\.0\.a$")])
def test_the_users_own_exclusions_stay(exclude, kept):
    report = explain(Net(3), torch.randn(32, 32), exclude=exclude, recipe="int8")
    first, *others = report.suggest(0.8 * report.totals.output_error, margin=0)
    assert first == kept and others


def test_folded_patterns_match_the_same_names():
    chosen = ["b.1.up", "b.12.up", "b.1.e.0", "b.2.e.0", "b.2.e.1", "s.0", "s.2", "0", "fc1", "a|b.3.(x)", "a|b.4.(x)"]
    others = ["b.2.up", "b.112.up", "b.1.up2", "b.1.e.1", "s.1", "s.02", "s.", "1", "fc2", "a", "b.3.x"]
    folded = fold_patterns([pattern_for(name) for name in chosen])
    assert len(folded) == 7 and folded[0] == r"^b\.(1|12)\.up$"
    assert [name for name in chosen + others if any(re.search(pattern, name) for pattern in folded)] == chosen


def test_a_budget_that_cannot_be_met_or_is_no_budget_is_refused():
    report = explain(Net(), torch.randn(32, 32))
    with pytest.raises(ValueError, match="no exclude list keeps the output's error within 1e-06"):
        report.suggest(max_error=1e-6)
    with pytest.raises(ValueError, match="max_error must be a number above zero"):
        report.suggest(-1)
    with pytest.raises(ValueError, match="margin must be a share"):
        report.suggest(0.1, margin=1)
    with pytest.raises(ValueError, match="no model to run"):
        pickle.loads(pickle.dumps(report)).suggest(0.1)
