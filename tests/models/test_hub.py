"""Checkpoints on the Hugging Face Hub, as huggingface_hub gets them from a server on loopback."""

import functools
import hashlib
import http.server
import sys
import threading
from pathlib import Path
from unittest import mock

import huggingface_hub.constants
import huggingface_hub.hf_api
import numpy as np
import pytest

from jax_attn.models import LongformerForMaskedLM
from tests.support import checkpoints

BIAS = checkpoints.tensors("longformer")["lm_head.bias"]
load = functools.partial(LongformerForMaskedLM.from_pretrained, "owner/model", revision="v1")


class Repository(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, name = self.server, Path(self.path).name
        exists = self.path.startswith("/owner/model/resolve/") and (hub.folder / name).is_file()
        body = (hub.folder / name).read_bytes() if exists and hub.is_up else b""
        hub.downloads += [name] if exists and self.command == "GET" else []
        self.send_response(503 if not hub.is_up else 200 if exists else 404)
        if hub.is_up:
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
        if hub.is_up and not exists:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with http.server.HTTPServer(("127.0.0.1", 0), Repository) as server:
        server.folder, server.downloads, server.is_up = tmp_path / "repository", [], True
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        with (
            mock.patch.multiple(
                huggingface_hub.constants,
                ENDPOINT=address,
                HUGGINGFACE_CO_URL_TEMPLATE=address + "/{repo_id}/resolve/{revision}/{filename}",
                HF_HUB_CACHE=str(tmp_path / "cache"),
                HF_HUB_OFFLINE=False,
                HF_HUB_DISABLE_IMPLICIT_TOKEN=True,
            ),
            mock.patch.object(huggingface_hub.hf_api.api, "endpoint", address),
            mock.patch("time.sleep") as server.sleep,
        ):
            yield server
        server.shutdown()


def test_it_is_asked_for_what_is_needed_and_an_outage_costs_no_wait(hub):
    checkpoints.shard(hub.folder)
    np.testing.assert_array_equal(load().head_bias[...], BIAS)
    assert len(hub.downloads) == 4
    with pytest.raises(
        FileNotFoundError, match=r"(?s)owner/other is no folder.*no config\.json.*404"
    ):
        LongformerForMaskedLM.from_pretrained("owner/other")
    hub.is_up = False
    np.testing.assert_array_equal(load().head_bias[...], BIAS)
    hub.sleep.assert_not_called()


def test_an_adapter_is_named(hub):
    (checkpoints.write(hub.folder, "longformer") / "adapter_config.json").write_text("{}")
    with pytest.warns(UserWarning, match="unused: the adapter"):
        load()


def test_weights_that_cannot_be_read_are_not_downloaded(hub, monkeypatch):
    weights = checkpoints.write(hub.folder, "longformer") / "model.safetensors"
    weights.rename(hub.folder / "pytorch_model.bin")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match=r"pytorch_model\.bin.*needs torch"):
        load()
    assert hub.downloads == ["config.json"]
