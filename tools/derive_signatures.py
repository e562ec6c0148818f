"""Rewrites support_ops/signatures.yaml from the installed torch. Run it after upgrading torch."""

import operator
import textwrap
from pathlib import Path

import torch

from probe import op_facts
from probe.capture.ops import overloads_of

FILE = Path(__file__).parents[1] / "support_ops" / "signatures.yaml"
HEADING = """\
# The positional parameters of common ops, so that mindstudio-probe's keywords get their slots without importing torch.
# `~` stands where overloads disagree. Written by tools/derive_signatures.py.

"""
NAMESPACES = {"Functional": "nn.functional.", "Torch": "", "Tensor": "Tensor.", "Distributed": "distributed."}


def parameters(op: str) -> list[str]:
    prefix, _, name = op.partition(".")
    try:
        overloads = overloads_of(operator.attrgetter(NAMESPACES[prefix] + name)(torch), is_method=prefix == "Tensor")
    except AttributeError:
        return []
    longest = max((overload.positional for overload in overloads), key=len, default=())
    return [
        name if all(overload.slot(name) in (None, str(index)) for overload in overloads) else "~"
        for index, name in enumerate(longest)
    ]


def main() -> None:
    with_rules = {name for names in op_facts.table("error_rules").values() for name in names}
    lines = []
    for op in sorted(op_facts.listed_ops()):
        prefix = op.partition(".")[0]
        is_common = prefix in ("Functional", "Distributed") or op_facts.base_name(op) in with_rules
        if prefix in NAMESPACES and is_common and not op_facts.is_foreach(op) and len(names := parameters(op)) > 1:
            lines.append(textwrap.fill(f"{op}: [{', '.join(names)}]", 120, subsequent_indent="  "))
    FILE.write_text(HEADING + "\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
