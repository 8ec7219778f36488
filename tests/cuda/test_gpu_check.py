"""The stages' own commands need a GPU. What runs them does not."""

import sys

import pytest

from tests.cuda import gpu_check


def python(code):
    return [sys.executable, "-c", code]


@pytest.fixture
def check(monkeypatch, tmp_path):
    monkeypatch.setattr(gpu_check, "FOLDER", tmp_path / "folder")

    def run(stages, *chosen):
        monkeypatch.setattr(gpu_check, "STAGES", stages)
        monkeypatch.setattr(sys, "argv", ["gpu_check", *chosen])
        with pytest.raises(SystemExit) as stopped:
            gpu_check.main()
        return stopped.value.code, (gpu_check.FOLDER / "report.md").read_text()

    return run


def test_stages_that_run_apart_share_one_report(check):
    stages = {"build": [python("print(6 * 7)")], "bad": [python("exit(3)")], "good": [python("")]}
    assert check(stages, "build")[0] == 0
    status, report = check(stages, "good", "bad")
    assert status == "Failed: bad."
    assert all(s in report for s in ("build: passed", "\n42\n", "bad: FAILED", "good: passed"))


def test_nothing_follows_a_failed_build(check):
    status, report = check({"build": [["absent-program"]], "next": [python("")]})
    assert status == "Failed: build."
    assert "absent-program is not installed" in report
    assert "next: not run" in report


def test_a_stage_is_stopped_at_its_limit(check, monkeypatch):
    monkeypatch.setattr(gpu_check, "LIMIT_SECONDS", 0.1)
    status, report = check({"slow": [python("import time; time.sleep(600)")]})
    assert status == "Failed: slow."
    assert "time limit" in report
