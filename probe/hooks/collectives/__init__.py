"""Sees every collective as it starts and as its result becomes ready, without ever waiting or communicating."""

from probe.hooks.collectives.call import Collective
from probe.hooks.collectives.tap import Listener, listen

__all__ = ["Collective", "Listener", "listen"]
