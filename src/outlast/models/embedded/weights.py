"""Resolution of a model name to a GGUF file: a local path, the hub's cache, or a download."""

import hashlib
import mmap
import re
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

lazy from huggingface_hub.utils.tqdm import tqdm

from outlast.core.errors import ModelError
from outlast.core.messages import Json
from outlast.models.embedded.progress import ProgressReporter
from outlast.models.embedded.sampling import (
    GENERATION_CONFIG_FILE,
    SAMPLING_BY_ARCHITECTURE,
    read_generation_config,
)
from outlast.system import forks
from outlast.system.extras import require_extra
from outlast.system.settings import get_setting

DEFAULT_MODEL = "unsloth/Qwen3.5-4B-GGUF:Q4_K_M"
FALLBACK_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

_DEFAULT_QUANTIZATION = "Q4_K_M"
_CONVERSION_QUANTIZATIONS = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")
# Safetensors above this size (2.5 billion 16-bit parameters) are converted to Q4_0, which llama.cpp
# repacks for faster prompt evaluation on a CPU. Smaller models lose too much accuracy at 4 bits.
_MAX_EIGHT_BIT_SOURCE_BYTES = 5_000_000_000
_MAX_SOCKET_TIMEOUT_SECONDS = 2_000_000  # poll() takes milliseconds as a 32-bit integer
_REJECTION_TTL_SECONDS = 24 * 3600
_REPOSITORY_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?<!\.gguf)(?::([\w.-]+))?", re.I)
_SHARD_SUFFIX = re.compile(r"-\d{5}-of-(\d{5})(?=\.)")
_CONFIG_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json"]
_OPTIONAL_FILES = ["chat_template.jinja", GENERATION_CONFIG_FILE]
_NAMING_HINT = (
    "Name it as local/ORG/REPO[:QUANT], or as local/PATH of a GGUF file or model directory."
)
_preparation_locks: dict[str, threading.Lock] = {}


class ModelSource(NamedTuple):
    name: str
    file: Path
    """A GGUF file, or the config.json beside safetensors."""
    quantization: str | None = None
    """The QUANT of ORG/REPO:QUANT."""
    sampling: Json = {}  # noqa: RUF012 (never mutated)
    """The publisher's recommended sampling parameters. `prepare_model` sets them."""


def get_cache_directory(subdirectory: str) -> Path:
    """Return a cache directory that all of the user's journals share. It may not exist yet."""
    with require_extra("local"):
        from huggingface_hub import constants
    return Path(constants.HF_ASSETS_CACHE, "outlast", subdirectory)


def compute_digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def compute_fingerprint(*files: Path) -> str:
    """Return a digest that changes whenever one of `files` does."""
    return compute_digest([(file, file.stat().st_size, file.stat().st_mtime_ns) for file in files])


def resolve_gguf_path(name: str = "") -> Path:
    """Return a model's GGUF path, downloading and converting it if necessary. This call blocks."""
    return prepare_model(name, ProgressReporter()).file


def prepare_model(name: str, report_progress: ProgressReporter) -> ModelSource:
    """Return the model as a GGUF file, downloading and converting it if necessary."""
    with _preparation_locks.setdefault(name, forks.create_lock()), report_progress.publish_to(name):
        if name:
            source = find_local_model(name) or _download_model(name, report_progress)
        else:
            source = _resolve_default_model(report_progress)
        if source.file.name == "config.json":
            return _convert_model(source, report_progress)
    sampling = SAMPLING_BY_ARCHITECTURE.get(_read_architecture(source.file), {})
    return source._replace(sampling=sampling)


def _convert_model(source: ModelSource, report_progress: ProgressReporter) -> ModelSource:
    target = _get_converted_path(source)
    if not target.exists():
        with require_extra("local"):
            from outlast.models.embedded.gguf_conversion import convert_to_gguf
        quantization = _select_quantization(source)
        convert_to_gguf(source.file.parent, target, source.name, quantization, report_progress)
    return source._replace(file=target, sampling=read_generation_config(source.file.parent))


def describe_model(name: str = "") -> str:
    """Return a description of the model's local files, or of what its first use will download."""
    if source := find_local_model(name):
        file = _get_converted_path(source) if source.file.name == "config.json" else source.file
        if file.exists():
            return f"{source.name} is ready: {file} ({file.stat().st_size / 1e9:.1f} GB)"
        return f"{source.name} is on disk, and will be converted to GGUF on first use"
    if name:
        return f"{name} will be downloaded from Hugging Face on first use"
    return f"{describe_model(DEFAULT_MODEL)}, or {FALLBACK_MODEL} if the hub refuses that"


