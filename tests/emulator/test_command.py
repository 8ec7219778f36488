import subprocess
import sys

from tools import ROOT

SCRIPT = """
import sys, numpy as np, jax_attn
from tools import emulator
x = np.ones((9, 1, 4), sys.argv[1])
print(jax_attn.windowed_attention(x, x, 3 * x, 2, backend="cuda").mean(), sys.argv[2:])
print(len(emulator.controls().launches()))
sys.exit(7)
"""


def emulate(*arguments):
    command = [sys.executable, "-m", "tools.emulator", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def test_a_script_gets_the_emulator_its_arguments_and_its_exit_status(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    done = emulate(script, "float32", "--architecture", "x")
    assert (done.stdout, done.returncode) == ("3.0 ['--architecture', 'x']\n1\n", 7)
    assert "take float16 alone" in emulate("--architecture", "75", script, "float32").stderr


def test_a_module_gets_the_emulator_as_its_default_device(tmp_path, monkeypatch):
    (tmp_path / "module.py").write_text(SCRIPT.replace(', backend="cuda"', ""))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    done = emulate("-m", "module", "float32", "-m")
    assert (done.stdout, done.returncode) == ("3.0 ['-m']\n1\n", 7)


def test_a_missing_script_is_named():
    assert emulate("absent.py").stderr.endswith("there is no file absent.py\n")
