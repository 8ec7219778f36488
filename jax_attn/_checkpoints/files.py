"""The files of a transformers checkpoint, in a folder or on the Hugging Face Hub."""

import json
import os
from pathlib import Path
from typing import Any

from jax_attn import _extras

Name = str | os.PathLike[str]

# In order of preference. Each may be split into shards, which an index lists.
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


class Checkpoint:
    """Weights are fetched only when asked for, so a config that is refused costs no download."""

    def __init__(self, name: Name, revision: str | None) -> None:
        self.name, self._revision = os.fspath(name), revision
        self._folder = _local_folder(name)
        if self._folder is not None and revision is not None:
            raise ValueError(f"revision is for the Hub, and {self.name} is a folder.")
        self.config = _read_object(self._find("config.json"))

    def tensors(self) -> dict[str, Any]:
        path = self._find(*(file + end for file in _WEIGHT_FILES for end in ("", ".index.json")))
        if path.suffix != ".json":
            return _read_tensors(path)
        shards = _read_object(path).get("weight_map")
        if not isinstance(shards, dict) or not all(map(_is_file_name, shards.values())):
            raise ValueError(f"{path} must have a weight_map, from weights to files beside it.")
        tensors: dict[str, Any] = {}
        for shard in sorted({*shards.values()}):
            own = _read_tensors(self._find(shard))
            if repeated := own.keys() & tensors.keys():
                raise ValueError(f"{min(repeated)} is in {shard} and in another of {path}'s files.")
            tensors |= own
        return tensors

    def _find(self, *files: str) -> Path:
        """The first that exists."""
        wanted = " or ".join(files)
        if self._folder is not None:
            for file in files:
                if (self._folder / file).is_file():
                    return self._folder / file
            raise FileNotFoundError(f"{self.name} has no {wanted}.")

        _extras.require("models", "huggingface_hub", "safetensors")
        import huggingface_hub
        from huggingface_hub import errors

        failure: Exception | None = None
        for file in files:
            try:
                return Path(
                    huggingface_hub.hf_hub_download(self.name, file, revision=self._revision)
                )
            except errors.EntryNotFoundError as error:
                failure = failure or error
            except (errors.HfHubHTTPError, errors.HFValidationError) as error:
                failure = error
                break
        raise FileNotFoundError(
            f"{self.name} is no folder, and the Hub gave no {wanted} for it: {failure}"
        ) from failure


def _local_folder(name: Name) -> Path | None:
    """None for what may be a Hub id."""
    path, text = Path(name).expanduser(), os.fspath(name)
    if path.is_dir():
        return path
    if path.exists():
        raise NotADirectoryError(f"{text} is a file. Pass the folder that holds config.json.")
    if not isinstance(name, str) or path.is_absolute() or text[:1] == "." or len(path.parts) > 2:
        raise FileNotFoundError(f"there is no folder {text}.")
    return None


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and Path(name).name == name


def _read_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, got {content!r:.60}.")
    return content


def _read_tensors(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise ValueError(f"{path} is a Git LFS pointer. Run `git lfs pull` in its folder.")
    return _read_safetensors(path) if path.suffix == ".safetensors" else _read_pickle(path)


def _read_safetensors(path: Path) -> dict[str, Any]:
    _extras.require("models", "safetensors")
    import safetensors

    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged ({error}). Fetch it again.") from None
    except (TypeError, AttributeError) as error:  # NumPy lacks the type
        raise ValueError(f"{path} holds weights of under 16 bits ({error}).") from None


def _read_pickle(path: Path) -> dict[str, Any]:
    try:
        import torch
    except ImportError:
        raise ImportError(
            f"{path} is in PyTorch's own format, which needs torch. Install it (a CPU build will "
            "do), or save the checkpoint as safetensors."
        ) from None
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ValueError(
            f"{path} is truncated or damaged, or holds more than weights ({type(error).__name__})."
        ) from error
    if not isinstance(tensors, dict):
        raise ValueError(f"{path} must hold a state dict, got {type(tensors).__name__}.")
    return tensors
