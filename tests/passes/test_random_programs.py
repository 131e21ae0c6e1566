"""Random programs against eager. A longer search takes two to three CPU seconds for each:

FP8PASS_PROGRAMS=2000 FP8PASS_SEED=1 ./run test tests/passes/test_random_programs.py -k agrees
"""

import os

from hypothesis import Phase, assume, given, note, seed, settings

from tests.random_programs import check, programs

FUSED = {"fused_rows", "fused_transpose", "batch"}  # an op whose lowering fails is called through Python
SEED, COUNT = int(os.environ.get("FP8PASS_SEED", "0")), int(os.environ.get("FP8PASS_PROGRAMS", "12"))
UNSHRUNK = [Phase.generate]  # a program comes from one drawn seed, and a smaller seed gives no smaller program


@seed(SEED)
@settings(max_examples=COUNT, phases=UNSHRUNK)
@given(program=programs())
def test_a_random_program_agrees_with_eager_and_with_itself_unfused(graphs, device, program):
    note("\n".join(program.lines))
    graphs.modules = {"forward": [], "backward": []}  # or a long search would keep every graph
    assume(check(program, graphs, device))


@seed(SEED + 1)
@settings(max_examples=max(COUNT // 10, 2), phases=UNSHRUNK)
@given(program=programs())
def test_a_random_programs_kernels_are_generated_for_cuda(fake_cuda, program):
    note("\n".join(program.lines))
    fake_cuda.code = {"forward": [], "backward": []}
    assume(check(program, fake_cuda))
    assert not {*fake_cuda.python_calls("forward"), *fake_cuda.python_calls("backward")} & FUSED
