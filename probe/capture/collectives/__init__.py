"""Sees every collective as it starts and as its result becomes ready, without ever waiting or communicating."""

from probe.capture.collectives.collective import Collective
from probe.capture.collectives.tap import Listener, listen

__all__ = ["Collective", "Listener", "listen"]
