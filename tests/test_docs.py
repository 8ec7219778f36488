"""The examples of each page and docstring run, in order."""

import doctest

import jax.numpy as jnp
import pytest
from flax import nnx

import jax_attn
from tests.support import checkpoints
from tests.support.pages import ROOT, examples

PAGES = {
    page.name: examples(page)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if examples(page)
}


@pytest.mark.parametrize("page", [page for page in PAGES if page != "pytorch.md"])
def test_examples_run(page):
    exec(compile(PAGES[page], page, "exec"), {})


def test_the_loading_example_runs_on_tiny_checkpoints(tmp_path, monkeypatch):
    """A folder comes before the Hub's model of the same name."""
    (roberta := tmp_path / "FacebookAI" / "roberta-base").mkdir(parents=True)
    checkpoints.write_roberta(roberta)
    (tmp_path / "my-dinat-folder").symlink_to(ROOT / "tests" / "data" / "checkpoints" / "dinat")
    monkeypatch.chdir(tmp_path)
    with pytest.warns(UserWarning, match="newly initialised"):
        exec(compile(PAGES["pytorch.md"], "pytorch.md", "exec"), {})


def test_docstring_examples_give_what_they_show():
    runner = doctest.DocTestRunner()
    for name in jax_attn.__all__:
        names = {"jax_attn": jax_attn, "jnp": jnp, "nnx": nnx}
        for test in doctest.DocTestFinder().find(getattr(jax_attn, name), name, globs=names):
            runner.run(test)
    written = sum(path.read_text("utf-8").count(">>> ") for path in ROOT.glob("jax_attn/**/*.py"))
    assert (runner.failures, runner.tries) == (0, written)
