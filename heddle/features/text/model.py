"""A pretrained text model at one revision, from a folder or from the Hugging Face hub."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from heddle.features.text.folder import SUFFIXES, folder_revision, refuse_code
from heddle.runtime.errors import HeddleError

_IN_USE = threading.Lock()  # A tokenizer serves one thread at a time.
_COMPUTE = ContextVar("compute", default="cpu")


@contextmanager
def encoding_on(compute: str) -> Iterator[None]:
    """Within this, texts are encoded where `devices.compute` says. Elsewhere, on the CPU."""
    token = _COMPUTE.set(compute)
    try:
        yield
    finally:
        _COMPUTE.reset(token)


@dataclass(frozen=True)
class TextModel:
    """`revision` is the hub's commit, or the digest of `folder`. The model loads at first use."""

    name: str
    revision: str
    folder: Path | None = None

    @staticmethod
    def find(name: str, folder: Path | None, revision: str | None) -> "TextModel":
        """The model as it is now, or at a branch, tag or commit of the hub."""
        if folder and not folder.is_dir():
            raise HeddleError(f"there is no folder {folder}.")
        if folder:
            return TextModel(name, folder_revision(folder), folder)
        return TextModel(name, _download(name, revision).name)

    def encode(self, texts: list[str]) -> np.ndarray:
        with _IN_USE:
            on_gpu = _COMPUTE.get() != "cpu" and torch.cuda.is_available()
            return _load(self, "cuda" if on_gpu else "cpu").encode(texts, show_progress_bar=False)


def _require_the_extra() -> None:
    if not find_spec("sentence_transformers"):
        raise HeddleError(
            "it needs sentence-transformers. In Heddle's folder, run: pip install '.[text]'"
        )


def _download(name: str, revision: str | None) -> Path:
    """The hub's own cache names the folder after its commit. No code or pickle is fetched."""
    _require_the_extra()
    from huggingface_hub import errors, snapshot_download

    wanted = [f"*{suffix}" for suffix in SUFFIXES]
    try:
        found = snapshot_download(
            name, revision=revision, allow_patterns=wanted, ignore_patterns="[!0-9]*/*"
        )
    except Exception as error:  # The hub's client has many kinds, and passes on its transport's.
        at, cause = f" at revision {revision}" if revision else "", error.__cause__ or error
        answer = getattr(cause, "response", None)
        is_absent = getattr(answer, "status_code", None) in (401, 403, 404)
        if is_absent or isinstance(error, errors.HFValidationError):
            raise HeddleError(
                "there is no such folder beside graph.yaml, and the Hugging Face hub offers no "
                f"such model{at}. Give its full name, such as "
                "sentence-transformers/all-MiniLM-L6-v2. A private one needs `hf auth login`."
            ) from error
        raise HeddleError(
            f"it is not on this machine{at}, and cannot be downloaded from the Hugging Face hub "
            f"({_reason(cause)}). Check the network and HF_HUB_OFFLINE, or copy the folder "
            "HF_HOME (~/.cache/huggingface) from a machine that has the model."
        ) from error
    return Path(found)


@lru_cache(maxsize=4)
def _load(model: TextModel, device: str) -> Any:
    _require_the_extra()
    folder = model.folder or _download(model.name, model.revision)
    try:
        refuse_code(folder)
        from sentence_transformers import SentenceTransformer

        with torch.random.fork_rng([]):  # Whether the cache has the texts must not change a run.
            return SentenceTransformer(
                str(folder),
                device=device,
                local_files_only=True,
                trust_remote_code=False,
                model_kwargs={"use_safetensors": True, "dtype": torch.float32},
            )
    except HeddleError:
        raise
    except Exception as error:  # Each library has its own kinds for a damaged or unknown file.
        raise HeddleError(f"its files in {folder} cannot be loaded ({_reason(error)}).") from error


def _reason(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
