"""Conversion of Llama and SmolLM3 safetensors to quantised GGUF, without torch."""

import json
import math
import os
import time
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from outlast.core.errors import ModelError
from outlast.core.messages import Json
from outlast.models.embedded.progress import ProgressReporter
from outlast.system.file_locks import LockFile
from outlast.system.files import replace_atomically

Array = NDArray[Any]

_ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "smollm3": gguf.MODEL_ARCH.SMOLLM3}
_NUMPY_DTYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_LLAMA_3_SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp's name for each sequence of steps. A Split step is identified by its pattern.
_PRE_TOKENIZERS = {
    ("Digits", "ByteLevel"): "smollm",
    ("ByteLevel",): "gpt-2",
    (_LLAMA_3_SPLIT_PATTERN, "ByteLevel"): "smaug-bpe",
}
# These lose the most accuracy at 4 bits, and take no part in evaluating a prompt.
_EIGHT_BIT_TENSORS = ("token_embd.weight", "output.weight")


def convert_to_gguf(
    directory: Path, target: Path, name: str, quantization: str, report_progress: ProgressReporter
) -> None:
    """Convert the model in `directory`, writing `target` atomically.

    A file lock lets one process convert while the others wait.
    """
    try:
        lock = LockFile(target.with_name("lock"))
        while not lock.try_acquire("convert"):
            report_progress(f"Waiting for the conversion of {name} that is under way")
            time.sleep(0.2)
        try:
            if not target.exists():
                with replace_atomically(target, "partial") as temporary_path:
                    _write_gguf(directory, temporary_path, name, quantization, report_progress)
                    for outdated in target.parent.glob("*.gguf"):
                        outdated.unlink()
        finally:
            lock.release("convert")
    except OSError as error:
        raise ModelError(
            f"{name} could not be converted ({error}). Free space in {target.parent}, "
            "or point HF_HOME at another directory."
        ) from error
    except (ValueError, LookupError, TypeError, MemoryError) as error:
        raise ModelError(
            f"The files in {directory} are damaged ({error!r}). "
            "Delete them and download them again."
        ) from error


def _build_unsupported_error(name: str, feature: str) -> ModelError:
    return ModelError(
        f"{name} has {feature}, and only plain Llama and SmolLM3 models with a byte-level "
        "tokenizer are converted. Name a GGUF version of it, as local/ORG/REPO-GGUF or "
        "local/FILE.gguf."
    )


def _write_gguf(
    directory: Path, path: Path, name: str, quantization: str, report_progress: ProgressReporter
) -> None:
    config = json.loads((directory / "config.json").read_bytes())
    architecture = config.get("model_type")
    if architecture not in _ARCHITECTURES:
        raise _build_unsupported_error(name, f"the architecture {architecture}")
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{quantization}"])
    head_counts = _add_architecture(writer, config, name)
    _add_tokenizer(writer, directory, config["vocab_size"], name)
    name_map = gguf.get_tensor_name_map(_ARCHITECTURES[architecture], config["num_hidden_layers"])
    tensors: dict[str, Array] = {}
    for key, tensor in _read_tensors(directory, name).items():
        gguf_key = name_map.get_name(key, (".weight",))
        if not gguf_key:
            raise _build_unsupported_error(name, f"the tensor {key}")
        tensors[gguf_key] = tensor
        tensor_type = _select_tensor_type(gguf_key, tensor, quantization)
        shape = gguf.quant_shape_to_byte_shape(tensor.shape, tensor_type)
        writer.add_tensor_info(gguf_key, shape, np.dtype("u1"), math.prod(shape), tensor_type)
    done_bytes = 0
    total_bytes = sum(tensor.nbytes for tensor in tensors.values())
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for key, tensor in tensors.items():
            report_progress(f"Converting {name} to GGUF", done_bytes, total_bytes)
            values = _convert_tensor(tensor, head_counts.get(key.split(".")[-2]))
            writer.write_tensor_data(
                gguf.quantize(values, _select_tensor_type(key, tensor, quantization))
            )
            done_bytes += tensor.nbytes
    finally:
        writer.close()
    with path.open("r+b") as file:
        os.fsync(file.fileno())
    report_progress(f"Converting {name} to GGUF", total_bytes, total_bytes)


