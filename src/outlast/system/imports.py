"""Importing large module trees without the cost of garbage collection."""

import gc
import os
import sys
from importlib import import_module
from types import ModuleType

_is_collection_paused = False


def import_without_collection(name: str) -> ModuleType:
    """Import the module `name` with the garbage collector paused.

    An import creates many objects and little garbage, so the collections that it triggers take a
    tenth of its time and free almost nothing.
    """
    global _is_collection_paused
    if name in sys.modules or not gc.isenabled():
        return import_module(name)
    _is_collection_paused = True
    gc.disable()
    try:
        return import_module(name)
    finally:
        # Move the new objects to the oldest generation, or the next collection would scan them all.
        # Objects that the application has frozen must stay frozen.
        if not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        _resume_collection()


def _resume_collection() -> None:
    global _is_collection_paused
    if _is_collection_paused:
        _is_collection_paused = False
        gc.enable()


if hasattr(os, "register_at_fork"):  # The importing thread does not exist in a child.
    os.register_at_fork(after_in_child=_resume_collection)
