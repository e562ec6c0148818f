"""The manual is true: its commands run and print what it shows, its links lead somewhere, and it leaves nothing out."""

import argparse
import contextlib
import functools
import os
import re
import shlex
import signal
import time
from pathlib import Path

import pytest
import torch._dynamo  # noqa: F401 - optimizers import it; loaded once, for all forks

from probe import ProbeError, cli, open_dump
from probe.launch import script
from tests.support.forked import Child, msprobe, run_forked
from tests.support.ranks import free_port

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RUNNABLE = ("README.md", "docs/guide.md")
INSTALL = ["python3 -m venv .venv", "source .venv/bin/activate", "pip install ."]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
# Measurements and counts vary with the processor and the release of torch. Names, lines, steps and ranks do not.
FIGURE = re.compile(r"(?<![\w.:])(?<!step )(?<!rank )(?<!input )(?<!output )(?<!^  )-?\d[\d,.]*(e[+-]\d+)?", re.M)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def sessions(page):
    """Each `sh` block's commands, with the `text` block that follows it, which is what the last of them prints."""
    blocks = FENCED.findall(page.read_text())
    for (language, code), (next_language, shown) in zip(blocks, [*blocks[1:], ("", "")], strict=True):
        if language == "sh":
            yield [shlex.split(line, comments=True) for line in code.splitlines()], (next_language == "text") * shown


def is_shown(printed, shown):
    """`...` stands for any text."""
    printed, shown = (" ".join(FIGURE.sub("#", text).split()) for text in (printed, shown))
    return re.fullmatch(".*".join(re.escape(part.strip()) for part in shown.split("...")), printed) is not None


def run_until_it_hangs(size, arguments, folder):
    """As torchrun would, but in forks. The job hangs once rank 0 has entered a collective of step 1."""
    place = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}

    def worker(rank, _):
        os.environ.update(place, RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
        return cli.main(arguments)

    def hangs():
        with contextlib.suppress(ProbeError):
            dump = open_dump(folder / arguments[arguments.index("-o") + 1])
            is_waiting = any(record.op.startswith("Distributed.") for record in dump.records(step=1, rank=0))
            return is_waiting and all(open_dump(file).complete for file in dump.path.glob("step0/*.h5"))
        return False

    workers = [Child(functools.partial(worker, rank), folder) for rank in range(int(size))]
    deadline = time.monotonic() + 60
    while not hangs() and time.monotonic() < deadline:
        time.sleep(0.2)
    for child in workers:
        os.kill(child.pid, signal.SIGKILL)
    endings = [child.wait() for child in workers]
    assert time.monotonic() < deadline, endings


def run(words, folder):
    """Returns what the command printed."""
    match words:
        case ["msprobe", *arguments]:
            ending = msprobe(*arguments, cwd=folder)
        case ["python", file]:
            ending = run_forked(lambda: script.run(file, [], is_module=False), folder)
        case ["torchrun", "--nproc-per-node", size, "-m", "probe", *arguments]:
            return run_until_it_hangs(size, arguments, folder)
        case _:
            assert shlex.join(words) in INSTALL  # test_packaging.py builds and installs the wheel
            return None
    assert ending.status == int(words[0] == "msprobe" and ending.out.startswith("Diverged.")), (words, ending)
    return ending.out


@pytest.fixture
def clone(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    return tmp_path


@pytest.mark.parametrize("name", RUNNABLE)
def test_the_commands_print_what_is_shown(clone, name):
    checked = 0
    for commands, shown in sessions(ROOT / name):
        printed = [run(words, clone) for words in commands][-1]
        assert not shown or is_shown(printed, shown), f"{shlex.join(commands[-1])} printed:\n{printed}"
        checked += bool(shown)
    assert checked == (ROOT / name).read_text().count("```text") > 0


def test_the_readme_installs_into_a_virtual_environment():
    """Many a system's Python refuses `pip install` outside one."""
    commands, _ = next(sessions(ROOT / "README.md"))
    assert [shlex.join(words) for words in commands[: len(INSTALL)]] == INSTALL


def test_output_is_held_to_its_words_and_places_but_not_to_its_figures():
    shown = "gelu.1.forward    step 0, rank 0\n  in train.py:26: differs by 2e-04, 737x ...\n626 compared"
    assert is_shown(shown.replace("2e-04, 737x ...", "1e-03, 1,050x that\nand more").replace("626", "9"), shown)
    for part, other in {"gelu.1": "gelu.2", "step 0": "step 1", ":26": ":27", "differs": "agrees"}.items():
        assert not is_shown(shown.replace(part, other), shown)


def test_the_demo_names_its_planted_op_and_its_own_script(clone):
    printed = run(["python", "examples/demo.py"], clone)
    assert "First suspect: Functional.gelu.1.forward" in printed
    assert "demo.py && msprobe check confirm  # set these in the script's debugger" in printed


def test_every_example_is_run():
    """The one in a folder of its own has tests/fallbacks/test_example.py."""
    commands = [words for name in RUNNABLE for block, _ in sessions(ROOT / name) for words in block]
    named = {word for words in commands for word in words if word.startswith("examples/")}
    assert named | {"examples/demo.py"} == {f"examples/{path.name}" for path in ROOT.glob("examples/*.py")}


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_the_readme_leads_to_every_page():
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= set(re.findall(r"docs/[\w-]+\.md", prose(PAGES[0])))


@each_page
def test_the_files_and_make_targets_that_are_named_exist(page):
    text, makefile = page.read_text(), (ROOT / "Makefile").read_text()
    for path in re.findall(r"\b(?:probe|tests|examples|benchmarks|tools|support_ops)/[\w/]+\.(?:py|yaml)\b", text):
        assert (ROOT / path).exists(), path
    for target in re.findall(r"(?:^|`)make ([\w-]+)", text, re.M):
        assert re.search(rf"^[\w -]*\b{target}[\w -]*:", makefile, re.M), target


def commands():
    (choice,) = (action for action in cli.make_parser()._actions if isinstance(action, argparse._SubParsersAction))
    return {parser.prog: parser for parser in choice.choices.values()}


@pytest.mark.parametrize("command", commands())
def test_the_reference_has_every_option_and_no_other(command):
    sections = re.split(r"^## ", prose(ROOT / "docs/commands.md"), flags=re.M)
    ours = [section for section in sections if f"`{command}`" in section.partition("\n")[0]]
    cells = " ".join(re.findall(r"^\| (`-.*?) \|", "".join(ours), re.M))
    options = {option for action in commands()[command]._actions for option in action.option_strings}
    assert set(re.findall(r"`(--?[\w-]+)", cells)) == options - {"-h", "--help"}


@each_page
def test_every_command_line_parses(page):
    lines = [line for _, code in FENCED.findall(page.read_text()) for line in code.splitlines()]
    for line in lines + re.findall(r"`([^`]+)`", prose(page)):
        for command in re.findall(r"(?:^|\$ |: |&& |-m )(?:ms)?probe (\w+ [^&#]+)", line):
            if "[" not in command:  # a synopsis is not a command
                words = [{"N": "1", "R": "0"}.get(word, word) for word in shlex.split(command)]
                try:
                    cli.make_parser().parse_args(words)
                except SystemExit:
                    pytest.fail(f"does not parse: {line}")


@each_page
def test_python_blocks_compile(page):
    for language, code in FENCED.findall(page.read_text()):
        if language == "python":
            compile(code, page.name, "exec")
