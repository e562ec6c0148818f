"""Joins the tasks that judge a run while it is recorded to the analysis that does the judging."""

from probe.capture.keeping import Inspector
from probe.config import Config


def inspector_for(config: Config) -> Inspector | None:
    """None for the tasks that know beforehand which tensors they keep."""
    return None
