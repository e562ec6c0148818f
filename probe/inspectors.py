"""Joins the tasks that judge a run while it is recorded to the analysis that does the judging."""

from probe.analysis.live import DepartureInspector, OverflowInspector
from probe.capture.environment import numerics_settings
from probe.capture.keeping import Inspector
from probe.config import Config


def inspector_for(config: Config) -> Inspector | None:
    """None for the tasks that know beforehand which tensors they keep."""
    if config.task == "acc_check":
        from probe.analysis.check.live import AccuracyInspector, OpFilter

        return AccuracyInspector(OpFilter(config.white_list, config.black_list), numerics_settings)
    kind = "module" if config.level == "L0" else "op"
    if config.task == "overflow_check":
        return OverflowInspector(config.overflow_nums, kind)
    if config.bench_path is not None:
        return DepartureInspector(config.bench_path, config.diff_nums, kind)
    return None
