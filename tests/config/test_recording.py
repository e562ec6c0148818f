"""Configs as people write them, and as they get them wrong."""

import contextlib
import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from probe import ProbeError
from probe.config.recording import TASKS, Config, load_config

KEYS = list(Config().as_json())
MINDSTUDIO_CONFIG = {
    "task": "tensor",
    "dump_path": "./转储 a",
    "rank": [],
    "step": [0, "2", "4-6"],
    "level": "L1",
    "async_dump": False,
    "statistics": {"scope": [], "list": ["unused"], "data_mode": ["all"], "summary_mode": "md5"},
    "tensor": {"scope": [], "list": ["gelu"], "data_mode": ["forward"]},
}


def test_defaults():
    config = load_config()
    assert (config.task, config.level, config.dump_path) == ("statistics", "mix", Path.cwd() / "dump")
    assert 10**9 in config.step and 3 in config.rank


def test_only_the_tasks_block_applies_and_keywords_beat_it(caplog):
    config = load_config(MINDSTUDIO_CONFIG)
    assert (config.list, [step for step in range(9) if step in config.step]) == (("gelu",), [0, 2, 4, 5, 6])
    assert load_config(MINDSTUDIO_CONFIG, task="statistics").list == ("unused",)
    assert load_config(MINDSTUDIO_CONFIG, list="relu", level=None) == dataclasses.replace(config, list=("relu",))
    assert not caplog.text


def test_a_key_without_effect_is_reported(caplog):
    load_config({"precision": "low"})
    assert "'precision' in the config has no effect" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("name", ["c.json", "配置 1.JSON", "c.yml", "config"])
def test_however_the_file_was_saved(tmp_path, encoding, newline, name):
    if name.endswith(".yml"):
        text = yaml.safe_dump(MINDSTUDIO_CONFIG, allow_unicode=True)
    else:
        text = json.dumps(MINDSTUDIO_CONFIG, indent="\t", ensure_ascii=False)
    (tmp_path / name).write_bytes(text.replace("\n", newline).encode(encoding))
    assert load_config(tmp_path / name) == load_config(MINDSTUDIO_CONFIG)


@pytest.mark.parametrize(
    ("loose", "strict"),
    [
        ({"TASK": "Tensor", " Level ": "l0"}, {"task": "tensor", "level": "L0"}),
        ({"step": 3, "list": "gelu", "data_mode": "Input"}, {"step": [3], "list": ["gelu"], "data_mode": ["input"]}),
        ({"step": "0, 2 - 3"}, {"step": [0, "2-3"]}),
        ({"step": range(2, 10**9), "rank": np.int64(1)}, {"step": "2-999999999", "rank": [1]}),
        ({"step": np.arange(2), "rank": [1.0]}, {"step": [0, 1], "rank": [1]}),
        ({"overwrite": "True", "max_bytes": "1.5 GB"}, {"overwrite": True, "max_bytes": 1_500_000_000}),
        ({"max_bytes": 2e6, "scope": None}, {"max_bytes": "2MB"}),
        ({"max_bytes": "1 TiB"}, {"max_bytes": 2**40}),
    ],
)
def test_other_spellings(loose, strict):
    assert load_config(loose) == load_config(strict) != load_config()


