"""The default model's architecture, Qwen3.5, as a tiny GGUF file with random weights."""

import gguf
import numpy as np
import pytest

# Like Qwen3.5's, it omits the think block from earlier replies, so the next prompt diverges there.
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n</think>\n{% endif %}"
)
SHARED_SHAPES = {
    "attn_norm.weight": (64,),
    "post_attention_norm.weight": (64,),
    **{f"ffn_{name}.weight": (64, 64) for name in ("gate", "up", "down")},
}
RECURRENT_SHAPES = {
    "attn_qkv.weight": (128, 64),
    "attn_gate.weight": (64, 64),
    "ssm_conv1d.weight": (128, 4),
    "ssm_dt.bias": (2,),
    "ssm_a": (2,),
    "ssm_alpha.weight": (2, 64),
    "ssm_beta.weight": (2, 64),
    "ssm_norm.weight": (32,),
    "ssm_out.weight": (64, 64),
}
ATTENTION_SHAPES = {
    "attn_q.weight": (128, 64),
    "attn_k.weight": (32, 64),
    "attn_v.weight": (32, 64),
    "attn_output.weight": (64, 64),
    "attn_q_norm.weight": (32,),
    "attn_k_norm.weight": (32,),
}
HYPERPARAMETERS = {
    "context_length": 16_384,
    "embedding_length": 64,
    "block_count": 2,
    "feed_forward_length": 64,
    "full_attention_interval": 2,
    "attention.head_count": 2,
    "attention.head_count_kv": 1,
    "rope.dimension_count": 16,
    "ssm.conv_kernel": 4,
    "ssm.inner_size": 64,
    "ssm.state_size": 32,
    "ssm.time_step_rank": 2,
    "ssm.group_count": 1,
}


@pytest.fixture
def model_path(tmp_path, monkeypatch):
    """Return the model's path. Its prompt cache is empty, and each byte is one token."""
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    writer = gguf.GGUFWriter(path := tmp_path / "qwen35.gguf", "qwen35")
    for key, value in HYPERPARAMETERS.items():
        writer.add_uint32(f"qwen35.{key}", value)
    writer.add_rope_dimension_sections([3, 3, 2, 0])
    writer.add_layer_norm_rms_eps(1e-6)
    special_tokens = ["<think>", "</think>", "<|im_start|>", "<|im_end|>"]
    tokens = [*gguf.vocab.bytes_to_unicode().values(), "11", *special_tokens]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen35")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.NORMAL] * 257 + [gguf.TokenType.CONTROL] * 4)
    writer.add_token_merges(["1 1"])
    writer.add_eos_token_id(len(tokens) - 1)
    writer.add_chat_template(CHAT_TEMPLATE)
    shapes = {"token_embd.weight": (len(tokens), 64), "output_norm.weight": (64,)}
    for index, layer_shapes in enumerate([RECURRENT_SHAPES, ATTENTION_SHAPES]):
        shapes |= {
            f"blk.{index}.{key}": shape for key, shape in (SHARED_SHAPES | layer_shapes).items()
        }
    generator = np.random.default_rng(0)
    for key, shape in shapes.items():
        values = generator.normal(scale=0.1, size=shape).astype("f4")
        writer.add_tensor(key, -abs(values) if key.endswith("ssm_a") else values)
    # Either "a" or "b" has the largest logit, so the replies are valid text.
    output = np.zeros((len(tokens), 64), "f4")
    output[tokens.index("a")], output[tokens.index("b")] = 1, -1
    writer.add_tensor("output.weight", output)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
