"""The sampling parameters that a model's publisher recommends, under llama.cpp's names."""

from contextlib import suppress
from pathlib import Path

import msgspec

from outlast.core.messages import Json

GENERATION_CONFIG_FILE = "generation_config.json"

# From the model card, for general tasks with thinking off.
_QWEN_3_5 = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "min_p": 0.0, "presence_penalty": 1.5}
SAMPLING_BY_ARCHITECTURE: dict[str, Json] = {"qwen35": _QWEN_3_5, "qwen35moe": _QWEN_3_5}


class _GenerationConfig(msgspec.Struct):
    """The defaults are those of the transformers library."""

    do_sample: bool = False
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 50
    min_p: float | None = None


def read_generation_config(directory: Path) -> Json:
    """Return the checkpoint's sampling parameters, or {} if it has none or decodes greedily."""
    with suppress(OSError, msgspec.DecodeError):
        data = (directory / GENERATION_CONFIG_FILE).read_bytes()
        config = msgspec.json.decode(data, type=_GenerationConfig)
        if config.do_sample:
            return {
                "temperature": config.temperature,
                "top_p": config.top_p,
                "top_k": config.top_k,
                "min_p": config.min_p or 0.0,
            }
    return {}
