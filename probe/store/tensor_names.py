"""A record's name and one of its tensors, as in `Functional.linear.3.forward.input.1`, in either tool's spelling."""

import re
from typing import NamedTuple

from probe.store.trace import Trace

_SPELLINGS = (
    re.compile(r"(?P<record>.+\.(?:forward|backward|debug|\d+))\.(?P<side>input|output|parameters)\.(?P<slot>.+)"),
    re.compile(r"(?P<record>.+\.(?:parameters_grad\.\d+|\d+\.debug))(?P<side>)\.(?P<slot>.+)"),
)


class TensorName(NamedTuple):
    """A record, or one of its tensors."""

    record: str
    is_output: bool = False
    slot: str | None = None  # None: the whole record

    @classmethod
    def parse(cls, name: str) -> "TensorName":
        for spelling in _SPELLINGS:
            if match := spelling.fullmatch(name):
                return cls(match["record"], match["side"] in ("output", ""), match["slot"])
        return cls(name)

    def slot_in(self, trace: Trace, row: int) -> str | None:
        """The slot that it means in a record. mindstudio-probe names arguments by keyword, and a dict result "0"."""
        record, given = trace.records[row], self.slot or ""
        slots = trace.form(int(record["outputs" if self.is_output else "inputs"]))
        positions = {name: slot for slot, name in trace.detail(int(record["detail"])).get("keywords", {}).items()}
        head, dot, rest = given.partition(".")
        spellings = given, positions.get(head, head) + dot + rest, given.removeprefix("0."), f"mutated.{given}"
        return next((slot for slot in spellings if slot in slots), None)
