"""The operations under JAX's transformations."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from tests.support import accuracy, cases
from tests.support.compiling import quick_jit

CASES = {
    "windowed": cases.windowed(19, 3, batch=(3,), bias=True, global_mask=0.2, token_mask=0.8),
    "neighborhood": cases.neighborhood(
        (5, 7), (3, 3), batch=(3,), bias=True, sizes=[[5, 7], [4, 3], [2, 6]]
    ),
    "self_referential": cases.self_referential(7, 5, batch=(3,), state=True, reset=0.3),
}
SHARED = ("relative_bias", "weights")  # by all examples

each_operation = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def operation(case, backend):
    return functools.partial(getattr(jax_attn, case.operation), backend=backend)


def custom_calls(program, *arguments):
    return re.findall(
        r'custom_call_target="(jax_attn\w+)"', program.lower(*arguments).compile().as_text()
    )


def both_targets(case):
    kernel = "self_referential" if "self" in case.operation else "local"
    return [f"jax_attn_{kernel}_forward", f"jax_attn_{kernel}_backward"]


@each_operation
@pytest.mark.parametrize("backend", [None, "cpu"])
def test_the_compiled_program_holds_the_custom_calls(case, backend):
    assert custom_calls(case.program(operation(case, backend)), *case.arguments) == both_targets(
        case
    )


@each_operation
def test_the_xla_back_end_holds_none(case):
    assert custom_calls(case.program(operation(case, "xla")), *case.arguments) == []


@each_operation
def test_with_xla_optimisations_on(case, backend_name):
    program = jax.jit(case.step(operation(case, backend_name)))
    accuracy.assert_follows_rule(case, jax.device_get(program(*case.arguments)))


@each_operation
def test_without_jit(case):
    with jax.disable_jit():
        results = case.program(operation(case, "cpu"))(*case.arguments)
    accuracy.assert_follows_rule(case, jax.device_get(results))


def example_by_example(case, backend):
    def mapped(**arguments):
        arrays = {name: arguments.pop(name) for name in (*case.inputs, *case.data)}
        axes = {name: None if name in SHARED else 0 for name in arrays}
        return jax.vmap(lambda arrays: operation(case, backend)(**arrays, **arguments), [axes])(
            arrays
        )

    return case.program(mapped)


@each_operation
def test_vmap_over_examples(case, backend_name):
    results = example_by_example(case, backend_name)(*case.arguments)
    accuracy.assert_follows_rule(case, jax.device_get(results))


@each_operation
def test_vmap_is_one_kernel_call(case):
    assert custom_calls(example_by_example(case, "cpu"), *case.arguments) == both_targets(case)


@each_operation
def test_nested_vmap_of_gradients_over_single_arguments(case, backend_name):
    first, shared = next(iter(case.inputs)), next(name for name in SHARED if name in case.inputs)
    firsts = np.stack([case.inputs[first], -case.inputs[first]], axis=-1)
    shareds = np.stack([case.inputs[shared], case.inputs[shared] / 2])

    def run(x, y):
        program = case.step(operation(case, backend_name))
        return program({**case.inputs, first: x, shared: y}, case.data, case.cotangents)

    results = quick_jit(jax.vmap(jax.vmap(run, (-1, None)), (None, 0)))(firsts, shareds)
    for i, j in [(0, 1), (1, 0)]:
        inputs = {**case.inputs, shared: shareds[i], first: firsts[..., j]}
        one = {name: np.asarray(x)[i, j] for name, x in results.items()}
        accuracy.assert_follows_rule(dataclasses.replace(case, inputs=inputs), one)


def test_new_masks_and_offsets_do_not_recompile(backend_name):
    program = None
    for seed in range(2):
        case = cases.windowed(
            90,
            3,
            queries=40,
            query_offset=7 * seed,
            global_mask=0.02 + 0.8 * seed,
            segments=0.1,
            token_mask=0.9,
            seed=seed,
        )
        program = (
            program or case.program(operation(case, backend_name)).lower(*case.arguments).compile()
        )
        accuracy.assert_follows_rule(case, jax.device_get(program(*case.arguments)))


@each_operation
def test_the_xla_back_end_has_forward_mode_and_second_derivatives(case):
    def hessian_times_ones(function):
        def loss(inputs):
            return jnp.sum(function(**inputs, **case.data, **case.options)[0] ** 2)

        inputs = jax.tree.map(lambda x: x.astype(np.float64), case.inputs)
        ones = jax.tree.map(np.ones_like, inputs)
        return quick_jit(lambda inputs: jax.jvp(jax.grad(loss), [inputs], [ones])[1])(inputs)

    with jax.enable_x64(True):
        got = hessian_times_ones(operation(case, "xla"))
        want = hessian_times_ones(getattr(jax_attn.reference, case.operation))
    for name in want:
        assert np.any(want[name])
        np.testing.assert_allclose(got[name], want[name], atol=1e-10, equal_nan=False)


def test_symbolic_sizes_trace_to_one_primitive():
    b, n, w = jax.export.symbolic_shape("b, n, w")

    def model(sequence, image, weights, mask, sizes):
        return (
            jax_attn.windowed_attention(*[sequence] * 3, 5, global_mask=mask, segment_ids=mask * 1),
            jax_attn.neighborhood_attention(*[image] * 3, (3, 3), sizes=sizes),
            jax_attn.self_referential_attention(sequence, weights, reset=mask),
        )

    shapes = [(b, n, 2, 4), (b, n, w, 2, 4), (2, 4, 16), (b, n), (b, 2)]
    dtypes = ["float32"] * 3 + ["bool", "int32"]
    traced = jax.jit(model).trace(*map(jax.ShapeDtypeStruct, shapes, dtypes))
    assert [out.shape for out in traced.out_info] == [shapes[0], shapes[1], shapes[0]]
    assert str(traced.jaxpr).count("local_attention_forward") == 2
    assert str(traced.jaxpr).count("self_referential_attention_forward") == 1
