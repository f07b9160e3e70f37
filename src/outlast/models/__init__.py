"""Language models: remote models over HTTP, and the embedded model."""

from outlast.models.defaults import choose_model, configured_keys, model_from_settings
from outlast.models.model import Model

__all__ = ["Model", "choose_model", "configured_keys", "model_from_settings"]
