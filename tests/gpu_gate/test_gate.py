"""The gate's own behaviour, on small scripts in place of its sections."""

import json
import math
import resource
import subprocess
import sys
from dataclasses import replace
from textwrap import dedent

import psutil
import pytest
import torch

from gate.process import ROOT, SectionProcess
from gate.report import LOG_CHARACTERS, Report
from gate.schedule import Limits, Schedule
from gate.sections import Section, all_sections, checks, choose
from gate.targets import Target, all_targets
from serving import eventually
from tokenloom_weights.synthetic import RandomFourBitWeights, spec_of

# No test should reach the deadline, which only keeps a broken gate from hanging the suite.
ROOMY = Limits(gigabytes=10, processes=10, seconds=120, section_seconds=math.inf, turn_seconds=math.inf)
PRELUDE = """
import os, pathlib, subprocess, sys, threading, time
from gate.messages import alone, figure, say

def hang():
    say("hanging")
    threading.Event().wait()

def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.01)
"""


def script(name, code="", gigabytes=1):
    return Section(name, ["-c", PRELUDE + dedent(code)], gigabytes)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs sections as the gate does. `watch` is called after each save, and may tighten the limits."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    core = resource.getrlimit(resource.RLIMIT_CORE)
    resource.setrlimit(resource.RLIMIT_CORE, (0, core[1]))

    def run(*sections, watch=lambda schedule: None, targets=None, **limits):
        processes = [SectionProcess(section) for section in sections]
        report = Report(processes, targets or {}, tmp_path, rehearsal=False)
        schedule = Schedule(processes, replace(ROOMY, **limits))

        def save():
            report.save()
            watch(schedule)

        schedule.run(save)
        report.show()
        return saved(tmp_path)

    yield run
    resource.setrlimit(resource.RLIMIT_CORE, core)


def saved(folder):
    return json.loads((folder / "gate.json").read_text()) | {"log": (folder / "gate.log").read_text()}


def statuses(report):
    return [section["status"] for section in report["sections"].values()]


def once_hanging(**limits):
    """So that time runs out at a known place, however slow the machine is."""

    def watch(schedule):
        if any("\nhanging\n" in process.log for process in schedule.processes):
            schedule.limits = replace(schedule.limits, **limits)

    return watch


def test_a_section_out_of_time_leaves_every_threads_traceback_and_the_next_one_runs(run):
    stuck = """
        def in_another_thread():
            hang()
        def in_the_main_thread():
            thread = threading.Thread(target=in_another_thread)
            thread.start()
            thread.join()
        in_the_main_thread()
    """

    def watch(schedule):
        first = schedule.processes[0]
        is_stuck = first.status == "running" and "\nhanging\n" in first.log
        schedule.limits = replace(schedule.limits, section_seconds=0 if is_stuck else math.inf)

    report = run(script("stuck", stuck), script("next"), processes=1, watch=watch)
    assert statuses(report) == ["out of time", "passed"]
    assert "in in_another_thread" in report["log"] and "in in_the_main_thread" in report["log"]


def test_a_failure_keeps_its_traceback_though_pytest_never_reaches_its_summary(run, tmp_path):
    file, hanging = tmp_path / "test_fake.py", tmp_path / "hanging"
    file.write_text(
        dedent(f"""
            import pathlib, threading
            def test_wrong():
                assert 6 * 7 == 41
            def test_stuck():
                pathlib.Path({str(hanging)!r}).touch()
                threading.Event().wait()
        """)
    )
    (check,) = checks("operations", 1, rehearse=True)
    options = check.arguments[: check.arguments.index("tests/kernels/cuda/test_operations.py")]

    def watch(schedule):
        if hanging.exists():
            schedule.limits = replace(schedule.limits, seconds=0)

    report = run(Section("check", [*options, str(file)], 1), watch=watch)
    assert statuses(report) == ["out of time"]
    assert "assert (6 * 7) == 41" in report["log"] and "in test_stuck" in report["log"]


def test_at_the_deadline_paused_sections_leave_tracebacks_and_the_rest_are_not_started(run, tmp_path, capsys):
    ready = str(tmp_path / "ready")
    paused = f"def while_paused():\n    open({ready!r}, 'w'); time.sleep(999)\nwhile_paused()"
    timed = f"wait_for({ready!r})\nwith alone(): hang()"
    sections = script("paused", paused), script("timed", timed), script("late", gigabytes=9)
    report = run(*sections, watch=once_hanging(seconds=0))
    assert statuses(report) == ["out of time", "out of time", "not started"]
    assert "in while_paused" in report["log"]
    assert "NOT STARTED" in capsys.readouterr().out


def test_a_timing_pauses_the_others_and_their_children_until_it_ends(run, tmp_path):
    pid, timed = str(tmp_path / "pid"), str(tmp_path / "timed")
    other = f"""
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(999)"])
        pathlib.Path({pid!r} + ".part").write_text(f"{{os.getpid()}} {{child.pid}}")
        os.rename({pid!r} + ".part", {pid!r})
        wait_for({timed!r})
    """
    timing = f"""
        import psutil
        wait_for({pid!r})
        others = [psutil.Process(int(each)) for each in open({pid!r}).read().split()]
        with alone():
            while any(each.status() != psutil.STATUS_STOPPED for each in others):
                time.sleep(0.01)
            open({timed!r}, "w")
    """
    assert statuses(run(script("other", other), script("timing", timing))) == ["passed", "passed"]
    child = int((tmp_path / "pid").read_text().split()[1])
    eventually(lambda: has_ended(child))


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(("fault", "status"), [("hang()", "out of time"), ("os._exit(3)", "failed")])
def test_a_timing_that_hangs_or_crashes_lets_the_others_go_on(run, tmp_path, fault, status):
    mark = str(tmp_path / "mark")
    sections = (
        script("faulty", f"with alone(): open({mark!r}, 'w'); {fault}"),
        script("other", f"wait_for({mark!r})"),
    )
    assert statuses(run(*sections, watch=once_hanging(turn_seconds=0))) == [status, "passed"]


