"""Joins the tasks that judge a run while it is recorded to the analysis that does the judging."""

from probe.capture.environment import numerics_settings
from probe.capture.keeping import Inspector
from probe.config import Config


def inspector_for(config: Config) -> Inspector | None:
    """None for the tasks that know beforehand which tensors they keep."""
    if config.task == "acc_check":
        from probe.analysis.replay.live import AccuracyInspector
        from probe.analysis.replay.tally import Lists

        return AccuracyInspector(Lists(config.white_list, config.black_list), numerics_settings)
    return None
