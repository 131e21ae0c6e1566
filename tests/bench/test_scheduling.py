"""Real worker processes, whose tasks import only the standard library so that they start quickly."""

import threading
from dataclasses import dataclass

from bench.harness.turns import Memory, Task, Turns


@dataclass
class Code:
    """Arrives in the worker as a function of `seat`."""

    expression: str

    def __reduce__(self):
        return eval, (f"lambda seat: {self.expression}",)


def rows(tasks, timeout=120):
    return {task.name: row for task, row, _ in Turns(2, gigabytes=10, timeout=timeout).run(tasks)}


def test_a_task_that_fails_keeps_what_it_reported_and_the_others_go_on():
    start = "seat.hold_memory(True), seat.be_alone(), seat.report({'reached': True})"
    endings = {"raises": "int('x')", "crashes": "__import__('ctypes').string_at(0)", "fine": "None"}
    found = rows([Task(name, Code(f"({start}, {ending})"), 8, 8) for name, ending in endings.items()])
    assert all(row["reached"] for row in found.values()) and "failure" not in found["fine"]
    assert "raises failed: Traceback" in found["raises"]["failure"] and "ValueError" in found["raises"]["failure"]
    assert "Segmentation fault" in found["crashes"]["failure"]


def test_a_task_that_runs_out_of_memory_beside_others_is_tried_again(tmp_path):
    first_time = f"__import__('os').mkdir({str(tmp_path / 'tried')!r}) or exec('raise MemoryError(\"out of memory\")')"
    code = Code(f"seat.hold_memory(True) or __import__('os').listdir({str(tmp_path)!r}) or {first_time}")
    assert rows([Task("large", code, 1, 1), Task("other", Code("None"))]) == {
        "large": {"second_attempt": True},
        "other": {},
    }


def test_a_hung_task_is_ended_with_its_stack():
    failure = rows([Task("sleeper", Code("__import__('time').sleep(600)"))], timeout=4)["sleeper"]["failure"]
    assert "silent for 4 s" in failure and "in <lambda>" in failure


def test_a_task_gets_its_own_packages_and_caches_but_these_benchmarks(tmp_path):
    for package in ("fp8pass", "bench"):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text("OTHER = True")
    origins = "{name: hasattr(__import__(name), 'OTHER') for name in ('fp8pass', 'bench')}"
    code = Code(f"seat.report({origins} | {{'cache': __import__('os').environ['TRITON_CACHE_DIR']}})")
    found = rows([Task("other", code, packages=(tmp_path,), caches=tmp_path)])
    assert found["other"] == {"fp8pass": True, "bench": False, "cache": str(tmp_path / "triton")}


def test_a_task_enters_only_when_every_task_inside_could_still_run():
    memory, large, small, late = Memory(10), Task("", id, 2, 8), Task("", id, 2, 3), Task("", id, 1, 1)
    memory.hold(large, 2)
    memory.hold(small, 2)
    waiting = threading.Thread(target=memory.hold, args=(late, 1))
    waiting.start()
    waiting.join(0.1)
    assert waiting.is_alive()  # There is room now, but then the large task could never grow.
    memory.hold(large, 8)
    memory.release(small)
    waiting.join()
