"""The classes of the events that `Run.events` yields, for `isinstance` and `match`."""

from outlast.core.events import *  # noqa: F403
