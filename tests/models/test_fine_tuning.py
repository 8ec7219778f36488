"""The example of fine-tuning, on a tiny RoBERTa."""

import json
import re

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file
from tokenizers import Tokenizer, pre_tokenizers, processors
from tokenizers.models import WordLevel

from examples import fine_tune
from tests.support import checkpoints

TEXTS, LABELS = ['He said "no",\nthen; left', "café", "NA"], ["007", "null", "007"]
CSV = 'text,label\n"He said ""no"",\nthen; left",007\ncafé,null\nNA,007\n'
LINES = "".join(
    json.dumps({"label": y, "text": x}) + "\n" for x, y in zip(TEXTS, LABELS, strict=True)
)
FILES = {
    "plain.csv": CSV.encode(),
    "excel.csv": CSV.replace("7\n", "7\r\n").encode("utf-8-sig") + b",\r\n",
    "semicolons.csv": re.sub(r",(?!\n)", " ;", CSV.replace('",007', '";007')).encode(),
    "tabs.tsv": re.sub(r",(?!\n)", "\t", CSV).encode(),
    "plain.jsonl": LINES.encode(),
    "windows.JSONL": (LINES + "\n").replace("\n", "\r\n").encode("utf-8-sig"),
}


def read(folder, name, content):
    (folder / name).write_bytes(content)
    return fine_tune.read(folder / name, "text", "label", "utf-8-sig")


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(name, tmp_path):
    assert read(tmp_path, name, FILES[name]) == (TEXTS, LABELS)


def test_a_long_document_and_labels_that_are_numbers(tmp_path):
    text = "word " * 50000 + "end"
    assert read(tmp_path, "a.csv", f"text,label\n{text},1".encode()) == ([text], ["1"])
    assert read(tmp_path, "a.jsonl", b'{"text": "a", "label": 1}') == (["a"], ["1"])


@pytest.fixture
def main(monkeypatch):
    def call(*arguments):
        monkeypatch.setattr("sys.argv", ["fine_tune.py", *map(str, arguments)])
        with jax.numpy_dtype_promotion("standard"):  # which Optax needs
            fine_tune.main()

    return call


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV.encode("cp1252"), "Name its --encoding"),
        ("a.csv", b"body,topic\na,b", r"columns are \['body', 'topic'\]"),
        ("a.csv", b"text,label\na,b\nc,\n", "record 2 lacks"),
        ("a.csv", b"text,label\none, two,b\n", "cannot read"),
        ("a.jsonl", b'{"text": "a", "label": "b"}\n{"text": "c"}', "record 2 lacks"),
        ("a.jsonl", b'{"text": "a", "label": ["b", "c"]}', "record 1 has a list"),
        ("a.jsonl", b'{"text": ', "cannot read"),
        ("a.csv", CSV.encode(), "got 3 of 2"),
    ],
)
def test_files_that_are_refused(name, content, message, main, tmp_path, capsys):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit):
        main(tmp_path / name, tmp_path / "out")
    assert re.search(message, capsys.readouterr().err)


def test_it_learns_and_resumes_as_if_it_had_never_stopped(main, tmp_path, capsys, monkeypatch):
    (source := tmp_path / "roberta").mkdir()
    checkpoints.write_roberta(source)
    tokenizer = Tokenizer(WordLevel({str(i): i for i in range(20)}, unk_token="3"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.RobertaProcessing(("2", 2), ("0", 0))
    tokenizer.save(str(source / "tokenizer.json"))
    rng = np.random.default_rng(0)
    with (file := tmp_path / "documents.jsonl").open("w") as lines:
        for i in range(100):
            words = rng.integers(4, 8, rng.integers(3, 15)) + 4 * (i % 4)
            print(
                json.dumps({"text": " ".join(map(str, words)), "label": "abcd"[i % 4]}), file=lines
            )
    options = ["--model", source, "--length=48", "--layers=1", "--epochs=8", "--learning-rate=0.02"]

    main(file, tmp_path / "whole", *options)
    before, *_, after = map(float, re.findall(r"([\d.]+)%[,\n]", capsys.readouterr().out))
    assert before < 75 < 90 <= after
    config = json.loads((tmp_path / "whole" / "merged" / "config.json").read_text())
    assert config["id2label"] == {"0": "a", "1": "b", "2": "c", "3": "d"}

    step, calls = fine_tune.train_step, iter(range(25))
    with monkeypatch.context() as patch:
        patch.setattr(fine_tune, "train_step", lambda *x: (next(calls), step(*x))[1])
        with pytest.raises(StopIteration):
            main(file, tmp_path / "broken", *options)
    main(file, tmp_path / "broken", *options)
    assert "Resumed after step 20" in capsys.readouterr().out
    np.testing.assert_equal(
        *(load_file(tmp_path / name / "adapters.safetensors") for name in ("broken", "whole"))
    )
    with pytest.raises(SystemExit):
        main(file, tmp_path / "broken", *options, "--rank=2")
    assert "a run with other rank" in capsys.readouterr().err
