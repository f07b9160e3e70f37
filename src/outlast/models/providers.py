"""The provider table and default context windows. A compatible provider needs only an entry."""

import re
from typing import Literal

from msgspec import Struct

FormatName = Literal["chat", "responses", "anthropic", "gemini", "ollama"]


class ProviderConfig(Struct, frozen=True):
    url: str
    key_variables: tuple[str, ...]
    """The environment variables that may hold the API key."""
    format: FormatName = "chat"
    price_provider_id: str = ""
    """The provider id in genai-prices."""
    default: str = ""
    """The model to use when the API key is set and no model is specified."""
    url_variable: str = ""
    path: str = "/v1"
    """The path to append to a URL from `url_variable` that has none."""
    key_header: str = "Authorization"
    self_hosted: bool = False
    quirks: tuple[str, ...] = ()
    """The initially enabled quirks: those of `formats.request_encoder.QUIRKS`, and these.

    "cache_marks" and "allowed_tools" name optional fields that the provider accepts. "no_pdf" sends
    a PDF's text, and "document_url" sends it in Mistral's form. "no_named_calls" means that
    `tool_choice` must be a string.
    """
    call_id_pattern: str = ".+"
    """The pattern of the call ids that the provider accepts."""
    models_path: str = "models"
    """The path of the model list. Requests to it are not billed."""
    key_check_path: str = ""
    """An unbilled path that requires the API key, if `models_path` does not."""
    lists_model_names: bool = True
    """False if a request may name a model that `models_path` does not list."""


PROVIDERS = {
    "anthropic": ProviderConfig(
        "https://api.anthropic.com/v1",
        ("ANTHROPIC_API_KEY",),
        "anthropic",
        price_provider_id="anthropic",
        default="claude-sonnet-5-6",
        url_variable="ANTHROPIC_BASE_URL",
        key_header="x-api-key",
        models_path="models?limit=1000",
    ),
    "openai": ProviderConfig(
        "https://api.openai.com/v1",
        ("OPENAI_API_KEY",),
        "responses",
        price_provider_id="openai",
        default="gpt-6-luna",
        url_variable="OPENAI_BASE_URL",
        quirks=("max_completion_tokens", "allowed_tools"),
        call_id_pattern=".{1,40}",
    ),
    "gemini": ProviderConfig(
        "https://generativelanguage.googleapis.com/v1beta",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        "gemini",
        price_provider_id="google",
        default="gemini-4-hydrogen",
        models_path="models?pageSize=1000",
        key_header="x-goog-api-key",
    ),
    "openrouter": ProviderConfig(
        "https://openrouter.ai/api/v1",
        ("OPENROUTER_API_KEY",),
        price_provider_id="openrouter",
        default="openai/gpt-6-luna",
        quirks=("cache_marks",),
        key_check_path="key",
    ),
    "groq": ProviderConfig(
        "https://api.groq.com/openai/v1",
        ("GROQ_API_KEY",),
        price_provider_id="groq",
        default="openai/gpt-oss-120b",
        quirks=("no_pdf",),
    ),
    "deepseek": ProviderConfig(
        "https://api.deepseek.com/v1",
        ("DEEPSEEK_API_KEY",),
        price_provider_id="deepseek",
        default="deepseek-flash",
        quirks=("reasoning_required", "no_pdf"),
    ),
    "mistral": ProviderConfig(
        "https://api.mistral.ai/v1",
        ("MISTRAL_API_KEY",),
        price_provider_id="mistral",
        default="mistral-large-4",
        quirks=("alternate", "no_stream_options", "document_url"),
        call_id_pattern="[a-zA-Z0-9]{9}",
    ),
    "xai": ProviderConfig(
        "https://api.x.ai/v1",
        ("XAI_API_KEY",),
        price_provider_id="x-ai",
        default="grok-4.3",
        quirks=("no_pdf",),
    ),
    "together": ProviderConfig(
        "https://api.together.xyz/v1",
        ("TOGETHER_API_KEY",),
        price_provider_id="together",
        default="zai-org/GLM-5.3-Flash",
        quirks=("no_pdf",),
    ),
    "huggingface": ProviderConfig(
        "https://router.huggingface.co/v1",
        ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"),
        price_provider_id="huggingface",
        quirks=("no_pdf",),
    ),
    "azure": ProviderConfig(
        "",
        ("AZURE_OPENAI_API_KEY",),
        "responses",
        price_provider_id="azure",
        lists_model_names=False,  # requests name deployments
        url_variable="AZURE_OPENAI_ENDPOINT",
        path="/openai/v1",
        key_header="api-key",
        quirks=("max_completion_tokens", "allowed_tools"),
        call_id_pattern=".{1,40}",
    ),
    "ollama": ProviderConfig(
        "http://127.0.0.1:11434/v1",
        ("OLLAMA_API_KEY",),
        "ollama",
        url_variable="OLLAMA_HOST",
        self_hosted=True,
    ),
    "vllm": ProviderConfig(
        "http://127.0.0.1:8000/v1", ("VLLM_API_KEY",), self_hosted=True, quirks=("no_pdf",)
    ),
    "lmstudio": ProviderConfig(
        "http://127.0.0.1:1234/v1",
        ("LMSTUDIO_API_KEY",),
        self_hosted=True,
        quirks=("no_pdf", "no_named_calls"),
    ),
    "llamacpp": ProviderConfig(
        "http://127.0.0.1:8080/v1",
        ("LLAMA_API_KEY",),
        self_hosted=True,
        quirks=("no_pdf", "no_named_calls"),
        lists_model_names=False,
    ),
}
UNKNOWN_PROVIDER = ProviderConfig("", ())

FORMAT_PROVIDERS: dict[str, FormatName] = {"openai-chat": "chat", "openai-responses": "responses"}
"""Provider names that select only a wire format, for any `base_url`."""

# The first match applies. Sizes are rounded down, and GPT's is the limit above which input costs
# double.
_CONTEXT_WINDOWS = (
    (r"gpt-3\.5", 16_385),
    (r"gpt-4(-0\d+)?$", 8_192),
    (r"gpt-[5-9](?!.*chat)|gpt-4\.1", 272_000),
    (r"claude-[a-z]+-([5-9]|4[.-][6-9])\b", 1_000_000),
    (r"claude|\bo[134]\b", 200_000),
    (r"gemini|deepseek-(flash|v[4-9])|glm-5[.-][2-9]|kimi-k3|mistral-(large-4|5)\b", 1_000_000),
    (r"grok-4\.3", 1_000_000),
    (r"grok-4\.[5-9]", 500_000),
    (r"grok-[4-9]|mistral-(large|medium|small)-(latest|2512|26)", 256_000),
)


def get_default_context_window(name: str) -> int:
    sizes = (size for pattern, size in _CONTEXT_WINDOWS if re.search(pattern, name, re.IGNORECASE))
    return next(sizes, 128_000)