@pytest.mark.parametrize(
    ("text", "strict"),
    [
        ("step:\xa0[1,\xa02]\nstatistics:\n\tlist: a", {"step": [1, 2], "list": "a"}),
        ("step: 010", {"step": 10}),  # not octal
        ("dump_path: 2024-05-01", {"dump_path": "2024-05-01"}),  # not a date
        ("dump_path: 1.10\nlist: [0.1, no]", {"dump_path": "1.10", "list": ["0.1", "no"]}),
        ("step:\noverwrite: yes # a comment\nrank: null", {"overwrite": True}),
    ],
)
def test_yaml_does_not_guess_types(tmp_path, text, strict):
    (tmp_path / "c.yaml").write_text(text)
    assert load_config(tmp_path / "c.yaml") == load_config(strict)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"dump_pth": "x"}, "Did you mean 'dump_path'"),
        ({"statistics": {"lst": []}}, "Did you mean 'list'"),
        ({"task": "statistic"}, "Did you mean 'statistics'"),
        ({"level": "L2"}, "kernel-level"),
        ({"level": 1}, "'level' must be one of"),
        ({"step": [-1]}, "'step' must be numbers"),
        ({"step": True}, "'step' must be numbers"),
        ({"step": 1.5}, "'step' must be numbers"),
        ({"step": 10**5000}, "'step' must be numbers"),
        ({"step": "6-4"}, 'Write "4-6"'),
        ({"step": "0-99999999999999999"}, "from 0 to 1,000,000,000,000"),
        ({"step": range(0, 10**30, 2)}, "over 10,000 entries"),
        ({"step": "1," * 20_000 + "1"}, "over 10,000 entries"),
        ({"step": range(0)}, "empty range"),
        ({"scope": ["a", "b", "c"]}, "first and the last"),
        ({"list": [1]}, "'list' must be"),
        ({"overwrite": "maybe"}, "true or false"),
        ({"max_bytes": 0}, "positive number"),
        ({"dump_path": ""}, "must be a path"),
        ({"dump_path": "~no_such_user/x"}, "home folder"),
        ({"statistics": []}, "a block of keys"),
        ({"task": "tensor", "Task": "tensor"}, "given twice"),
        (3, "must be the path"),
        ("~no_such_user/c.json", "does not exist"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_settings(config, message):
    with pytest.raises(ProbeError, match=message):
        load_config(config)


ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.json", '{\n"task": tensor}', "line 2"),
        ("c.json", '{"dump_path": "C:\\dump"}', "backslash"),
        ("c.json", '{"step": 0, "step": 1}', "given twice"),
        ("c.yaml", "step: 0\nstep: 1", "given twice"),
        ("c.json", '{"step": 0,\n}', "Remove the comma"),
        ("c.json", "// note\n{}", "no comments"),
        ("c.yaml", "\n", "is empty"),
        ("c.json", "[]", "keys and values"),
        ("c.json", "[" * 100_000, "more than 16 deep"),
        ("c.yaml", "[" * 100_000, "more than 16 deep"),
        ("c.yaml", "- " * 100_000, "more than 16 deep"),
        ("c.json", " " * (2 << 20), "limit of 1 MiB"),
        ("c.yaml", "step: [" + "1, " * 300_000 + "]", "more than 25,000 values"),
        ("c.yaml", ALIAS_BOMB, "Unknown key"),
        ("c.yaml", "step: &loop [*loop]", "Cannot read"),
        ("c.yaml", "task: !!python/name:os.getcwd ''", "Cannot read"),
        ("c.yaml", "step: !!int ''", "Cannot read"),
        ("c.json", b"\x89HDF\r\n\x1a\n", "not text"),
    ],
    ids=lambda value: value[:20],
)
def test_wrong_files(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(ProbeError, match=message):
        load_config(tmp_path / name)


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.sampled_from(TASKS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=200)
@given(st.dictionaries(st.sampled_from([*KEYS, *TASKS]), anything, max_size=2))
def test_any_dict_is_refused_or_fits_in_a_header(content):
    with contextlib.suppress(ProbeError):
        assert set(json.loads(json.dumps(load_config(content).as_json(), allow_nan=False))) == set(KEYS)


@settings(max_examples=200)
@given(pieces=st.lists(st.sampled_from([*"{}[]:,-\"'#&*!|>?\n \t\\\0é1", "step", "list", ": ", "!!set", "<<"])))
def test_any_text_loads_or_is_refused(tmp_path_factory, pieces):
    for name in ("fuzz.json", "fuzz.yaml"):
        (path := tmp_path_factory.getbasetemp() / name).write_text("".join(pieces), "utf-8")
        with contextlib.suppress(ProbeError):
            assert isinstance(load_config(path), Config)


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 5)), min_size=1), st.integers(0, 40))
def test_ranges_agree_with_a_set(spans, start):
    steps = load_config(step=[f"{low}-{low + extra}" if extra else low for low, extra in spans]).step
    expected = {step for low, extra in spans for step in range(low, low + extra + 1)}
    assert {step for step in range(50) if step in steps} == expected
    assert steps.first_from(start) == min((step for step in expected if step >= start), default=None)
    assert load_config(step=str(steps)).step == steps


def test_the_manual_explains_every_key():
    page = (Path(__file__).parents[2] / "docs/config.md").read_text()
    assert [key for key in KEYS if f"`{key}`" not in page] == []
