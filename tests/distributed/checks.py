"""Runs the checks on each rank. test_ranks.py launches it."""

import json
import os
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import fp8pass
from tests.distributed.data_checks import (
    all_gather_halves_the_bytes_whatever_the_cost_model_says,
    all_gather_refuses_shards_that_split_rows,
    all_gather_with_uneven_shards_and_dynamic_shapes,
    checkpoints_resume_with_and_without_us,
    ddp,
    ddp_with_accumulation,
    fsdp,
    fsdp_with_accumulation,
    fsdp_with_fp8_all_gather,
    padded_weights_are_not_kept_either,
    pretraining_example_resumes_where_it_stopped,
    sharded_experts,
)
from tests.distributed.tensor_checks import (
    example,
    replicated_weights_and_other_placements,
    sequence_parallel,
    tensor_parallel,
    tensor_parallel_with_weights_stored_as_in_by_out,
    two_dimensions,
)
from tests.harness import Graphs, Net, fp8_warnings

CHECKS = {
    2: [
        ddp,
        ddp_with_accumulation,
        fsdp,
        fsdp_with_accumulation,
        fsdp_with_fp8_all_gather,
        padded_weights_are_not_kept_either,
        all_gather_halves_the_bytes_whatever_the_cost_model_says,
        all_gather_with_uneven_shards_and_dynamic_shapes,
        checkpoints_resume_with_and_without_us,
        tensor_parallel,
        sequence_parallel,
        replicated_weights_and_other_placements,
        tensor_parallel_with_weights_stored_as_in_by_out,
        sharded_experts,
        pretraining_example_resumes_where_it_stopped,
        all_gather_refuses_shards_that_split_rows,
    ],
    4: [two_dimensions, example],
}


def run(check, device, folder):
    torch.manual_seed(0)
    torch.compiler.reset()
    with pytest.MonkeyPatch.context() as patch, fp8_warnings() as messages:
        check(device, Graphs(patch), folder)
    assert not messages, messages


def run_rank(rank, ranks, folder, rendezvous):
    """Writes what became of each check. It stops at a failure, since the other ranks may be waiting for it."""
    dist.init_process_group("gloo", rendezvous, timedelta(minutes=3), ranks, rank)
    outcomes = {}
    for check in CHECKS[ranks]:
        try:
            run(check, "cpu", folder)
            outcomes[check.__name__] = "passed"
        except BaseException:
            outcomes[check.__name__] = traceback.format_exc()
            raise
        finally:
            (folder / f"rank{rank}.json").write_text(json.dumps(outcomes))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    folder, ranks = Path(sys.argv[1]), int(sys.argv[2])
    if "RANK" in os.environ:
        run_rank(int(os.environ["RANK"]), ranks, folder, "env://")
    else:  # forked ranks share the imports of a first compile, which take longer than their checks
        with pytest.MonkeyPatch.context() as patch, torch.no_grad():  # autograd's threads would not survive a fork
            Graphs(patch)
            torch.compile(Net(1), backend=fp8pass.fp8_backend())(torch.randn(4, 32))
        arguments = (ranks, folder, f"file://{folder}/store")
        torch.multiprocessing.start_processes(run_rank, arguments, ranks, start_method="fork")