def _add_architecture(writer: gguf.GGUFWriter, config: Json, name: str) -> dict[str, int]:
    """Write the architecture metadata. Return the head count of each projection that uses RoPE."""
    if config.get("use_sliding_window"):
        raise _build_unsupported_error(name, "sliding-window attention")
    # For SmolLM3, llama.cpp omits RoPE in every fourth layer, and reads no metadata about it.
    rope_flags = config.get("no_rope_layers") or ()
    if any(bool(flag) != (index % 4 != 3) for index, flag in enumerate(rope_flags)):
        raise _build_unsupported_error(name, f"no_rope_layers={rope_flags}")
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {"rope_type": "default"}
    if rope.get("rope_type") != "default":
        raise _build_unsupported_error(name, "scaled rotary positions")
    head_count = config["num_attention_heads"]
    kv_head_count = config.get("num_key_value_heads") or head_count
    head_size = config.get("head_dim") or config["hidden_size"] // head_count
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(head_count)
    writer.add_head_count_kv(kv_head_count)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base((config | rope).get("rope_theta", 10_000))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    return {"attn_q": head_count, "attn_k": kv_head_count}


def _add_tokenizer(
    writer: gguf.GGUFWriter, directory: Path, vocabulary_size: int, name: str
) -> None:
    tokenizer = json.loads((directory / "tokenizer.json").read_bytes())
    pre_tokenizer = tokenizer.get("pre_tokenizer") or {}
    steps = tuple(
        step.get("pattern", {}).get("Regex") or step.get("type")
        for step in pre_tokenizer.get("pretokenizers", [pre_tokenizer])
    )
    if steps not in _PRE_TOKENIZERS:
        raise _build_unsupported_error(name, "another kind of tokenizer")
    tokens = [(f"[PAD{token_id}]", gguf.TokenType.UNUSED) for token_id in range(vocabulary_size)]
    for text, token_id in tokenizer["model"]["vocab"].items():
        tokens[token_id] = text, gguf.TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]] = added["content"], kind
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_PRE_TOKENIZERS[steps])
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    gguf.SpecialVocab(directory, load_merges=True).add_to_gguf(writer, quiet=True)


def _read_tensors(directory: Path, name: str) -> dict[str, Array]:
    """Return the tensors as memory-mapped views, which are not loaded until they are used."""
    tensors: dict[str, Array] = {}
    for file in sorted(directory.glob("model*.safetensors")):
        data = np.memmap(file, mode="r")
        data_offset = 8 + int.from_bytes(bytes(data[:8]), "little")
        if data_offset > len(data):
            raise ValueError(f"{file.name} is not a safetensors file")
        for key, metadata in json.loads(bytes(data[8:data_offset])).items():
            if key == "__metadata__" or key.endswith("inv_freq"):
                continue
            if metadata["dtype"] not in _NUMPY_DTYPES:
                raise _build_unsupported_error(name, f"weights of type {metadata['dtype']}")
            begin, end = metadata["data_offsets"]
            raw_bytes = np.asarray(data[data_offset + begin : data_offset + end])
            tensors[key] = raw_bytes.view(_NUMPY_DTYPES[metadata["dtype"]]).reshape(
                metadata["shape"]
            )
    return tensors


def _select_tensor_type(key: str, tensor: Array, quantization: str) -> gguf.GGMLQuantizationType:
    if tensor.ndim != 2 or tensor.shape[1] % 32:
        return gguf.GGMLQuantizationType.F32
    return gguf.GGMLQuantizationType["Q8_0" if key in _EIGHT_BIT_TENSORS else quantization]


def _convert_tensor(tensor: Array, head_count: int | None) -> Array:
    if head_count:  # llama.cpp rotates adjacent pairs, whereas the original layout rotates halves.
        tensor = (
            tensor.reshape(head_count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        )
    is_bfloat = tensor.dtype.kind == "u"
    return (tensor.astype("u4") << 16).view("f4") if is_bfloat else tensor.astype("f4")
