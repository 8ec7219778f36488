"""XLA's real GPU compiler, for an H100, on a machine that need have no GPU.

Its programs cannot run, but they are what the GPU would get. JAX has to find the compiler before it
starts, so `process()` gives a process of its own, in which to call `compile_for_h100`.
"""

import concurrent.futures
import dataclasses
import functools
import math
import multiprocessing
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
from jax.experimental import topologies

from tests.support.traffic import collectives
from tools import toolkit

PLUGIN = Path(sys.prefix, "h100-compiler")

# Without a driver of 12.3 or newer, XLA keeps every custom call out of its graphs.
TARGET = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 13 }
dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  driver_version: "13.0.0"
  runtime_version: "13.0.0"
  cuda_compute_capability { major: 9 }
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  l2_cache_size: 52428800
  device_memory_size: 85000000000
  memory_bandwidth: 3352320000000
}
"""

_NO_WORK = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element"}


@dataclasses.dataclass(frozen=True)
class Step:
    name: str  # a custom call's target, "matmul", or else XLA's name for it
    elements: int  # of its largest result


@dataclasses.dataclass(frozen=True)
class Program:
    steps: list  # all that the GPU runs, in order
    submissions: list  # by the host, where any is a CUDA graph, which is a "kCommandBuffer"
    scratch_bytes: int
    argument_bytes: int
    all_bytes: int
    traffic: list  # between devices


@functools.cache
def _start():
    if not PLUGIN.is_dir():
        raise FileNotFoundError(f"XLA's GPU compiler is not in {PLUGIN}. `make test` installs it.")
    sys.path.append(str(PLUGIN))
    jax.config.update("jax_platforms", "cpu")
    jax.devices()


def _call(function, *arguments, **options):
    _start()
    return function(*arguments, **options)


def process():
    return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def call(process, function, *arguments, **options):
    return process.submit(_call, function, *arguments, **options).result()


@functools.cache
def devices(count=1):
    layout = f"1x1x{count}"
    return topologies.get_topology_desc(
        platform="cuda", target_config=TARGET, topology=layout
    ).devices


def _steps(text):
    entry = text[text.index("\nENTRY") :]
    for name, types, opcode, rest in re.findall(r"%(\S+) = (.*?) ([a-z-]+)\((.*)", entry):
        if opcode in _NO_WORK:
            continue
        if target := re.search(r'custom_call_target="(.*?)"', rest):
            name = target[1]
        if "gemm" in name or "cublas" in name:
            name = "matmul"
        shapes = (re.findall(r"\d+", shape) for shape in re.findall(r"\w\[([\d,]*)\]", types))
        yield Step(name, max(math.prod(map(int, shape)) for shape in shapes))


def compile_for_h100(function, *arguments, **options):
    """`arguments` hold arrays or their types. Those with no sharding go to one GPU."""
    one = jax.sharding.SingleDeviceSharding(devices()[0])

    def placed(x):
        is_placed = isinstance(x, jax.ShapeDtypeStruct) and x.sharding is not None
        return x if is_placed else jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=one)

    # The models ask, to spare a GPU what they do against XLA's CPU compiler.
    with mock.patch("jax.default_backend", return_value="gpu"):
        lowered = jax.jit(function, **options).lower(*jax.tree.map(placed, arguments))
    with tempfile.TemporaryDirectory() as folder:
        settings = {"xla_dump_to": folder, "xla_gpu_cuda_data_dir": str(toolkit.PYPI_TOOLKIT)}
        compiled = lowered.compile(settings)
        dumps = Path(folder).glob("*thunk_sequence_after_thunk_passes.txt")
        thunks = "".join(dump.read_text() for dump in dumps)
    submissions = re.findall(r"^\d+: (\w+)", thunks, re.MULTILINE)
    memory = compiled.memory_analysis()
    scratch = memory.temp_size_in_bytes
    all_bytes = scratch + memory.argument_size_in_bytes + memory.output_size_in_bytes
    steps, traffic = list(_steps(compiled.as_text())), collectives(compiled)
    return Program(steps, submissions, scratch, memory.argument_size_in_bytes, all_bytes, traffic)