@pytest.mark.parametrize(
    ("limits", "waves"),
    [({}, ["ab", "cd", "e"]), ({"gigabytes": 99, "processes": 3}, ["abc", "de"])],
)
def test_sections_start_in_order_as_memory_and_cores_allow(run, tmp_path, limits, waves):
    sizes, seen = {"a": 4, "b": 4, "c": 9, "d": 1, "e": 50}, []

    def watch(schedule):
        running = [process for process in schedule.processes if process.status == "running"]
        if running:
            seen.append("".join(process.section.name for process in running))
        for process in running:  # a whole wave ends at once
            (tmp_path / process.section.name).touch()
            eventually(lambda process=process: process.poll() or process.status == "passed")

    sections = [script(name, f"wait_for({str(tmp_path / name)!r})", size) for name, size in sizes.items()]
    run(*sections, watch=watch, **limits)
    assert seen == waves


def test_figures_targets_and_the_log_are_saved_while_a_section_still_runs(run, tmp_path):
    targets = {"known": Target(1, "slow: speed", 2), "unknown": Target(1, "slow: speed", "slow: later")}
    meanwhile = []

    def watch(schedule):
        if "half a li" in (report := saved(tmp_path))["log"] and not meanwhile:
            meanwhile.append(report)
            (tmp_path / "seen").touch()

    code = f"print(end='.'); figure('speed', 3); print(end='half a li'); wait_for({str(tmp_path / 'seen')!r})"
    run(script("slow", code), watch=watch, targets=targets)
    (report,) = meanwhile
    assert (statuses(report), report["figures"]) == (["running"], {"slow: speed": 3})
    assert [target["measured"] for target in report["targets"].values()] == [1.5, None]


def test_an_interrupted_gate_stops_its_sections_and_saves_their_tracebacks(run, tmp_path):
    def watch(schedule):
        (process,) = schedule.processes
        if process.status == "running" and "\nhanging\n" in process.log:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(script("stuck", "hang()"), watch=watch)
    assert statuses(saved(tmp_path)) == ["failed"]
    assert "in hang" in saved(tmp_path)["log"]


def test_a_flood_of_output_keeps_its_start_and_its_end(run):
    log = run(script("flood", f"print('first', 'x' * {3 * LOG_CHARACTERS}, 'last')"))["log"]
    assert "first" in log and "last" in log and len(log) < 1.01 * LOG_CHARACTERS


def gate(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "gate", *arguments], cwd=ROOT, capture_output=True, text=True
    )


def test_sections_are_chosen_by_name_or_its_start_and_keep_their_order():
    listed = gate("attention", "--list", "ours llama-1b", "check eng").stdout.splitlines()
    assert listed == ["check engine 1", "check engine 2", "check engine 3", "ours llama-1b", "attention"]
    assert choose(all_sections(False), []) == all_sections(False)


def test_an_unknown_name_is_refused_with_the_valid_ones():
    refusal = gate("machine", "atention")
    assert refusal.returncode == 2 and "'atention'" in refusal.stderr
    assert all(repr(section.name) in refusal.stderr for section in all_sections(False))


def test_every_check_names_a_file_that_exists():
    files = {word for section in all_sections(False) for word in section.arguments if word.endswith(".py")}
    assert files and all((ROOT / file).exists() for file in files)


def test_every_target_takes_its_figures_from_sections_that_exist():
    sides = [side for target in all_targets(False).values() for side in (target.top, target.bottom)]
    named = {side.partition(": ")[0] for side in sides if isinstance(side, str)}
    assert named and named <= {section.name for section in all_sections(False)}


def test_a_token_of_a_model_with_experts_is_charged_for_its_chosen_ones_and_the_whole_router():
    pytest.importorskip("triton")
    from gate.timings.blocks import bytes_for_a_token

    spec = spec_of("qwen3-30b-a3b")
    one_layer = replace(spec, layers=spec.layers[:1])  # whose `down` and values have 6 bits
    q4, q6 = 4.625 / 8, 6.625 / 8  # bytes for a weight on the card
    head, router = 151936 * 2048 * q6, 128 * 2048 * 2
    attention = 2048 * ((4096 + 512 + 4096) * q4 + 512 * q6)
    experts = 8 * 768 * 2048 * (2 * q4 + q6)
    found = bytes_for_a_token(RandomFourBitWeights(one_layer, torch.device("cpu")), torch.bfloat16)
    assert found == pytest.approx(head + router + attention + experts, abs=1)


KILLED_GATE = """
import os, signal, time
from gate.process import SectionProcess
from gate.sections import Section

code = "import os, subprocess as s; print(os.getpid(), s.Popen(['sleep', '600']).pid); os.wait()"
running, paused = processes = [SectionProcess(Section(name, ["-c", code], 1)) for name in "ab"]
for process in processes:
    process.start()
    while not process.log.endswith("\\n"):
        time.sleep(0.01)
        process.poll()
paused.pause()
print(running.log, paused.log, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_gate_that_is_killed_outright_takes_its_sections_and_their_children_with_it():
    done = subprocess.run([sys.executable, "-c", KILLED_GATE], cwd=ROOT, stdout=subprocess.PIPE, timeout=120)
    pids = set(map(int, done.stdout.split()))
    assert len(pids) == 4
    eventually(lambda: not any(p.pid in pids and p.status() != "zombie" for p in psutil.process_iter()))
