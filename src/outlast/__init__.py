"""LLM agents that finish their work."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from outlast.api import *  # noqa: F403
else:
    lazy from outlast.system.imports import import_without_collection as _import_module

    # Import the API lazily, because helper processes import this package without using it.
    def __getattr__(name):
        api = _import_module("outlast.api")
        if name not in ("__all__", *api.__all__):
            raise AttributeError(f"module 'outlast' has no attribute {name!r}")
        return getattr(api, name)

    def __dir__():
        return __getattr__("__all__")
