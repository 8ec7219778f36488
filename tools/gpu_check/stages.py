"""Runs commands against the clock, and keeps what they say in a report that is always current."""

import contextlib
import dataclasses
import os
import re
import selectors
import signal
import subprocess
import textwrap
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

# An interrupted pytest needs this long to say what has failed so far.
GRACE_SECONDS = 8


@dataclasses.dataclass(frozen=True)
class Stage:
    commands: list[list[str]]  # they run at once
    environment: dict[str, str] = dataclasses.field(default_factory=dict)


class Report:
    """One Markdown file, with a section for each stage. It starts from an earlier one, if asked."""

    def __init__(self, path: Path, title: str, names: Sequence[str], resumes: bool) -> None:
        self.path, self._title = path, f"# {title}\n"
        self._sections = {name: f"## {name}: not run\n" for name in names}
        if resumes and path.exists() and path.read_text("utf-8").startswith(self._title):
            for section in re.split(r"\n(?=## )", path.read_text("utf-8"))[1:]:
                self._sections[section[3:].partition(":")[0]] = section
        path.parent.mkdir(parents=True, exist_ok=True)
        self._save()

    def record(self, name: str, verdict: str, log: str = "") -> None:
        self._sections[name] = (
            f"## {name}: {verdict}\n\n{textwrap.indent(log, '    ')}".rstrip() + "\n"
        )
        self._save()

    def _save(self) -> None:
        text = "\n".join([self._title, *self._sections.values()])
        (draft := self.path.with_suffix(".new")).write_text(text, "utf-8")
        draft.replace(self.path)


class _Command:
    def __init__(
        self, stage: str, words: list[str], environment: Mapping[str, str], folder: Path
    ) -> None:
        self.stage, self._heading = stage, f"$ {' '.join(words)}\n"
        self._output, self._printed = bytearray(), 0
        # The shell names a program that is missing. The session holds all that this one starts.
        self.process = subprocess.Popen(
            ["sh", "-c", 'exec "$@"', "sh", *words],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        assert self.process.stdout is not None
        self.pipe = self.process.stdout

    @property
    def log(self) -> str:
        return self._heading + self._output.decode(errors="replace").rstrip() + "\n\n"

    def read(self) -> bool:
        """False once there is no more."""
        chunk = os.read(self.pipe.fileno(), 2**16)
        self._output += chunk
        return bool(chunk)

    def show(self, has_ended: bool = False) -> None:
        """Prints the new lines that are whole."""
        end = len(self._output) if has_ended else self._output.rfind(b"\n") + 1
        for line in self._output[self._printed : end].decode(errors="replace").splitlines():
            print(f"[{self.stage}] {line}", flush=True)
        self._printed = end

    def send(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


def run_together(
    stages: Mapping[str, Stage], seconds: float, report: Report, folder: Path
) -> list[str]:
    """Gives the names of those that did not pass. All have ended within `seconds`."""
    start = time.monotonic()
    ended: dict[_Command, float] = {}
    stopped: set[str] = set()
    commands = [
        _Command(name, words, os.environ | stage.environment, folder)
        for name, stage in stages.items()
        for words in stage.commands
    ]

    def verdict(name: str) -> str:
        own = [command for command in commands if command.stage == name]
        if not all(command in ended for command in own):
            return "cut short"  # which is what the report should say if this process is killed
        codes = {command.process.returncode for command in own}
        word = "OUT OF TIME" if name in stopped else "passed" if codes == {0} else "FAILED"
        return f"{word} after {max(ended[command] for command in own):.0f} s"

    def record(name: str) -> None:
        report.record(name, verdict(name), "".join(c.log for c in commands if c.stage == name))

    with selectors.DefaultSelector() as selector, contextlib.ExitStack() as cleanup:
        for command in commands:
            cleanup.enter_context(command.process)
            cleanup.callback(command.send, signal.SIGKILL)
            selector.register(command.pipe, selectors.EVENT_READ, command)
            record(command.stage)
        alarms = [
            (seconds - min(GRACE_SECONDS, seconds / 2), signal.SIGINT),
            (seconds, signal.SIGKILL),
        ]
        while running := [command for command in commands if command not in ended]:
            if alarms and time.monotonic() - start >= alarms[0][0]:
                _, number = alarms.pop(0)
                for command in running:
                    stopped.add(command.stage)
                    command.send(number)
            # A command has ended once its process has, and there is nothing more to read.
            exited = {command for command in running if command.process.poll() is not None}
            for key, _ in selector.select(0.1):
                if key.data.read():
                    exited.discard(key.data)
                    record(key.data.stage)
                    key.data.show()
                else:
                    selector.unregister(key.fileobj)
            for command in exited:
                command.send(signal.SIGKILL)
                ended[command] = time.monotonic() - start
                record(command.stage)
                command.show(has_ended=True)
    for name in stages:
        print(f"{name}: {verdict(name)}", flush=True)
    return [name for name in stages if not verdict(name).startswith("passed")]
