"""Conversion of a synthetic SmolLM3 checkpoint with random weights."""

import json
import math

import gguf
import numpy as np
import pytest

from outlast.core.errors import ModelError
from outlast.models.embedded import gguf_conversion, weights
from outlast.models.embedded.progress import ProgressReporter
from outlast.models.embedded.server import get_shared_server
from tests.models.test_embedded import hub, update_json_file  # noqa: F401 (hub is a fixture)

pytestmark = pytest.mark.xdist_group("embedded")

CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }}<|im_end|>{% endfor %}"
LAYER_SHAPES = {
    "input_layernorm": (64,),
    "post_attention_layernorm": (64,),
    "self_attn.q_proj": (64, 64),
    "self_attn.k_proj": (32, 64),
    "self_attn.v_proj": (32, 64),
    "self_attn.o_proj": (64, 64),
    "mlp.gate_proj": (96, 64),
    "mlp.up_proj": (96, 64),
    "mlp.down_proj": (64, 96),
}


def write_safetensors(path, shapes):
    header, data = {}, b""
    for key, shape in shapes.items():
        values = np.random.default_rng(0).normal(size=math.prod(shape)).astype("f4")
        raw_bytes = (values.view("u4") >> 16).astype("<u2").tobytes()
        offsets = [len(data), len(data) + len(raw_bytes)]
        header[f"model.{key}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
        data += raw_bytes
    encoded_header = json.dumps(header).encode()
    path.write_bytes(len(encoded_header).to_bytes(8, "little") + encoded_header + data)


def build_pre_tokenizer(pattern):
    return {
        "pretokenizers": [{"type": "Split", "pattern": {"Regex": pattern}}, {"type": "ByteLevel"}]
    }


@pytest.fixture
def assets_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))


@pytest.fixture
def checkpoint(tmp_path, assets_directory):
    (directory := tmp_path / "checkpoint").mkdir()
    tokens = [*gguf.vocab.bytes_to_unicode().values(), "11", "111", "1111", "<|im_end|>"]
    files = {
        "config.json": {
            "model_type": "smollm3",
            "vocab_size": len(tokens),
            "hidden_size": 64,
            "intermediate_size": 96,
            "num_hidden_layers": 4,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "max_position_embeddings": 512,
            "rms_norm_eps": 1e-6,
            "no_rope_layers": [1, 1, 1, 0],
            "eos_token_id": len(tokens) - 1,
        },
        "generation_config.json": {"do_sample": True, "temperature": 0.6, "top_p": 0.95},
        "tokenizer_config.json": {"eos_token": "<|im_end|>"},
        "tokenizer.json": {
            "pre_tokenizer": build_pre_tokenizer(gguf_conversion._LLAMA_3_SPLIT_PATTERN),
            "added_tokens": [{"id": len(tokens) - 1, "content": "<|im_end|>", "special": True}],
            "model": {
                "vocab": {token: index for index, token in enumerate(tokens[:-1])},
                "merges": ["1 1", "11 11", "11 1"],
            },
        },
    }
    for name, content in files.items():
        (directory / name).write_text(json.dumps(content))
    (directory / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    write_safetensors(
        directory / "model-00001-of-00002.safetensors",
        {"embed_tokens": (len(tokens), 64), "norm": (64,)},
    )
    write_safetensors(
        directory / "model-00002-of-00002.safetensors",
        {f"layers.{i}.{key}": shape for i in range(4) for key, shape in LAYER_SHAPES.items()},
    )
    return directory


def read_tensor_types(path):
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    return [types[f"{key}.weight"] for key in ("blk.0.ffn_up", "token_embd", "output_norm")]


async def test_sharded_smollm3_checkpoint_downloads_converts_and_runs(checkpoint, hub, monkeypatch):  # noqa: F811
    hub.repos["tiny/smollm3"] = {file.name: file for file in checkpoint.iterdir()}
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    source = weights.prepare_model("tiny/smollm3:Q4_0", ProgressReporter())
    assert source.sampling == {"temperature": 0.6, "top_p": 0.95, "top_k": 50, "min_p": 0.0}
    server = get_shared_server(source.file, 512)
    async with server.acquire_slot() as client:
        assert (await client.request_json("/props"))["chat_template"] == CHAT_TEMPLATE
        result = await client.request_json("/tokenize", {"content": "1111", "with_pieces": True})
        assert [token["piece"] for token in result["tokens"]] == ["111", "1"]
        result = await client.request_json("/completion", {"prompt": "abc", "n_predict": 0})
        assert result["timings"]["prompt_n"] == 3


def test_quantization_follows_the_name_or_else_the_size(checkpoint, hub, monkeypatch):  # noqa: F811
    hub.repos["tiny/smollm3"] = {file.name: file for file in checkpoint.iterdir()}
    with pytest.raises(ModelError, match=r"converted to Q4_K_M\. Choose one of Q4_0"):
        weights.resolve_gguf_path("tiny/smollm3:Q4_K_M")
    paths = [weights.resolve_gguf_path(f"tiny/smollm3{suffix}") for suffix in ("", ":q5_1")]
    monkeypatch.setattr(weights, "_MAX_EIGHT_BIT_SOURCE_BYTES", 1000)
    paths.append(weights.resolve_gguf_path("tiny/smollm3"))
    assert list(map(read_tensor_types, paths)) == [
        [quantization, "Q8_0", "F32"] for quantization in ("Q8_0", "Q5_1", "Q4_0")
    ]


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"no_rope_layers": [1, 0, 1, 0]}, "no_rope_layers"),
        ("config.json", {"use_sliding_window": True}, "sliding-window"),
        ("tokenizer.json", {"pre_tokenizer": build_pre_tokenizer(r"\w+")}, "kind of tokenizer"),
    ],
)
def test_variant_that_llama_cpp_would_misread_is_rejected(checkpoint, file, changes, message):
    update_json_file(checkpoint / file, **changes)
    with pytest.raises(ModelError, match=message):
        weights.resolve_gguf_path(str(checkpoint))
