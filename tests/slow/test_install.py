"""Installs the project as users do, into an environment of its own outside the clone."""

import functools
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests import standalone
from tests.emulator.build import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("install")]

NO_COMPILER = {"CXX": "/absent/c++"}

USE = """
import jax, numpy as np, jax_attn
x = np.arange(8, dtype=np.float32).reshape(8, 1, 1)
for _ in range(2):
    f = jax.jit(lambda x: jax_attn.windowed_attention(0 * x, x, x, (2, 0)))
    assert np.allclose(f(x).ravel(), [0, 0.5, 1, 2, 3, 4, 5, 6])
print("native" if "@jax_attn" in f.lower(x).as_text() else "xla")
"""


class Environment:
    def __init__(self, folder):
        venv.create(folder / "venv", with_pip=True)
        self.folder, self.executable = folder, folder / "venv" / "bin" / "python"

    def python(self, *arguments, cwd=None, launcher=(), check=True, **variables):
        done = subprocess.run(
            [*launcher, self.executable, *arguments],
            cwd=cwd or self.folder,
            env={**os.environ, "JAX_ATTN_CUDA": "off", **variables},
            capture_output=True,
            text=True,
        )
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    def install(self, requirement, **options):
        self.python("-m", "pip", "uninstall", "--yes", "jax_attn")
        return self.python("-m", "pip", "install", "--no-cache-dir", requirement, **options)

    @property
    def module(self):
        (path,) = self.folder.glob("venv/lib/*/site-packages/jax_attn/_cpu*.so")
        return path

    def assert_falls_back(self, cause, is_fault=True, **options):
        used = self.python("-c", USE, **options)
        assert used.stdout == "xla\n"
        assert used.stderr.count("Warning") == 1
        assert cause in used.stderr
        doctor = self.python("-m", "jax_attn", "doctor", check=False, **options)
        assert doctor.returncode == is_fault
        assert cause in (doctor.stderr if is_fault else doctor.stdout)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the working tree, with what is not yet committed."""
    folder = tmp_path_factory.mktemp("clone")
    git = functools.partial(subprocess.run, check=True, capture_output=True, text=True)
    listing = git(["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).is_file(), listing.stdout.split("\0")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*who, "commit", "--message", "Test"]):
        git(["git", *command], cwd=folder)
    return folder


@pytest.fixture(scope="module")
def sources(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    command = [sys.executable, "-m", "build", "--outdir", folder, clone]
    subprocess.run(command, env={**os.environ, "JAX_ATTN_CUDA": "off"}, check=True)
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    # Beside a name, older pips take no URL without a host.
    return {"wheel": wheel.as_uri(), "sdist": sdist.as_uri(), "git": f"git+file://localhost{clone}"}


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("user"))


@pytest.fixture
def installed(environment, sources):
    environment.install(f"jax_attn @ {sources['wheel']}")
    return environment


def test_a_missing_extra_is_named(installed):
    """First, while the environment has none of them."""
    assert installed.python("-c", USE).stdout == "native\n"
    checkpoint = str(ROOT / "tests" / "data" / "checkpoints" / "dinat")
    uses = {
        "demo": ["-m", "jax_attn", "demo"],
        "plot": ["-c", "import jax_attn; jax_attn.plot.text(['a'], [1])"],
        "models": ["-c", f"import jax_attn; jax_attn.models.NAT.from_pretrained({checkpoint!r})"],
    }
    for extra, arguments in uses.items():
        assert f'pip install ".[{extra}]"' in installed.python(*arguments, check=False).stderr


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_the_demo_runs_on_the_native_kernels(environment, sources, source):
    environment.install(f"jax_attn[demo] @ {sources[source]}")
    demo = environment.python("-m", "jax_attn", "demo", "--steps", "3", "--backend", "cpu")
    assert "Warning" not in demo.stderr


def test_with_no_compiler(environment, clone):
    refused = environment.install(clone, check=False, **NO_COMPILER)
    message = " ".join(refused.stderr.split())
    assert refused.returncode != 0
    assert "no working C++ compiler" in message
    assert "JAX_ATTN_NATIVE=off" in message
    environment.install(clone, JAX_ATTN_NATIVE="off", **NO_COMPILER)
    environment.assert_falls_back("left out by JAX_ATTN_NATIVE=off", is_fault=False)


def test_cuda_builds_with_the_compiler_from_pypi(environment, clone, tmp_path):
    """The only toolkit that the build finds is too old."""
    (old := tmp_path / "bin" / "nvcc").parent.mkdir()
    old.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 11.5'\n")
    old.chmod(0o755)
    cuda = {"JAX_ATTN_CUDA": "on", "JAX_ATTN_CUDA_ARCHS": "75", "CUDA_HOME": str(tmp_path)}
    environment.install(clone, CUDACXX="", **cuda)
    assert "architectures: sm_75 and newer" in environment.python("-m", "jax_attn", "doctor").stdout


def test_importing_from_the_source_folder(installed, clone):
    installed.assert_falls_back(f"not in the source folder {clone}", cwd=clone)


def zero_the_middle(module):
    content = module.read_bytes()
    module.write_bytes(content[:50_000] + bytes(50_000) + content[100_000:])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (Path.unlink, "are not installed"),
        (lambda module: os.truncate(module, 50_000), "are damaged"),
        (zero_the_middle, "are damaged"),
    ],
    ids=["missing", "truncated", "overwritten"],
)
def test_a_damaged_module(installed, damage, cause):
    damage(installed.module)
    installed.assert_falls_back(cause)


def test_a_processor_without_avx2(installed):
    """The oldest that jaxlib itself runs on."""
    qemu = [standalone.require("qemu-x86_64"), "-cpu", "SandyBridge"]
    script = USE + "print(jax_attn._backends.extension.cpu().instruction_sets())"
    assert installed.python("-c", script, launcher=qemu).stdout == "native\n['baseline']\n"
