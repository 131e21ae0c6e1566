"""Real worker processes, serving objects from the standard library so that nothing is compiled."""

import ctypes
import os
import time
from functools import partial
from types import SimpleNamespace

from bench.harness.scheduling import Job, ready_jobs
from bench.harness.workers import Worker

FINE = {"build": int, "compile": int, "first_step": int, "pid": os.getpid, "getenv": os.getenv}


def subject(**methods):
    return partial(SimpleNamespace, **{**FINE, **methods})


def test_failing_workers_are_reported_and_the_others_go_on():
    factories = {
        "cannot-start": partial(int, "start"),
        "raises": subject(compile=partial(int, "compile")),
        "crashes": subject(first_step=partial(ctypes.string_at, 0)),
        "fine": subject(),
    }
    jobs = [Job("first", factories, idle_bytes=0), Job("second", {"fine": subject()}, idle_bytes=0)]
    failures, pids, caches = {}, set(), set()
    for job, workers in ready_jobs(jobs, timeout=120, cold=True):
        failures[job.name] = {name: worker.failure for name, worker in workers.items()}
        pids.add(workers["fine"].call("pid"))
        caches |= {workers["fine"].call("getenv", name) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}

    assert "ValueError" in failures["first"]["cannot-start"]
    assert "failed in compile: Traceback" in failures["first"]["raises"]
    assert "Segmentation fault" in failures["first"]["crashes"]
    assert failures["first"]["fine"] is None and failures["second"] == {"fine": None}
    assert len(pids - {None, os.getpid()}) == 2
    assert len(caches - {None}) == 4


def test_a_hung_worker_is_ended_with_its_stack():
    worker = Worker("sleeper", subject(sleep=time.sleep), timeout=1)
    assert worker.call("sleep", 600) is None
    assert "Timeout" in worker.failure and "_attempt" in worker.failure
    assert worker.call("pid") is None
