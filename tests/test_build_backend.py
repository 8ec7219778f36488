"""When the build fetches NVIDIA's compiler."""

import os
import runpy
import tomllib

import pytest

import jax_attn
from tests.emulator.build import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


@pytest.fixture
def requirements(monkeypatch, tmp_path):
    def find(gpu=False, release=11, **variables):
        for name in [name for name in os.environ if name.startswith(("JAX_ATTN_", "CUDA"))]:
            monkeypatch.delenv(name)
        for name, says in {"nvidia-smi": "GPU 0" * gpu, "nvcc": f"release {release}.5"}.items():
            (tmp_path / name).write_text(f"#!/bin/sh\necho {says}\n")
            (tmp_path / name).chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        monkeypatch.chdir(ROOT)
        return runpy.run_path("build_support/backend.py")["get_requires_for_build_wheel"]()

    return find


@pytest.mark.parametrize(
    ("machine", "fetches"),
    [
        ({}, False),
        ({"gpu": True}, True),
        ({"JAX_ATTN_CUDA": "on"}, True),
        ({"JAX_ATTN_CUDA_ARCHS": "80"}, True),
        ({"gpu": True, "release": 12}, False),
        ({"gpu": True, "CUDACXX": "nvcc"}, False),
        ({"gpu": True, "JAX_ATTN_CUDA": "off"}, False),
        ({"gpu": True, "JAX_ATTN_NATIVE": "OFF"}, False),
    ],
)
def test_the_compiler_is_fetched_only_where_it_is_needed(requirements, machine, fetches):
    assert ({*PROJECT["optional-dependencies"]["nvcc"]} <= {*requirements(**machine)}) == fetches


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"JAX_ATTN_NATIVE": "0"}, "must be on, off or unset"),
        ({"JAX_ATTN_NATIVE": "off", "JAX_ATTN_CUDA": "on"}, "CUDA's were asked for"),
    ],
)
def test_a_setting_is_never_ignored(requirements, variables, message):
    with pytest.raises(SystemExit, match=message):
        requirements(**variables)


def test_the_package_knows_its_version():
    assert jax_attn.__version__ == PROJECT["version"]
