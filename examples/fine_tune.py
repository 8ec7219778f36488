"""Fine-tunes a lengthened RoBERTa on your own labelled documents, with packing and adapters.

    python examples/fine_tune.py documents.jsonl FOLDER
    python examples/fine_tune.py documents.csv FOLDER --text-column body --label-column topic

It holds a fifth of the documents out, and reports its accuracy on them before and after each epoch.
Run it again to resume from FOLDER, which in the end has the adapters and a merged model that
transformers loads. It needs the `notebooks` extra.
"""

import argparse
import csv
import hashlib
import json
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pandas as pd
from flax import nnx
from rich.progress import track
from tokenizers import Tokenizer

import jax_attn
from jax_attn.models import LongformerForSequenceClassification as Classifier

HEAD = ("head_hidden", "head_out")
SAVE_EVERY = 20


class Rows(NamedTuple):
    """Packed documents. The first token of each has its label, and all others have -1."""

    ids: np.ndarray
    is_real: np.ndarray
    documents: np.ndarray
    labels: np.ndarray

    def take(self, chosen: Any) -> "Rows":
        return Rows._make(x[chosen] for x in self)


def read(path: Path, text: str, label: str, encoding: str) -> tuple[list[str], list[str]]:
    """Returns the texts and the labels of JSON Lines, or else of a table with a header."""
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        table = pd.read_json(path, lines=True, dtype=False, encoding=encoding)
    else:
        csv.field_size_limit(2**31 - 1)  # a document may pass the default
        options: Any = {"dtype": str, "keep_default_na": False, "index_col": False}
        # It would only warn of a row that has more cells than the header, and drop them.
        with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
            table = pd.read_csv(path, sep=None, engine="python", encoding=encoding, **options)
    table = table.rename(columns=lambda name: str(name).strip())
    if not {text, label} <= {*table}:
        raise ValueError(
            f"its columns are {[*table]}, and not {text!r} and {label!r}. Choose others with "
            "--text-column and --label-column"
        )
    if len(nested := table.index[table[[text, label]].map(pd.api.types.is_list_like).any(axis=1)]):
        raise ValueError(f"record {nested[0] + 1} has a list, where one text and one label belong")
    cells = table[[text, label]].fillna("").map(lambda cell: str(cell).strip())
    cells = cells[(cells != "").any(axis=1)]  # spreadsheets leave empty rows
    if len(lacking := cells.index[(cells == "").any(axis=1)]):
        raise ValueError(f"record {lacking[0] + 1} lacks its {text!r} or its {label!r}")
    return cells[text].tolist(), cells[label].tolist()


def packed(documents: list[np.ndarray], labels: np.ndarray, length: int) -> Rows:
    rows: Any = jax_attn.pack(documents, length)
    by_token = np.where(rows.reset, labels[rows.segment_ids], -1)
    return Rows(rows.data, rows.token_mask, rows.segment_ids, by_token)


def logits_of(model: Classifier, rows: Rows) -> jax.Array:
    return model(rows.ids, rows.is_real, segment_ids=rows.documents)


@nnx.jit
def count_right(model: Classifier, rows: Rows) -> jax.Array:
    return jnp.sum(logits_of(model, rows).argmax(-1) == rows.labels)


def accuracy(model: Classifier, rows: Rows) -> float:
    model = nnx.view(model, deterministic=True)
    each = track(range(len(rows.ids)), "Evaluating", transient=True)
    return sum(int(count_right(model, rows.take([i]))) for i in each) / (rows.labels >= 0).sum()


@nnx.jit
def train_step(model: Classifier, optimizer: nnx.Optimizer, rows: Rows) -> jax.Array:
    def loss(model: Classifier) -> jax.Array:
        logits, labels = logits_of(model, rows), jnp.maximum(rows.labels, 0)
        errors = optax.losses.softmax_cross_entropy_with_integer_labels(logits, labels)
        return errors.mean(where=rows.labels >= 0)

    value, gradients = nnx.value_and_grad(loss)(model)
    optimizer.update(model, gradients)
    return value


