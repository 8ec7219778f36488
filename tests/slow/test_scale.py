"""Long runs and large arrays, each in a process of its own. The largest takes 17 GB."""

import json
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("memory")]

PRELUDE = """
import ctypes, json, resource, sys
import jax, jax.numpy as jnp, numpy as np
from jax_attn import *

def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

def normal(*shape):
    return jax.device_put(np.random.default_rng(0).standard_normal(shape, np.float32))

weights = normal(1, 16, 52) / 4
OPERATIONS = {
    "windowed": lambda x: windowed_attention(x, x, x, 64, backend=sys.argv[1]),
    "neighborhood": lambda x: neighborhood_attention(
        *[x.reshape(-1, 16, 1, 16)] * 3, (7, 7), backend=sys.argv[1]
    ),
    "self_referential": lambda x: self_referential_attention(
        jax.nn.softmax(x), weights, reset=jnp.arange(len(x)) % 4096 == 0, backend=sys.argv[1]
    ),
}
"""


def run(script, *arguments):
    # Through a shell, or the child would start with this process's peak.
    command = ["sh", "-c", '"$@"; exit', "sh", sys.executable, "-c", PRELUDE + script]
    done = subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_ten_thousand_calls_leak_nothing():
    script = """
class Heap(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]
mallinfo = ctypes.CDLL(None).mallinfo2
mallinfo.restype = Heap

x = normal(320, 1, 16)
step = jax.jit(jax.grad(lambda x: sum(f(x).sum() for f in OPERATIONS.values())))
in_use = []
for calls in (1_000, 10_000):
    for _ in range(calls):
        step(x).block_until_ready()
    counts = mallinfo().counts
    in_use.append(counts[4] + counts[7])  # mapped, and in the heaps
print(in_use[1] - in_use[0])
"""
    assert run(script, "cpu") < 10_000 * 16  # malloc's smallest piece takes 32 bytes


@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize("operation", ["windowed", "neighborhood", "self_referential"])
def test_a_million_tokens_train_in_linear_memory(operation, backend):
    script = """
x = normal(int(sys.argv[3]), 1, 16)
step = jax.jit(jax.grad(lambda x: (OPERATIONS[sys.argv[2]](x) ** 2).sum())).lower(x).compile()
gradient = np.asarray(step(x))
print(json.dumps([peak(), bool(np.isfinite(gradient).all() and gradient[-1].any())]))
"""
    (tenth, _), (whole, is_sound) = (run(script, backend, operation, n) for n in (102_400, 2**20))
    assert is_sound
    # Each further token may take 24 vectors of 16 floats. One row of dense scores takes 65,536.
    assert (whole - tenth) / (2**20 - 102_400) < 24 * 64


def test_attention_indexes_past_two_to_the_31_elements():
    """The last tokens of a huge array give what they give alone."""
    script = """
def huge(tail):
    return jnp.pad(tail, [(2**23, 0), (0, 0), (0, 0)])

def attend(q, k, v):
    return windowed_attention(q, k, v, 3, backend="cpu")

def same(a, b):
    return bool(b.any() and jnp.allclose(a, b, rtol=2**-7, atol=2**-7))

x = normal(64, 1, 256).astype(jnp.bfloat16)
assert 2**23 * x[0].size == 2**31
big = jax.jit(huge)(x)
verdicts = [same(jax.jit(attend)(big, big, big)[-32:], attend(x, x, x)[-32:])]
del big

@jax.jit
def gradients(q, k):
    out, pull_back = jax.vjp(attend, q, k, k[..., :2])
    return [g[-32:] for g in pull_back(out)]

verdicts += map(same, gradients(x[-16:], jax.jit(huge)(x)), gradients(x[-16:], x))
print(json.dumps(verdicts))
"""
    assert run(script, "cpu") == [True] * 4


def test_the_recurrence_indexes_past_two_to_the_31_elements():
    script = """
x = jax.nn.softmax(normal(8, 128, 16)).astype(jnp.bfloat16)

@jax.jit
def last_steps(x):
    real = jnp.arange(len(x)) >= len(x) - 8
    each = jnp.broadcast_to(weights, (128, 16, 52))
    return self_referential_attention(x, each, token_mask=real, backend="cpu")[-8:]

big = jax.jit(lambda x: jnp.pad(x, [(2**20, 0), (0, 0), (0, 0)]))(x)
assert big.size > 2**31
print(json.dumps(bool(last_steps(x).any() and (last_steps(big) == last_steps(x)).all())))
"""
    assert run(script, "cpu") is True
