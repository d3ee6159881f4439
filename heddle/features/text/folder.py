"""The files of a text model: which of them are read, their digest, and what they may ask for."""

import json
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import xxhash

from heddle.runtime.errors import HeddleError
from heddle.runtime.files import file_digest, stamps

# Settings, vocabularies and weights, at the top or in a module's folder such as 1_Pooling.
SUFFIXES = (".json", ".txt", ".model", ".codes", ".safetensors")
_MODULE_FOLDER = r"\.?|\d+_\w+"
_MODULE = (
    r"sentence_transformers(\.\w+)*\."
    "(Transformer|StaticEmbedding|Pooling|WeightedLayerPooling|Dense|LayerNorm|Dropout|Normalize)"
)
# With these settings, transformers would take code, a pickle or another model's files.
_FETCHING = (
    "auto_map", "use_kernels", "kernel_config", "allow_all_kernels", "quantization_config",
    "weights_only", "transformers_weights", "gguf_file", "base_model_name_or_path",
    "tokenizer_name_or_path",
)  # fmt: skip


def model_files(folder: Path) -> list[Path]:
    found = (*folder.glob("*"), *folder.glob("[0-9]*/*"))
    return sorted(path for path in found if path.suffix in SUFFIXES and path.is_file())


def folder_revision(folder: Path) -> str:
    """A digest of the model's files. They are read again only when one has been written."""
    files = model_files(folder)
    return _digest(folder, tuple(files), tuple(stamps(files)))


@lru_cache(maxsize=16)
def _digest(folder: Path, files: tuple[Path, ...], written: Any) -> str:
    contents = [(path.relative_to(folder).as_posix(), file_digest(path)) for path in files]
    return xxhash.xxh3_128_hexdigest(json.dumps(contents).encode())


def refuse_code(folder: Path) -> None:
    """Raise unless loading the model runs only the libraries' own code, on safetensors files."""
    files = model_files(folder)
    if not {folder / "config.json", folder / "modules.json"} & set(files):
        raise HeddleError("it has no config.json or modules.json, so it is not a text model.")
    weighted = {path.parent for path in files if re.fullmatch(r"model.*\.safetensors", path.name)}
    pickles = (*folder.glob("pytorch_model*"), *folder.glob("[0-9]*/pytorch_model*"))
    if not weighted or any(path.parent not in weighted for path in pickles):
        raise HeddleError(
            "it lacks weights in model.safetensors, and pickled weights such as pytorch_model.bin "
            "are never read. If you trust it, convert it: SentenceTransformer(NAME).save(FOLDER)."
        )
    for path in files:
        is_settings = re.search(r"(config|modules|index)\.json$", path.name)
        if is_settings and (asked := _foreign(path)):
            raise HeddleError(
                f"its {path.relative_to(folder)} asks for {asked[0]}. Heddle runs no code that a "
                "model brings or names. Choose another model, or compute the vectors yourself "
                "and give them as a `vector` feature."
            )


def _foreign(path: Path) -> list[str]:
    """All that a file of settings asks for, at any depth, beyond what the libraries hold."""
    asked = []

    def look(settings: dict[str, Any]) -> dict[str, Any]:
        for key, value in settings.items():
            is_kernel = "_implementation" in key and "/" in str(value)  # One from the hub.
            if is_kernel or (key in _FETCHING and value is not None):
                asked.append(f"`{key}`")
        return settings

    settings = json.loads(path.read_bytes(), object_hook=look)
    for module in settings if path.name == "modules.json" else ():
        kind, place = module["type"], module["path"]
        if not (re.fullmatch(_MODULE, kind) and re.fullmatch(_MODULE_FOLDER, place)):
            asked.append(f"the module {kind} in '{place}'")
    for shard in settings["weight_map"].values() if path.name.endswith("index.json") else ():
        if "safetensors" in path.name and not re.fullmatch(r"[\w.-]+\.safetensors", shard):
            asked.append(f"the weights in {shard}")
    return asked