def read_trained_context_size(name: str) -> int | None:
    """Return the context length that the model was trained for, or None if it is not on disk.

    The header is searched with a regex, because parsing a GGUF file takes seconds.
    """
    source = find_local_model(name)
    if not source:
        return None
    if value := _search_header(source.file, rb'"max_position_embeddings": *(\d+)', 100_000):
        return int(value)
    # A GGUF field is a name, a type code, and then the 32-bit value.
    value = _search_header(source.file, rb"\.context_length\x04\0\0\0(.{4})")
    return int.from_bytes(value, "little") or None


def is_plain_transformer(gguf: Path) -> bool:
    return _read_architecture(gguf) in ("llama", "qwen2", "qwen3", "smollm3")


def _read_architecture(gguf: Path) -> str:
    return _search_header(gguf, rb"general\.architecture.{12}([a-z0-9_-]+)").decode()


def _search_header(path: Path, pattern: bytes, max_bytes: int = 32_000_000) -> bytes:
    """Return the first group of `pattern` in the file's first `max_bytes`, or b"" for no match.

    Read errors are ignored here, and reported when the model is loaded.
    """
    with (
        suppress(OSError, ValueError),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        if match := re.compile(pattern, re.DOTALL).search(data, 0, max_bytes):
            return match[1]
    return b""


def find_local_model(name: str) -> ModelSource | None:
    """Return the model if it is already on disk, or None if it must be downloaded."""
    if not name:
        rejection_marker = get_cache_directory("default-refused")
        is_recently_rejected = (
            rejection_marker.exists()
            and time.time() - rejection_marker.stat().st_mtime < _REJECTION_TTL_SECONDS
        )
        return find_local_model(DEFAULT_MODEL) or (
            find_local_model(FALLBACK_MODEL) if is_recently_rejected else None
        )
    path = Path(name).expanduser().absolute()
    if path.is_file():
        is_safetensors = path.suffix == ".safetensors"
        return find_local_model(str(path.parent)) if is_safetensors else ModelSource(name, path)
    if path.is_dir():
        return ModelSource(
            name, path / _select_required_files(name, (file.name for file in path.iterdir()))[0]
        )
    repo = _REPOSITORY_NAME.fullmatch(name)
    if not repo:
        raise ModelError(f"There is no model at {path}. {_NAMING_HINT}")
    with require_extra("local"):
        from huggingface_hub import constants
    snapshots = Path(constants.HF_HUB_CACHE, f"models--{repo[1].replace('/', '--')}", "snapshots")
    for directory in sorted(snapshots.glob("*"), key=lambda path: -path.stat().st_mtime):
        cached_files = [
            file.relative_to(directory).as_posix()
            for file in directory.rglob("*")
            if file.is_file()
        ]
        try:
            return ModelSource(
                name, directory / _select_required_files(name, cached_files, repo[2])[0], repo[2]
            )
        except ModelError:
            continue  # an incomplete download, or a different quantisation
    return None


def _select_required_files(
    name: str, listing: Iterable[str], quant: str | None = None
) -> list[str]:
    """Return the files in `listing` that the model needs. The first is the one to open."""
    files = sorted(listing)
    ggufs = [file for file in files if file.lower().endswith(".gguf") and "mmproj" not in file]
    config_files: list[str] = []
    if ggufs:
        quant_pattern = re.compile(
            rf"(?<![^-./]){re.escape(quant or _DEFAULT_QUANTIZATION)}[-.]", re.I
        )
        matching = [file for file in ggufs if quant_pattern.search(file)]
        candidates = matching if matching or quant else ggufs
        choices = {_SHARD_SUFFIX.sub("", file) for file in candidates}
        if not matching and len(choices) != 1:
            raise ModelError(
                f"{name} has no {quant or _DEFAULT_QUANTIZATION} file. Name one of its GGUF files, "
                f"by path or as ORG/REPO:QUANT: {', '.join(ggufs)}."
            )
        weights = [file for file in ggufs if _SHARD_SUFFIX.sub("", file) == min(choices, key=len)]
    else:
        config_files = _CONFIG_FILES + [file for file in files if file in _OPTIONAL_FILES]
        weights = [file for file in files if re.fullmatch(r"model[\w-]*\.safetensors", file)]
        if not weights or not set(config_files) <= set(files):
            raise ModelError(
                f"{name} holds neither a GGUF file nor model.safetensors with "
                f"{', '.join(_CONFIG_FILES)}. {_NAMING_HINT}"
            )
        if quant and quant.upper() not in _CONVERSION_QUANTIZATIONS:
            raise ModelError(
                f"{name} has no GGUF file, and its safetensors cannot be converted to {quant}. "
                f"Choose one of {', '.join(_CONVERSION_QUANTIZATIONS)}."
            )
    shard_match = _SHARD_SUFFIX.search(weights[0])
    if shard_match and len(weights) != int(shard_match[1]):
        raise ModelError(
            f"{name} has {len(weights)} of its {int(shard_match[1])} parts. Fetch the rest."
        )
    return config_files + weights


def _select_quantization(source: ModelSource) -> str:
    if source.quantization:
        return source.quantization.upper()
    size = sum(file.stat().st_size for file in source.file.parent.glob("model*.safetensors"))
    return "Q4_0" if size > _MAX_EIGHT_BIT_SOURCE_BYTES else "Q8_0"


def _get_converted_path(source: ModelSource) -> Path:
    """Return the path of the conversion. Each quantisation has its own directory."""
    quantization = _select_quantization(source)
    suffix = "" if quantization == "Q8_0" else f"-{quantization}"
    directory = source.file.parent.resolve()
    listing = {file.name for file in directory.iterdir()} - {GENERATION_CONFIG_FILE}
    files = _select_required_files(source.name, listing)
    return (
        get_cache_directory("models")
        / f"{compute_digest(directory)}{suffix}"
        / f"{compute_fingerprint(*(directory / file for file in files))}.gguf"
    )


def _resolve_default_model(report_progress: ProgressReporter) -> ModelSource:
    try:
        source = find_local_model("") or _download_model(DEFAULT_MODEL, report_progress)
        if source.name == DEFAULT_MODEL:
            return source
    except ModelError as error:
        # Cache the rejection for a while, so that not every start repeats the request.
        if error.status:
            with suppress(OSError):
                get_cache_directory("").mkdir(parents=True, exist_ok=True)
                get_cache_directory("default-refused").touch()
        elif not find_local_model(FALLBACK_MODEL):
            raise
    report_progress(
        f"The hub did not supply {DEFAULT_MODEL}, so {FALLBACK_MODEL} is used.", warn=True
    )
    return find_local_model(FALLBACK_MODEL) or _download_model(FALLBACK_MODEL, report_progress)


def _download_model(name: str, report_progress: ProgressReporter) -> ModelSource:
    with require_extra("local"):
        from huggingface_hub import HfApi, constants
    # These come from the environment, and the client prefers them to its timeout parameters.
    for setting in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(constants, setting, min(getattr(constants, setting), _MAX_SOCKET_TIMEOUT_SECONDS))
    repo, _, quant = name.partition(":")
    hub = HfApi(token=get_setting("HF_TOKEN"))
    try:
        paths = [
            hub.hf_hub_download(
                repo, file, tqdm_class=_create_progress_class(f"{repo}/{file}", report_progress)
            )
            for file in _select_required_files(name, hub.list_repo_files(repo), quant)
        ]
    except ModelError:
        raise
    except Exception as error:  # the hub's client, its HTTP library and Xet share no base class
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status and 400 <= status < 500 and status != 429:
            raise ModelError(
                f"{name} is not a local path, and Hugging Face refused it (status {status}). "
                "Check the name; a private or gated model needs HF_TOKEN.",
                status=status,
            ) from error
        raise ModelError(
            f"{name} could not be downloaded ({error}). Check the connection and the free disk "
            "space, or name a GGUF file that you have: local/PATH.",
            "unavailable",
        ) from error
    return ModelSource(name, Path(str(paths[0])), quant or None)


def _create_progress_class(file: str, report_progress: ProgressReporter) -> Any:
    """Return a tqdm subclass for the hub's client, which reports progress and draws nothing."""

    class ProgressAdapter(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if (self.total or 0) > 10_000_000:
                report_progress(f"Downloading {file}", int(self.n), int(self.total))

        def update_transfer(self, *_: object, **__: object) -> None:
            """Without this, the client would make a second bar for the same bytes."""

        set_transfer_postfix_str = update_transfer

    return ProgressAdapter
