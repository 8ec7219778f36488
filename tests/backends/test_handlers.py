"""The handlers check their own buffers and descriptors, and answer with an XLA error."""

from unittest import mock

import jax
import numpy as np
import pytest

import jax_attn
from tests.support import cases, halves
from tests.support.backends import NATIVE

pytestmark = pytest.mark.quick

ABSENT = np.zeros(0, np.float32)
BUFFERS = {"grid_axes": 3, "has_groups": False}
UNGROUPED = NATIVE.BufferRule(**BUFFERS).attributes()
AXIS = {
    "before": 1,
    "after": 1,
    "stride": 1,
    "dilation": 1,
    "bias_center": 1,
    "shifts": False,
    "causal": False,
}
SCORE = {
    "scale": 1.0,
    "softcap": 0.0,
    "dropout_threshold": 0,
    "dropout_gain": 1.0,
    "mask_queries": 0,
    "mask_keys": 0,
}


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


X = ones(2, 1, 1, 7, 3, 5)
ANCHORS = np.tile(np.array([[0, 0, 1, 0], [0, 0, 1, 0], [0, 0, 7, 0]], np.int32), (2, 1, 1))
OPERANDS = {
    **dict.fromkeys(["query", "key", "value"], X),
    **dict.fromkeys(["global_query", "global_key", "global_value"], ABSENT),
    **dict.fromkeys(
        ["additional_keys", "additional_values", "bias", "sinks", "dense_bias"], ABSENT
    ),
    **dict.fromkeys(["cached_key", "cached_value"], ABSENT),
    "anchors": ANCHORS,
    **dict.fromkeys(["token_mask", "segment_ids", "global_mask", "additional_mask"], ABSENT),
    "dropout_seeds": ABSENT,
    "dilations": ones(2, 3, 3, dtype=np.int32),
    **dict.fromkeys(["segment_bounds", "dense_mask", "key_ranges", "query_bounds"], ABSENT),
    **dict.fromkeys(["query_homes", "key_homes"], ABSENT),
}
CACHE = dict.fromkeys(["cached_key", "cached_value"], ones(2, 4, 3, 5))
RESULTS = (X, X[..., :2], ABSENT)
VERSION = jax_attn.__version__


def local_forward(axis=None, score=None, results=RESULTS, buffers=None, prefix=None, **changes):
    rule = NATIVE.AxisRule(**AXIS | (axis or {})).attributes()
    step = {} if prefix is None else {"step": NATIVE.StepRule(prefix=prefix).attributes()}
    outputs = jax.ffi.ffi_call(f"jax_attn_local_{'step' if step else 'forward'}", results)(
        *(x for x in (OPERANDS | changes).values() if x is not None),
        **dict.fromkeys(["axis0", "axis1", "axis2"], rule) | step,
        score=NATIVE.ScoreRule(**SCORE | (score or {})).attributes(),
        buffers=NATIVE.BufferRule(**BUFFERS | (buffers or {})).attributes(),
        version=VERSION,
    )
    return jax.block_until_ready(outputs)


def test_a_call_as_the_first_version_made_it():
    call = jax.ffi.ffi_call("jax_attn_local_forward", (X, X[..., 0]))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"with jax_attn 0\.1\.0"):
        jax.block_until_ready(call(*list(OPERANDS.values())[:16], head_axes=np.zeros(0, np.int32)))