def train(model: Classifier, rows: Rows, held_out: Rows, options: argparse.Namespace) -> None:
    count = len(rows.ids)
    steps = options.epochs * count
    rate = optax.warmup_cosine_decay_schedule(0, options.learning_rate, steps // 10, steps)
    rule = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate))
    both = model, nnx.Optimizer(model, rule, wrt=nnx.Param)

    def changing() -> nnx.State:
        return nnx.state(both, (nnx.Param, nnx.OptState, nnx.RngState))

    settings = ocp.CheckpointManagerOptions(max_to_keep=1)
    with ocp.CheckpointManager(options.folder.resolve() / "steps", options=settings) as saved:
        if done := saved.latest_step() or 0:
            nnx.update(both, saved.restore(done, args=ocp.args.StandardRestore(changing())))
            print(f"Resumed after step {done} of {steps}")
        else:
            print(f"Held-out accuracy before training: {accuracy(model, held_out):.1%}")
        for epoch in range(done // count, options.epochs):
            order, losses = np.random.default_rng(epoch).permutation(count), []
            ahead = range(max(done, epoch * count), (epoch + 1) * count)
            for step in track(ahead, f"Epoch {epoch + 1}"):
                losses.append(float(train_step(*both, rows.take([order[step % count]]))))
                if (step + 1) % SAVE_EVERY == 0 or step == ahead[-1]:
                    saved.save(step + 1, args=ocp.args.StandardSave(changing()))
            print(
                f"Held-out accuracy after epoch {epoch + 1}: {accuracy(model, held_out):.1%}, with "
                f"a training loss of {np.mean(losses):.3f}"
            )


def claim(folder: Path, run: dict[str, Any]) -> None:
    """Raises if `folder` has the steps of another run, which would resume as nonsense."""
    folder.mkdir(parents=True, exist_ok=True)
    if (record := folder / "run.json").exists() and (folder / "steps").exists():
        earlier = json.loads(record.read_text("utf-8"))
        if changed := [name for name in run if earlier.get(name) != run[name]]:
            raise ValueError(f"{folder} is of a run with other {changed[0]}. Name a new folder")
    record.write_text(json.dumps(run, indent=2), "utf-8")


def save(model: Classifier, tokenizer: Tokenizer, names: list[str], folder: Path) -> None:
    jax_attn.save_adapters(model, folder / "adapters.safetensors")
    model.save_pretrained(merged := folder / "merged")
    tokenizer.save(str(merged / "tokenizer.json"))
    config = json.loads((merged / "config.json").read_text("utf-8"))
    config |= {"id2label": dict(enumerate(names)), "label2id": {x: i for i, x in enumerate(names)}}
    (merged / "config.json").write_text(json.dumps(config, indent=2), "utf-8")
    print(f"Saved the adapters and the merged model in {folder}")


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path, help="JSON Lines, or CSV with a header")
    parser.add_argument("folder", type=Path, help="for the checkpoints and the results")
    parser.add_argument("--text-column", default="text")
    parser.add_argument("--label-column", default="label")
    parser.add_argument("--encoding", default="utf-8-sig", help="such as cp1252 or utf-16")
    parser.add_argument(
        "--model", default="FacebookAI/roberta-base", help="on the Hub, or a folder"
    )
    parser.add_argument("--layers", type=positive, help="keeps only the first so many")
    parser.add_argument("--length", type=positive, default=4096, help="tokens in a step")
    parser.add_argument("--rank", type=positive, default=8, help="of the adapters")
    parser.add_argument("--epochs", type=positive, default=3)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    return parser


def main() -> None:
    options = (parser := make_parser()).parse_args()
    try:
        texts, labels = read(
            options.file, options.text_column, options.label_column, options.encoding
        )
    except UnicodeError as error:
        parser.error(f"cannot read {options.file}: {error}. Name its --encoding.")
    except (OSError, LookupError, ValueError, csv.Error, pd.errors.ParserWarning) as error:
        parser.error(
            f"cannot read {options.file}: {error}. It must have one JSON object on each line, or "
            "be a table whose first line names the columns."
        )
    names, classes = np.unique(labels, return_inverse=True)
    if len(texts) < 5 or len(names) < 2:
        parser.error(f"it takes 5 documents of 2 labels, and got {len(texts)} of {len(names)}.")
    run = {name: vars(options)[name] for name in ("model", "layers", "length", "rank", "epochs")}
    run["learning rate"] = options.learning_rate
    run["documents"] = hashlib.sha256(json.dumps([texts, labels]).encode()).hexdigest()
    try:
        claim(options.folder, run)
    except (OSError, ValueError) as error:
        parser.error(f"{error}.")

    if not (source := Path(options.model, "tokenizer.json")).exists():
        source = Path(huggingface_hub.hf_hub_download(options.model, source.name))
    tokenizer = Tokenizer.from_file(str(source))
    tokenizer.no_padding()
    tokenizer.enable_truncation(options.length)
    tokenizer.encode_special_tokens = True  # a "</s>" in a document is text
    encoded = tokenizer.encode_batch(texts)
    documents = [np.array(each.ids, np.int32) for each in encoded]
    print(
        f"{len(texts)} documents of {len(names)} labels, with {sum(map(len, documents))} tokens. "
        f"{sum(bool(each.overflowing) for each in encoded)} are cut off at {options.length}."
    )
    order = np.random.default_rng(0).permutation(len(texts))
    held_out, rows = (
        packed([documents[i] for i in part], classes[part], options.length)
        for part in np.split(order, [len(order) // 5])
    )

    changes = {} if options.layers is None else {"num_hidden_layers": options.layers}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(no such head|leaves these of)")  # as is meant here
        model = Classifier.from_roberta(
            options.model, options.length, num_labels=len(names), **changes
        )
    model = jax_attn.with_adapters(model, options.rank, also_train=HEAD, rngs=nnx.Rngs(0))
    model.train()
    train(model, rows, held_out, options)
    save(model, tokenizer, names.tolist(), options.folder)


if __name__ == "__main__":
    main()
