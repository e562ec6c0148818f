"""A review as text, as JSON and as a page."""

import dataclasses
import json
import re

from probe.errors import counted, printable
from probe.monitor.anomalies import Anomaly, as_object
from probe.monitor.review import Review

_COLUMNS = ("step", "micro", "rank", "pp", "vpp", "stage", "call", "metric", "finding")
_OPTIONAL = ("micro", "pp", "vpp")  # left out where they are 0 throughout
# mindstudio-probe's messages repeat the tag and the step.
_PEERS_MESSAGE = re.compile(r"Rule (\w+) reports anomaly signal in \(.*, '(\w+)'\) at step \d+, (.*)\.")


def headline(review: Review) -> str:
    if review.anomalies:
        first = review.anomalies[0]
        return f"First anomaly: step {first.step}, rank {first.rank}, {printable(_metric(first))}"
    if review.damaged:
        return "No anomaly in what could be read, but some files are damaged."
    chosen = f" in the chosen steps ({review.steps})" if review.steps.ranges else ""
    return f"No anomalies on {counted(review.rank_count, 'rank')}{chosen}."


def table(review: Review) -> list[list[str]]:
    """The first row is the header."""
    rows = [
        (a.step, a.micro_step, a.rank, a.pp_stage, a.vpp_stage, a.stage_name, a.call_id, a.tag_name, _finding(a))
        for a in review.anomalies
    ]
    shown = [index for index, name in enumerate(_COLUMNS) if name not in _OPTIONAL or any(row[index] for row in rows)]
    return [[printable(str(row[index])) for index in shown] for row in (_COLUMNS, *rows)]


def remarks(review: Review) -> list[str]:
    lines = [f"Damaged: {printable(f'{path} {problem}')}." for path, problem in review.damaged.items()] + review.notes
    if any(map(_may_be_no_gradient, review.anomalies)):
        lines.append("mindstudio-probe also reports NaN for an input that has no gradient, which is no fault.")
    if review.anomalies:
        first, ranks = review.anomalies[0], counted(review.rank_count, "rank")
        steps = f"{first.step - 1}-{first.step}" if first.step > 0 else "0"
        lines += [
            f"The earliest {len(review.anomalies):,} of {review.total:,} on {ranks}, causes first.",
            f"Find the op: msprobe dump --step {steps} --rank {first.rank} SCRIPT",
        ]
    return lines


def as_text(review: Review) -> str:
    rows = table(review) if review.anomalies else []
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([headline(review), *lines, *remarks(review)])


def as_json(review: Review) -> str:
    damaged = [{"path": str(path), "problem": problem} for path, problem in review.damaged.items()]
    anomalies = [dataclasses.asdict(anomaly) for anomaly in review.anomalies]
    return json.dumps({"anomalies": anomalies, "total": review.total, "damaged": damaged, "notes": review.notes})


def as_analysis(review: Review) -> str:
    """The content of `anomaly_analyse.json`."""
    return json.dumps(as_object(review.anomalies), indent=1) + "\n"


def as_page(review: Review) -> str:
    from probe.monitor.overview import Overview
    from probe.report.page import packed, render_page

    data = Overview(review).as_data()
    data["anomalies"] = [
        {"step": a.step, "rank": a.rank, "name": _name(a), "kind": a.tag_name.rpartition("/")[2]}
        for a in review.anomalies
    ]
    header, *rows = table(review)
    return render_page(
        "anomalies.html",
        scripts=["anomalies.js"],
        styles=["anomalies.css"],
        data={"run": packed(data)},
        headline=headline(review),
        header=header,
        rows=rows,
        remarks=remarks(review),
        has_norms=bool(data["series"]),
        ranks_left_out=len(review.statistics) - len(data["ranks"]),
    )


def _name(anomaly: Anomaly) -> str:
    return re.sub(r"/rank\d+(?=/)", "", anomaly.tag_name).rpartition("/")[0] or anomaly.tag_name


def _metric(anomaly: Anomaly) -> str:
    return f"{_name(anomaly)} ({anomaly.stage_name})"


def _may_be_no_gradient(anomaly: Anomaly) -> bool:
    match = _PEERS_MESSAGE.fullmatch(anomaly.message)
    return bool(match and match[1] == "AnomalyNan" and anomaly.tag_name.endswith("/actv_grad"))


def _finding(anomaly: Anomaly) -> str:
    match = _PEERS_MESSAGE.fullmatch(anomaly.message)
    return f"{match[1]}: {match[2]}, {match[3]}" if match else anomaly.message