def test_descriptors_are_typed():
    rule = NATIVE.AxisRule(**AXIS)
    assert (rule.before, rule.shifts) == (1, False)
    assert rule.attributes() == AXIS
    assert {type(value) for value in rule.attributes().values()} == {np.int32, np.bool_}
    with pytest.raises(TypeError):
        NATIVE.AxisRule(**AXIS | {"before": 2**31})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dilations": None}, "expected 26 operands and 3 results, got 25 and 3"),
        ({"query": ones(7, 3, 5)}, "at least 5 axes"),
        ({"query": X.astype(np.int32)}, "be float32, bfloat16 or float16, got int32"),
        ({"key": X[:1]}, r"key must be float32\[2, 1, 1, 7, 3, 5\], got float32\[1, 1,"),
        ({"key": X.astype(np.float16)}, "key must be float32.*got float16"),
        ({"value": X[..., :2, :]}, r"value must be float32\[2, 1, 1, 7, 3, 5\]"),
        (dict.fromkeys(["key", "value"], X[..., :2, :]), "multiple of kv_heads"),
        ({"global_query": X}, "must come together"),
        ({"additional_values": ones(2, 4, 3, 5)}, "must come together"),
        ({"additional_mask": ones(2, 4, dtype=bool)}, "must come together"),
        ({"global_query": X, "global_key": X}, "must come together"),
        ({"results": (*RESULTS[:2], X)}, "float32 has no remainder"),
        ({"bias": ones(2, 3)}, "bias must have 5 axes"),
        ({"token_mask": ones(2, 1, 1, 6, dtype=bool)}, "token_mask must be bool"),
        (
            {"segment_bounds": ones(2, 1, 1, 7, 2, dtype=np.int32)},
            "segment_bounds must hold their keys",
        ),
        ({"dense_bias": ones(2, 3, 1, 1, 7, 1, 1, 6)}, r"dense_bias must be .*7, 1, 1, 7\]"),
        ({"dense_mask": ones(3, 1, 1, 1, 7, 1, 1, 7, dtype=bool)}, r"must be bool\[2, 1,"),
        ({"dense_mask": ones(2, 1, 1, 1, 7, 1, 1, 2, dtype=bool)}, "or one for each block"),
        ({"score": {"mask_keys": -1}}, "limits not negative"),
        ({"results": (X[:1], *RESULTS[1:])}, "out must be"),
        (CACHE, "only a step takes a cache"),
        ({"prefix": 1}, "a prefix needs a cache"),
        (CACHE | {"prefix": 4}, "more slots than its prefix"),
        ({"prefix": 0, "axis": {"shifts": True}}, "a step takes a few queries"),
        ({"axis": {"before": -1}}, "must not be negative"),
        ({"axis": {"stride": 0, "shifts": True}}, "stride must be"),
        ({"axis": {"before": 0, "stride": 2, "shifts": True}}, "stride must be"),
        ({"axis": {"dilation": 0}}, "dilation must be positive"),
        ({"score": {"softcap": -1.0}}, "limits not negative"),
        ({"buffers": {"grid_axes": 0}}, "a grid must have 1 to 3 axes"),
        ({"buffers": {"grid_axes": 4}}, "a grid must have 1 to 3 axes"),
        ({"buffers": {"grid_axes": 2}}, "anchors must have 4 axes"),
        ({"buffers": {"has_groups": True}, "query": X[0]}, "at least 6 axes"),
    ],
)
def test_local_attention_refuses(changes, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        local_forward(**changes)


def test_no_anchor_dilation_bound_or_range_leaves_the_buffers():
    rng = np.random.default_rng(0)
    extremes = np.array([-(2**31), -9, -1, 0, 1, 2, 5, 7, 2**31 - 9, 2**31 - 1], np.int32)
    seen = set()
    for attempt in range(400):
        anchors = ANCHORS.copy()
        anchors[:, 2] = rng.choice(extremes, (2, 4))
        out, *_ = local_forward(
            {"shifts": attempt % 2 == 0, "before": 2**31 - 1, "after": 2**31 - 1},
            anchors=anchors,
            dilations=rng.choice(extremes, (2, 3, 3)),
            global_mask=rng.random((2, 1, 1, 7)) < 0.2,
            segment_bounds=np.int32([[[[[0, 3]] * 3 + [[3, 2**31 - 1]] * 4]]] * 2)
            if attempt % 3
            else ABSENT,
            bias=np.zeros((2, 3, 1, 1, 3), np.float32),
            dense_bias=np.zeros((1, 3, 1, 1, 7, 1, 1, 7), np.float32),
            key_ranges=rng.choice(extremes, (2, 1, 1, 7, 2)) if attempt % 5 else ABSENT,
        )
        seen |= set(np.round(out, 5).ravel().tolist())
    assert seen == {0, 1}  # padding, or a mean of ones


def test_nor_does_any_in_a_step():
    rng = np.random.default_rng(0)
    extremes = np.array([-(2**31), -9, -1, 0, 1, 2, 5, 7, 2**31 - 9, 2**31 - 1], np.int32)
    seen = set()
    for attempt in range(400):
        anchors = ANCHORS.copy()
        anchors[:, 2] = rng.choice(extremes, (2, 4))
        reach = int(rng.choice(extremes[3:]))
        out, *_ = local_forward(
            {"before": reach, "after": reach, "dilation": int(rng.choice(extremes[4:]))},
            **CACHE | {"prefix": attempt % 3} if attempt % 2 else {"prefix": 0},
            anchors=anchors,
            dilations=rng.choice(extremes, (2, 3, 3)),
            bias=np.zeros((2, 3, 1, 1, 3), np.float32),
            key_ranges=rng.choice(extremes, (2, 1, 1, 7, 2)) if attempt % 5 else ABSENT,
        )
        seen |= set(np.round(out, 5).ravel().tolist())
    assert seen == {0, 1}


SLOTS = ones(2, 1, 1, 7, 3, 3)
PRODUCTS = {"qk": ([X, X], SLOTS), "av": ([X, SLOTS], X), "avt": ([X, SLOTS, X[..., :0]], X)}


def product(name, axis=None, scale=1.0, anchors=ABSENT, mask=ABSENT, dilations=ABSENT):
    inputs, result = PRODUCTS[name]
    point = NATIVE.AxisRule(**AXIS | {"before": 0, "after": 0}).attributes()
    result = jax.ffi.ffi_call(f"jax_attn_{name}_product", result)(
        *(*inputs, anchors, mask, ABSENT, dilations),
        axis0=point,
        axis1=point,
        axis2=NATIVE.AxisRule(**AXIS | (axis or {})).attributes(),
        product=NATIVE.ProductRule(scale=scale, fill=-1.0).attributes(),
        buffers=UNGROUPED,
        version=VERSION,
    )
    return np.asarray(result)


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"axis": {"after": 2}}, "a slot for each place in a window"),
        ({"axis": {"before": 2**31 - 1, "after": 2**31 - 1}}, r"fewer than 2\^30 slots"),
        ({"axis": {"before": -1, "after": 3}}, "must not be negative"),
        ({"axis": {"stride": 2}}, "stride must be"),
        ({"scale": np.inf}, "must be finite"),
        ({"mask": ones(2, 1, 1, 6, dtype=bool)}, "token_mask must be bool"),
    ],
)
def test_a_product_refuses(name, changes, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        product(name, **changes)


# A score is `fill` or a dot product of ones. A sum counts up to 3 keys, or up to 5 queries.
@pytest.mark.parametrize(
    ("name", "values"), [("qk", {-1, 5}), ("av", {0, 1, 2, 3}), ("avt", {0, 1, 2, 3, 4, 5})]
)
def test_no_anchor_or_dilation_takes_a_product_out_of_its_buffers(name, values):
    rng = np.random.default_rng(0)
    extremes = np.array([-(2**31), -9, -1, 0, 1, 2, 5, 7, 2**31 - 9, 2**31 - 1], np.int32)
    seen = set()
    for attempt in range(400):
        anchors = ANCHORS.copy()
        anchors[:, 2] = rng.choice(extremes, (2, 4))
        anchors[:, 2, :2] *= attempt % 3 > 0  # the quads start from the origin
        result = product(
            name,
            {"shifts": attempt % 2 == 0},
            anchors=anchors,
            mask=rng.random((2, 1, 1, 7)) < 0.8 if attempt % 5 == 0 else ABSENT,
            dilations=rng.choice(extremes, (2, 3, 3)) if attempt % 7 < 3 else ABSENT,
        )
        seen |= set(result.ravel().tolist())
    assert seen == values


def test_the_recurrence_refuses_a_matrix_of_another_width():
    x, weights = ones(7, 3, 5), ones(3, 5, 19)
    call = jax.ffi.ffi_call("jax_attn_self_referential_forward", (x, weights, ABSENT))
    rule = NATIVE.RecurrenceRule(output_dim=6).attributes()
    with pytest.raises(
        (jax.errors.JaxRuntimeError, ValueError), match=r"weights must have.*columns"
    ):
        jax.block_until_ready(
            call(x, weights, *[ABSENT] * 3, rule=rule, buffers=UNGROUPED, version=VERSION)
        )


def recorded_calls(case):
    """The custom calls of a case's step, one for each handler, with zeros for operands."""
    calls, real = {}, jax.ffi.ffi_call

    def ffi_call(target, types):
        def record(*operands, **attributes):
            buffers = [np.zeros(x.shape, x.dtype) for x in (*operands, *types)]
            calls[target] = target, buffers, len(operands), attributes
            return real(target, types)(*operands, **attributes)

        return record

    jax.clear_caches()
    with mock.patch.object(jax.ffi, "ffi_call", ffi_call):
        case.program(case.function(jax_attn), backend="cpu").lower(*case.arguments)
    return calls.values()


def faulty_buffers(buffers):
    for i, x in enumerate(buffers):
        for wrong in (x[..., :-1], x.astype(np.int8)) if x.size else ():
            yield [*buffers[:i], wrong, *buffers[i + 1 :]]


def faulty_descriptors(attributes):
    for name, descriptor in attributes.items():
        yield {key: value for key, value in attributes.items() if key != name}
        yield attributes | {name: 1.0}  # JAX's caches cannot compare a NumPy scalar with a dict
        if isinstance(descriptor, dict):
            (first, _), *others = descriptor.items()
            yield attributes | {name: dict(others)}
            yield attributes | {name: {first: np.int8(9), **dict(others)}}


@pytest.mark.parametrize(
    "case",
    [
        cases.windowed(
            9,
            2,
            **dict.fromkeys(["token_mask", "segments", "global_mask", "additional_mask"], 0.5),
            global_qkv=True,
            additional=3,
            dropout_rate=0.1,
            sinks=True,
            key_range=(1, 5),
        ),
        cases.self_referential(7, 5, state=True, token_mask=0.5, reset=0.5),
        halves.of(cases.windowed(9, 2, token_mask=0.5, segments=0.5, dilation=(1, 2))),
    ],
    ids=lambda case: case.operation,
)
def test_every_buffer_and_descriptor_of_every_handler_is_checked(case):
    def run(target, buffers, count, attributes):
        call = jax.ffi.ffi_call(target, buffers[count:])
        jax.block_until_ready(call(*buffers[:count], **attributes))

    calls = recorded_calls(case)
    assert len(calls) == (3 if isinstance(case, halves.Halves) else 2)
    for target, buffers, count, attributes in calls:
        run(target, buffers, count, attributes)
        faults = [(wrong, attributes) for wrong in faulty_buffers(buffers)]
        faults += [(buffers, wrong) for wrong in faulty_descriptors(attributes)]
        for wrong_buffers, wrong_attributes in faults:
            with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="INVALID_ARGUMENT"):
                run(target, wrong_buffers, count, wrong_attributes)
