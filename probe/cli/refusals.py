"""The commands and options of mindstudio-probe that are not offered, each with what to use instead."""

import itertools
from collections.abc import Sequence

from probe.errors import ProbeError

COMMANDS = {
    "config_check": "`msprobe compare` shows the settings, arguments, releases and weights that differ",
    "merge_result": "`msprobe compare -o DIR` on two whole dumps writes one table for all ranks",
    "api_precision_compare": "run `msprobe check` on each dump, or `msprobe compare` on both",
    "data2db": "`msprobe anomalies --html` draws a monitored run, and `compare_dumps(...).rows()` gives a table",
    "parse": "`msprobe export DUMP RECORD` writes tensors as .pt or .npy files",
    "offline_dump": "record the PyTorch model that the offline one was made from, with `msprobe dump`",
    "install_deps": "the commands need no further package; pip installs the extras for TensorBoard and the frameworks",
}

_OFFLINE = "it is for offline models; record the PyTorch model that one was made from, with `msprobe dump`"
_TOKENS = "record the server and the trainer with `--task tokens`, and compare them without this option"
_LAYERS = "give `msprobe compare` renamed modules with -cm, if their contents do not pair them"
_TABLE = "-o DIR writes a table with a row for each tensor"
_CHECK = {
    "-save_error_data": "`msprobe export DUMP RECORD --repro DIR` writes a failing op's tensors, with a script",
    "--jit_compile": "call `torch.npu.set_compile_mode` in the program, and record it with `--task acc_check`",
    "-csv_path --result_csv_path": "choose what is left to check with --step, --rank or --white-list",
    "-f --filter_api": "choose ops with --white-list or --black-list",
}
_OPTIONS = {
    "compare": {
        "-am --api_mapping": "ops pair by what they compute, and -dm pairs two records by name",
        "-lm --layer_mapping": _LAYERS,
        "-tensor_log --is_print_compare_log": _TABLE,
        "--consistent_check --backend": _TOKENS,
        "--config": "tensors are compared as they were recorded; the key `slice` of a recording cuts them",
        "-fr --fusion_rule_file -qfr --quant_fusion_rule_file -cfr --close_fusion_rule_file": _OFFLINE,
        "--input_data --input_shape --output_size --dym_shape_range -ofs --onnx_fusion_switch": _OFFLINE,
    },
    "acc_check": _CHECK,
    "multi_acc_check": _CHECK,
    "graph_visualize": {
        "-lm --layer_mapping": _LAYERS,
        "-tensor_log --is_print_compare_log": _TABLE,
        "-progress_log --is_print_progress_log": "progress is shown whenever standard error is a terminal",
        "--rank_size --tp --pp --vpp --order": "shards are put together unasked, against a golden of one process",
        "--file_type": "the graph is a page, with the result as JSON beside it",
    },
}
OPTIONS = {
    command: {option: instead for options, instead in refused.items() for option in options.split()}
    for command, refused in _OPTIONS.items()
}


def refuse_what_is_lacking(words: Sequence[str]) -> None:
    """`words` are the command and its arguments."""
    command = words[0] if words else ""
    if command in COMMANDS:
        raise ProbeError(f"mindstudio-probe's command {command} is not offered: {COMMANDS[command]}.")
    refused = OPTIONS.get(command, {})
    for word, following in itertools.pairwise([*itertools.takewhile("--".__ne__, words), ""]):
        option = word.partition("=")[0]
        if word == "-j" and not following.isdecimal() and "--jit_compile" in refused:  # ours takes a number
            option = "--jit_compile"
        if option in refused:
            raise ProbeError(f"mindstudio-probe's option {option} of {command} is not offered: {refused[option]}.")
