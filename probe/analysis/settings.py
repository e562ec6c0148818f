"""Where the settings of two runs differ."""

from typing import Any

import numpy as np

from probe.analysis.dataflow import Dataflow
from probe.analysis.loss_scale import Scaling
from probe.analysis.precision import roundoff


def differing_settings(target: Dataflow, golden: Dataflow) -> dict[str, dict[str, Any]]:
    ours, theirs = _settings(target), _settings(golden)
    if target.trace.header.get("tool") != golden.trace.header.get("tool"):  # the other tool records no settings
        ours, theirs = ({"dtypes": settings["dtypes"]} for settings in (ours, theirs))
    return {
        name: {"target": ours.get(name), "golden": theirs.get(name)}
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    }


def describe_settings(differences: dict[str, dict[str, Any]]) -> str:
    def shown(value: Any) -> str:
        return "unset" if value is None else str(value)

    parts = (f"{name} {shown(pair['target'])} against {shown(pair['golden'])}" for name, pair in differences.items())
    return f"settings differ: {'; '.join(parts)}"


def _settings(flow: Dataflow) -> dict[str, Any]:
    """Devices, dtypes and autocast can change within a step, so they come from its records."""
    trace, scaling = flow.trace, Scaling(flow)
    records = flow.records[~scaling.own_records[:-1]] if scaling.marks else flow.records
    layouts = [layout for form in np.unique(records["outputs"]).tolist() for _, layout in flow.layouts(form)]
    autocast = {trace.detail(index).get("autocast") for index in np.unique(records["detail"]).tolist()}
    observed: dict[str, set[Any]] = {
        "device": {layout.device.partition(":")[0] for layout in layouts},
        "dtypes": {layout.dtype for layout in layouts if roundoff(layout.dtype)},
        "autocast": autocast - {None},
        "loss_scale": {f"{scale:.9g}" for scale in scaling.scales},
    }
    return {name: "+".join(sorted(values)) or None for name, values in observed.items()} | dict(
        trace.header.get("settings", {})
    )
