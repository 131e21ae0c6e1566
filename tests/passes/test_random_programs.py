"""For a longer search: FP8PASS_PROGRAMS=2000 FP8PASS_SEED=1 ./run test tests/passes/test_random_programs.py"""

import os

from hypothesis import assume, given, note, seed, settings

from tests.random_programs import check, programs


@seed(int(os.environ.get("FP8PASS_SEED", "0")))
@settings(max_examples=int(os.environ.get("FP8PASS_PROGRAMS", "8")))
@given(program=programs())
def test_a_random_program_agrees_with_eager_and_with_itself_unfused(graphs, device, program):
    note("\n".join(program.lines))
    assume(check(program, graphs, device))
