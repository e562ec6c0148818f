"""Step files made straight through the writer, with no model."""

import numpy as np

from probe.forms import encode_layout, encode_plain
from probe.records import SUMMARY, Layout
from probe.store.event_log import pack_shape, pack_tensor
from probe.store.folders import step_path
from probe.store.schema import NONE
from probe.store.writer import StepWriter


def new_writer(folder, step=0, rank=0, run="run", halts=None, **options):
    header = {"step": step, "rank": rank, "run": run, "config": {"task": "tensor", "level": "mix"}}
    return StepWriter(step_path(folder, step, rank), header, on_halt=([] if halts is None else halts).append, **options)


def write_op(writer, count, inputs, outputs, op="Torch.test"):
    """Arrays become tensors whose summary holds their size as `norm`."""
    (input_form, input_rows), (output_form, output_rows) = _side(writer, inputs), _side(writer, outputs)
    name = writer.strings[op]
    shape = pack_shape(0, 0, 0, name, NONE, NONE, input_form, output_form)
    event = (count, NONE, count, 0, name, writer.strings[""], shape, input_rows, output_rows)
    writer.record(event, len(input_rows + output_rows))


def _side(writer, slots):
    form, rows = [], b""
    for slot, value in slots.items():
        if isinstance(value, np.ndarray):
            summary = np.zeros(1, SUMMARY)
            summary["norm"] = value.size
            form += slot, encode_layout(Layout(value.dtype.name, value.shape))
            rows += pack_tensor(writer.summaries[summary.tobytes()], writer.blob(value), NONE, False)
        else:
            form += slot, encode_plain(value)
    return writer.forms[tuple(form)], rows


def read_whole(dump):
    """Everything that a dump holds, in a form that can be compared."""
    return [dump.notes] + [
        (record.name, record.source, record.stack, [_content(slot, value) for slot, value in side.items()])
        for record in dump.records()
        for side in (record.inputs, record.outputs)
    ]


def _content(slot, value):
    return slot, repr(value), getattr(value, "has_values", False) and value.numpy().tobytes()
