"""Low-rank adapters: what trains, and how they are merged, saved and loaded."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import jax_attn
from jax_attn import load_adapters, merge_adapters, models, save_adapters, with_adapters
from tests.models.test_saving import KINDS, assert_same, contents
from tests.support import checkpoints, generation
from tests.support.layers import assert_close, normal, randomize
from tests.support.meshes import make_mesh, place

IDS = generation.documents()["input_ids"][:2]
SIZES = {"num_layers": 1, "num_heads": 2, "hidden_features": 8}
INPUTS = {
    "longformer": {"input_ids": IDS, "attention_mask": IDS != 1, "global_attention_mask": IDS > 20},
    "led": {"input_ids": IDS, "decoder_input_ids": IDS[:, :4], "global_attention_mask": IDS > 20},
    "dinat": {"images": normal(1, 16, 16, 3)},
    "windowed": {"x": normal(2, 9, 8)},
    "neighborhood": {"x": normal(2, 9, 8)},
    "self-referential": {"x": normal(2, 9, 8)},
    "srwm": {"x": normal(2, 9, 8)},
}
LAYERS = {
    "windowed": lambda **o: jax_attn.WindowedAttention(4, 8, window=2, num_kv_heads=2, **o),
    "neighborhood": lambda **o: jax_attn.NeighborhoodAttention(2, 8, kernel_size=(3,), **o),
    "self-referential": lambda **o: jax_attn.SelfReferentialAttention(2, 8, **o),
    "srwm": lambda **o: models.SRWM(8, 3, **SIZES, **o),
}

run = nnx.jit(lambda model, inputs: model(**inputs))


def build(name, **options):
    if name in KINDS:
        return KINDS[name].from_pretrained(checkpoints.FOLDER / name, **options)
    return LAYERS[name](**options, rngs=nnx.Rngs(0))


def trained(module, **options):
    """With adapters that change its results."""
    module = with_adapters(module, 2, alpha=0.5, **options, rngs=nnx.Rngs(0))
    for i, (_, x) in enumerate(nnx.to_flat_state(nnx.state(module, nnx.Param))):
        x[...] += 0.2 * normal(*x.shape, seed=i)
    return module


def names(state):
    return {".".join(map(str, path)) for path, _ in nnx.to_flat_state(state)}


@pytest.mark.sampled
@pytest.mark.parametrize("name", INPUTS)
def test_only_they_train_and_merging_keeps_the_results(name):
    base, inputs = build(name), INPUTS[name]
    model = with_adapters(base, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
    own = nnx.state(model, nnx.LoRAParam)
    assert names(own) == names(nnx.state(model, nnx.Param))
    sizes = [sum(x.size for x in jax.tree.leaves(each)) for each in (own, nnx.state(optimizer))]
    assert sizes[1] == 2 * sizes[0] + 2  # Adam's two moments, and two counters

    @nnx.jit
    def step(model, optimizer):
        loss, gradients = nnx.value_and_grad(lambda model: (model(**inputs) ** 2).mean())(model)
        with jax.numpy_dtype_promotion("standard"):  # which Optax needs
            optimizer.update(model, gradients)
        return loss

    before = run(base, inputs)
    losses = [step(model, optimizer) for _ in range(5)]
    assert_close(losses[0], (before**2).mean())
    assert losses[-1] < losses[0]
    merged = merge_adapters(model)
    assert nnx.graphdef(merged) == nnx.graphdef(base)
    assert_close(run(merged, inputs), run(model, inputs))
    np.testing.assert_array_equal(run(base, inputs), before)


def test_an_adapter_is_the_product_that_the_paper_has():
    linear, x = nnx.Linear(3, 5, rngs=nnx.Rngs(0)), normal(4, 3)
    adapted = trained(nnx.Sequential(linear)).layers[0]
    assert_close(adapted(x), linear(x) + 0.5 / 2 * x @ adapted.lora_a[...] @ adapted.lora_b[...])


def test_parameters_in_containers_and_shared_ones_are_frozen():
    shared = nnx.Param(jnp.ones(2))
    parts = {"list": nnx.List([shared]), "dict": nnx.Dict(own=nnx.Param(jnp.ones(2)), one=shared)}
    parts |= {"plain": nnx.data([nnx.Param(jnp.ones(2))])}
    base = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    for name, part in parts.items():
        setattr(base, name, part)
    model = trained(base)
    assert names(nnx.state(model, nnx.Param)) == {"layers.0.lora_a", "layers.0.lora_b"}
    assert model.list[0] is model.dict["one"]
    assert nnx.graphdef(merge_adapters(model)) == nnx.graphdef(base)


def test_targets_and_what_else_trains():
    options = {"targets": ["layers.1.attention.query"], "also_train": ["head_hidden"]}
    assert names(nnx.state(trained(build("longformer"), **options), nnx.Param)) == {
        *(f"layers.1.attention.query.lora_{side}" for side in "ab"),
        *(f"head_hidden.{part}" for part in ("kernel", "bias")),
    }
    everywhere = names(nnx.state(trained(build("longformer"), also_train=["mlp"]), nnx.Param))
    assert {"layers.0.mlp.out.kernel", "layers.0.attention.global_key.lora_a"} < everywhere
    assert "layers.0.mlp.out.lora_a" not in everywhere


def test_in_16_bits_they_stay_float32():
    layer = trained(build("windowed", dtype=jnp.bfloat16, param_dtype=jnp.bfloat16))
    assert layer.query.lora_a.dtype == jnp.float32
    assert run(layer, {"x": jnp.bfloat16(normal(2, 9, 8))}).dtype == jnp.bfloat16
    assert merge_adapters(layer).query.kernel.dtype == jnp.bfloat16


def test_generating_and_remat():
    model, options = trained(build("led", remat=True)), {"max_new_tokens": 5, "num_beams": 2}
    ids = model.generate(IDS, **options)
    np.testing.assert_array_equal(ids, merge_adapters(model).generate(IDS, **options))
    gradients = nnx.jit(nnx.grad(lambda model: model(**INPUTS["led"]).sum()))(model)
    assert gradients["encoder"]["layers"][0]["mlp"]["hidden"]["lora_a"][...].any()


def test_with_heads_and_tokens_split():
    layer, x = trained(build("windowed")), normal(2, 8, 8)
    graph, state = nnx.split(layer)

    def spec(path, _):
        name = jax.tree_util.keystr(path)
        by_head = P("model") if "out" in name else P(None, "model")
        return by_head if "kernel" in name else P()

    with jax.set_mesh(mesh := make_mesh(tokens=2, model=2)):
        arguments = place(
            (state, x), mesh, (jax.tree.map_with_path(spec, state), P(None, "tokens"))
        )
        got = jax.device_get(jax.jit(lambda state, x: nnx.merge(graph, state)(x))(*arguments))
    assert_close(got, layer(x))


@pytest.mark.parametrize("name", KINDS)
def test_save_pretrained_merges_them(name, tmp_path):
    model = trained(build(name))
    model.save_pretrained(tmp_path)
    assert_same(KINDS[name].from_pretrained(tmp_path), merge_adapters(model))
    assert names(nnx.state(model, nnx.Param)) == names(nnx.state(model, nnx.LoRAParam))


def test_so_does_to_torch_weights():
    layer, copy = trained(build("neighborhood")), build("neighborhood")
    jax_attn.load_torch_weights(copy, state_dict := jax_attn.to_torch_weights(layer))
    assert_same(copy, merge_adapters(layer))
    with pytest.raises(ValueError, match="Load its weights first"):
        jax_attn.load_torch_weights(layer, state_dict)


def test_they_save_and_load_alone(tmp_path):
    options = {"targets": ["query", "head_hidden"], "also_train": ["head_hidden.bias", "head_norm"]}
    model, file = trained(build("longformer"), **options), tmp_path / "adapters.safetensors"
    save_adapters(model, file)
    loaded = load_adapters(build("longformer"), file)
    assert nnx.graphdef(loaded) == nnx.graphdef(model)
    assert_same(loaded, model)
    size = sum(x.nbytes for x in jax.tree.leaves(nnx.state(model, nnx.Param)))
    assert [*contents(tmp_path)] == [file.name]
    assert size < file.stat().st_size < size + 2000


def test_a_name_in_a_file_is_a_whole_path(tmp_path):
    def make():
        return nnx.Dict(out=nnx.Linear(2, 2, rngs=nnx.Rngs(0)), inner=build("windowed"))

    model = trained(make(), also_train=["inner"])
    save_adapters(model, tmp_path / "file")
    assert_same(load_adapters(make(), tmp_path / "file"), model)


def test_files_that_are_refused(tmp_path):
    save_adapters(trained(build("windowed")), file := tmp_path / "file")
    with pytest.raises(ValueError, match=r"Misshapen: key\.lora_b is \(2, 4\)"):
        load_adapters(build("neighborhood"), file)
    with pytest.raises(ValueError, match=r"Unexpected: key\.lora_a"):
        load_adapters(build("srwm"), file)
    with pytest.raises(ValueError, match="has no adapters"):
        save_adapters(build("windowed"), file)
    file.write_bytes(file.read_bytes()[:-1])
    for other in (file, checkpoints.FOLDER / "led" / "model.safetensors"):
        with pytest.raises(ValueError, match="is not a whole file from save_adapters"):
            load_adapters(build("windowed"), other)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rank": 0}, "rank must be at least 1"),
        ({"alpha": float("nan")}, "alpha must be finite"),
        ({"targets": "query"}, "targets must be a list of names"),
        ({"targets": ["q_proj"]}, "'q_proj', which is in no linear layer's path.* key, out, query"),
        ({"targets": []}, "leaves no linear layer"),
        ({"also_train": ["head"]}, "also_train has 'head'"),
        ({"rngs": 0}, "rngs must be"),
        ({"module": jax_attn.linen.WindowedAttention(2, window=1)}, "must be an NNX module"),
    ],
    ids=lambda x: next(iter(x)) if isinstance(x, dict) else "",
)
def test_bad_arguments(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        with_adapters(**{"module": build("windowed"), "rank": 2, "rngs": nnx.Rngs(0), **changes})


def test_adding_them_twice_is_refused():
    with pytest.raises(ValueError, match="has adapters already"):
        trained(trained(build("windowed")))


class Doubled(nnx.LinearGeneral):
    def __call__(self, x):
        return 2 * super().__call__(x)


WRAPPED = {
    "LoRA": lambda old, rngs: nnx.LoRA(old.kernel.shape[0], 2, 2, base_module=old, rngs=rngs),
    "Doubled": lambda old, rngs: Doubled(old.in_features, old.out_features, rngs=rngs),
    "Sequential": lambda old, _: nnx.Sequential(old, jnp.tanh),
}


@pytest.mark.parametrize("kind", WRAPPED)
@pytest.mark.parametrize("role", ["query", "global_key"])
def test_any_other_wrapper_is_refused_by_name(role, kind, tmp_path):
    model = randomize(build("longformer"))
    layer = model.layers[0].attention
    setattr(layer, role, WRAPPED[kind](getattr(layer, role), nnx.Rngs(0)))
    with pytest.raises(ValueError, match=rf"layers\[0\]\.attention\.{role} is {kind}"):
        model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"the layer for (q_proj|global_key) is a {kind}"):
        jax_attn.to_torch_weights(layer)
    assert not contents(tmp_path)
