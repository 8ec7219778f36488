"""What runs the stages of `make gpu-check`. A slow test rehearses the stages themselves."""

import os
import signal
import subprocess
import sys

import pytest

from tools.gpu_check import run as gpu_check
from tools.gpu_check import stages
from tools.gpu_check.run import Phase
from tools.gpu_check.stages import Stage

HANGS = "import time; print('so far', flush=True); time.sleep(600)"


def python(*programs):
    return Stage([[sys.executable, "-S", "-c", program] for program in programs])


@pytest.fixture
def check(monkeypatch, tmp_path):
    """Each dictionary of stages is a phase."""
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(plan, *arguments):
        monkeypatch.setattr(gpu_check, "phases", lambda _: [Phase(1, each) for each in plan])
        monkeypatch.setattr(sys, "argv", ["gpu_check", "--report", f"{tmp_path}/a/b", *arguments])
        with pytest.raises(SystemExit) as stopped:
            gpu_check.main()
        return stopped.value.code, (tmp_path / "a" / "b" / "report.md").read_text()

    return run


def test_stages_that_run_apart_share_one_report(check, capsys, tmp_path):
    plan = [
        {"build": python("print('## bad:', 6 * 7)")},
        {"bad": python("raise SystemExit(3)", "print('other' * 2)")},
        {"good": python("")},
        {"profile": python("")},
    ]
    assert check(plan, "build")[0] == 0
    assert "[build] ## bad: 42\n" in capsys.readouterr().out
    (own := tmp_path / "a" / "b" / "own.txt").write_text("kept")
    status, report = check(plan, "good", "bad")
    assert status == "Did not pass: bad."
    for part in ("build: passed", "42\n", "bad: FAILED", "otherother", "good: passed"):
        assert report.count(part) == 1
    assert "profile: not run" in check(plan)[1]
    assert "profile: passed" in check(plan, "--profile")[1]
    assert "good: not run" in check(plan, "build")[1]
    assert sorted(path.name for path in own.parent.iterdir()) == ["own.txt", "report.md"]


def test_nothing_follows_a_failed_build(check):
    status, report = check([{"build": Stage([["absent-program"]])}, {"next": python("")}])
    assert status == "Did not pass: build."
    assert "not found" in report
    assert "next: not run" in report


@pytest.mark.parametrize("handler", ["default_int_handler", "SIG_IGN"])
def test_a_stage_that_hangs_leaves_time_for_the_next(check, monkeypatch, handler):
    monkeypatch.setattr(gpu_check, "time_limit", lambda phase, later, left: 1 if later else left)
    program = f"import signal; signal.signal(signal.SIGINT, signal.{handler}); {HANGS}"
    status, report = check([{"slow": python(program)}, {"next": python("")}])
    assert status == "Did not pass: slow."
    assert "slow: OUT OF TIME" in report
    assert "next: passed" in report


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_output_streams_and_outlives_the_run(tmp_path, number):
    script = """
from tools.gpu_check import run as gpu_check
from tools.gpu_check import stages
slow = stages.Stage([["sh", "-c", "echo $$; echo so far; exec sleep 60"]])
gpu_check.phases = lambda _: [gpu_check.Phase(1, {"slow": slow})]
gpu_check.main()"""
    command = [sys.executable, "-c", script, "--report", tmp_path]
    with subprocess.Popen(command, cwd=gpu_check.ROOT, stdout=subprocess.PIPE, text=True) as run:
        stage = int(run.stdout.readline().removeprefix("[slow] "))
        assert run.stdout.readline() == "[slow] so far\n"
        run.send_signal(number)
    report = (tmp_path / "report.md").read_text()
    assert "slow: cut short" in report
    assert "\n    so far\n" in report
    if number == signal.SIGKILL:
        os.kill(stage, number)
    else:
        assert not os.path.exists(f"/proc/{stage}")


@pytest.mark.parametrize("with_profile", [False, True])
def test_if_every_stage_hangs_each_still_gets_time_within_nine_minutes(with_profile):
    build, *plan = (p for p in gpu_check.phases(False) if with_profile or "profile" not in p.stages)
    assert [name for phase in plan[:3] for name in phase.stages] == [
        "doctor",
        "demo",
        "attention-speed",
    ]
    left = 60 * gpu_check.MINUTES - gpu_check.MARGIN_SECONDS - build.share
    while plan:
        phase = plan.pop(0)
        limit = gpu_check.time_limit(phase, plan, left)
        assert stages.GRACE_SECONDS < limit <= left
        left -= limit
