"""Get model files from a folder or from the Hugging Face hub."""

import json
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from afterword._errors import StorageError, UnavailableError
from afterword._system.files import write_atomically
from afterword._text.strings import fingerprint, one_line, shorten

_RETRY_SECONDS = 600


def fetch(home: Path, model: str, names: Sequence[str], *, download: bool = True, retry: bool = False) -> Path:
    """The path of the first file in `names` that the model has.

    The path, or the failure, is cached under `home`. Later processes then need not import the hub's client, or wait
    again for a hub that cannot be reached.
    """
    if (folder := Path(model).expanduser()).is_dir():
        if found := next((folder / name for name in names if (folder / name).is_file()), None):
            return found
        raise UnavailableError(f"{folder} has no {' or '.join(names)}.", needs_fix=True)
    cache_file = _cache_file(home, model, names)
    with suppress(OSError, ValueError, KeyError):
        known = json.loads(cache_file.read_bytes())
        if "path" in known and Path(known["path"]).is_file():
            return Path(known["path"])
        if time.time() < known["retry_at"] and not retry:
            raise UnavailableError(known["error"])
    try:
        path = _from_hub(model, names, download=download)
    except Exception as error:  # The client raises its own errors, its HTTP library's and the system's.
        if not download:
            raise UnavailableError(f"{model} is not downloaded yet.") from error
        cause = shorten(one_line(str(error)), 160).rstrip(".")
        message = f"{model} cannot be downloaded ({cause}). Check its name and the network, or name a folder instead."
        _write_cache(cache_file, {"error": message, "retry_at": time.time() + _RETRY_SECONDS})
        raise UnavailableError(message) from error
    _write_cache(cache_file, {"path": str(path)})
    return path


def last_failure(home: Path, model: str, names: Sequence[str]) -> str | None:
    with suppress(OSError, ValueError, KeyError):
        return str(json.loads(_cache_file(home, model, names).read_bytes())["error"])
    return None


def _cache_file(home: Path, model: str, names: Sequence[str]) -> Path:
    return home / "cache" / f"model-{fingerprint(model, *names)}.json"


def _write_cache(cache_file: Path, content: dict[str, object]) -> None:
    with suppress(StorageError):
        write_atomically(cache_file, json.dumps(content))


def _from_hub(model: str, names: Sequence[str], *, download: bool) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    for name in names:
        cached = try_to_load_from_cache(model, name)
        if isinstance(cached, str):
            return Path(cached)
    if not download:
        raise FileNotFoundError(model)
    for name in names[:-1]:
        with suppress(OSError):
            return Path(hf_hub_download(model, name))
    return Path(hf_hub_download(model, names[-1]))
