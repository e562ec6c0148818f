"""The page, as a user meets it in a browser."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.speed.generated import repeat_step
from probe import PrecisionDebugger, compare_dumps, open_dump
from probe.analysis.compare import compare_runs
from probe.cli import main
from probe.report import html
from tests.report.runs import HOSTILE, NAN_AT, SUSPECT
from tests.store.mindstudio.conftest import theirs  # noqa: F401 - a fixture
from tests.support.browser import browser, complaints, requests  # noqa: F401 - a fixture
from tests.support.forked import msprobe

pytest.importorskip("selenium", reason="PAGES ARE NOT TESTED: selenium is not installed")
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.wait import WebDriverWait

EXAMPLES = Path(__file__).parents[2] / "examples"


class Page:
    def __init__(self, driver, path):
        self.driver, self.path = driver, path
        complaints(driver), requests(driver)
        driver.get(path.as_uri())
        self.wait(lambda: self.all("body.ready"))

    def wait(self, condition):
        WebDriverWait(self.driver, 60, 0.05).until(lambda _: condition())

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def one(self, selector):
        return self.driver.find_element("css selector", selector)

    def texts(self, selector):
        return self.driver.execute_script(
            "return [...document.querySelectorAll(arguments[0])].map((node) => node.textContent)", selector
        )

    def press(self, *keys):
        ActionChains(self.driver).send_keys(*keys).perform()

    def filter(self, word):
        next(button for button in self.all("#filters button") if word in button.text).click()

    @property
    def record(self):
        return self.one("#record h2").text

    @property
    def listed(self):
        return self.titles("#tree .leaf")

    def titles(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((node) => node.title)"
        return self.driver.execute_script(script, selector)

    def links(self, term):
        path = f"//*[@id='record']//dt[.='{term}']/following-sibling::dd[1]//button"
        return {link.text: link for link in self.driver.find_elements("xpath", path)}

    def tab_to(self, selector):
        for _ in range(40):
            if self.driver.execute_script("return document.activeElement.matches(arguments[0])", selector):
                return
            self.press(Keys.TAB)
        raise AssertionError(f"the Tab key does not reach {selector}")

    def is_in_view(self, selector):
        script = "const box = arguments[0].getBoundingClientRect(); return box.top >= 0 && box.bottom <= innerHeight"
        return self.driver.execute_script(script, self.one(selector))

    def cut_off(self):
        """The figures, and the ends of names, that are not wholly shown."""
        return self.driver.execute_script("""
            const nodes = document.querySelectorAll("#tree .figure, #tree .tail, #outcomes b, .slots td, .across span");
            const isCut = (node) => {
                const text = document.createRange(), frame = node.closest(".label, .figure, li, .card");
                text.selectNodeContents(node);
                return text.getBoundingClientRect().right > frame.getBoundingClientRect().right + 0.5;
            };
            const root = document.documentElement, cut = [...nodes].filter(isCut).map((node) => node.textContent);
            return root.scrollWidth > root.clientWidth ? ["the page", ...cut] : cut;
        """)

    def pixels(self, colour):
        """Where the chart has a colour of the page, as offsets from its centre."""
        script = """
            const canvas = document.querySelector("#chart canvas"), {width, height} = canvas;
            const copy = new OffscreenCanvas(width, height).getContext("2d");
            copy.drawImage(canvas, 0, 0);
            const data = copy.getImageData(0, 0, width, height).data;
            const wanted = [1, 3, 5].map((at) => parseInt(colour(arguments[0]).slice(at, at + 2), 16)), found = [];
            for (let i = 0; i < data.length; i += 4)
                if (wanted.every((value, n) => data[i + n] === value) && data[i + 3] === 255)
                    found.push([(i / 4) % width - width / 2, Math.floor(i / 4 / width) - height / 2]);
            return found.filter((_, n) => n % Math.ceil(found.length / 2000) === 0);
        """
        return np.array(self.driver.execute_script(script, colour)).reshape(-1, 2)

    def click_chart(self, x, y):
        canvas = self.one("#chart canvas")
        self.driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", canvas)
        ActionChains(self.driver, duration=0).move_to_element_with_offset(canvas, round(x), round(y)).click().perform()


@pytest.fixture
def visit(browser, tmp_path):  # noqa: F811
    """Runs a command with -o, or takes a result, and opens the page. Whatever is done there must raise no error."""
    path = tmp_path / "out" / "report.html"

    def visit(*arguments, result=None):
        if result is None:
            main([*arguments, "-o", str(path.parent)])
        else:
            path.parent.mkdir()
            path.write_text(html.report_page(result), encoding="utf-8")
        return Page(browser, path)

    yield visit
    assert complaints(browser) == []
    assert requests(browser) == [path.as_uri()]


def test_the_verdict_comes_first_and_then_the_suspect_with_its_evidence(visit, dump):
    page = visit("compare", dump("target"), dump("golden"))
    suspect = compare_dumps(dump("target"), dump("golden")).suspects[0]
    assert page.one("body").text.startswith(f"Diverged. The first suspect is {SUSPECT} in b.act.")
    page.one("#suspect-0 dd summary").click()
    card = page.one("#suspect-0").text
    for part in (suspect.reason[1:], suspect.source, suspect.code, suspect.command, "'none'", "float32[4, 16, 96]"):
        assert part in card
    assert re.search(r"runs\.py:\d+ in record", card)
    assert "100% at indices 40 to 47 of dimension 2" in card
    assert len(page.all("#suspect-0 canvas")) == 2
    assert "Permission is hereby granted" in page.path.read_text(encoding="utf-8")


def test_the_suspect_stands_above_the_band_and_a_click_opens_a_record(visit, dump):
    page = visit("compare", dump("target statistics"), dump("golden statistics"))
    suspect, healthy, spoilt, band = (page.pixels(colour) for colour in ("bad", "good", "warn", "band"))
    assert suspect[:, 1].max() < band[:, 1].min() < healthy[:, 1].min()
    page.click_chart(*spoilt[spoilt[:, 0].argmax()])
    assert re.search("backward|parameters_grad", page.record)
    assert "inherits an error" in page.one("#record").text
    assert page.titles('#tree [aria-selected="true"]') == [page.record]
    page.click_chart(*suspect.mean(axis=0))
    assert page.record == SUSPECT
    assert "Confirm it" in page.texts("#suspect-0 dt")
    page.one("#zoom-in").click()
    page.wait(lambda: abs(page.pixels("bad")[:, 0].mean()) < 60 < abs(suspect[:, 0].mean()))


def test_noise_lies_within_the_band(visit, dump):
    page = visit("compare", dump("bfloat16"), dump("golden statistics"))
    assert page.one("h1").text.startswith("Agrees.")
    assert len(page.pixels("good")) and not len(page.pixels("bad")) and not len(page.pixels("warn"))
    assert not page.all(".suspect, .path, #pairs, #token-map")


def test_search_and_filters_narrow_the_tree(visit, dump):
    page = visit("compare", dump("target statistics"), dump("golden statistics"))
    assert page.titles('#tree .module:has([title="forward: suspect"])') == ["b", "act"]
    before = [cell.get_attribute("title") for cell in page.all('#tree .module[title="up"] .figure')]
    assert before == ["forward: identical", "backward: inherits an error"]
    page.one("#search").send_keys("FUNCTIONAL.gelu")
    assert sorted(page.listed) == [f"Functional.gelu.{n}.{p}" for n in range(3) for p in ("backward", "forward")]
    page.one("#phase").send_keys("forward")
    assert page.listed == [f"Functional.gelu.{n}.forward" for n in range(3)]
    page.filter("identical")
    assert page.listed == ["Functional.gelu.0.forward"]
    page.one("#search").send_keys(" nothing")
    assert page.listed == [] and page.one("#matches").text.startswith("0 of")
    assert page.one("#record").text.startswith("No record matches")
    page.one(".locate").click()
    page.wait(lambda: SUSPECT in page.listed)
    assert page.record == SUSPECT and not page.all('#filters [aria-pressed="true"]')


def test_all_of_it_works_by_keyboard(visit, dump):
    page = visit("compare", dump("target statistics"), dump("golden statistics"))
    page.tab_to("#chart")
    page.press(Keys.RIGHT)
    assert page.record == "Module.b.act.GELU.forward.0"
    page.press(Keys.HOME)
    assert page.record == "Functional.layer_norm.0.forward"
    page.press("n")
    assert page.record == SUSPECT
    page.press("/", "c.down", Keys.ENTER)
    assert page.record == "Module.c.down.Linear.forward.0"
    page.press(Keys.END)
    assert page.record == "Functional.linear.5.backward"
    page.press(Keys.LEFT, Keys.LEFT)
    assert page.listed == []
    page.press(Keys.RIGHT)
    assert page.record in page.listed
    page.press("n", "p")
    page.wait(lambda: page.record == SUSPECT)
    page.tab_to("#record .link")
    page.press(Keys.ENTER)
    assert page.record == "Functional.linear.2.forward"
    page.press(Keys.TAB, Keys.ENTER)
    assert page.record == "Functional.layer_norm.1.forward"
    page.tab_to(".path button")
    page.press(Keys.END, Keys.ENTER)
    page.wait(lambda: page.record == "Tensor.mean.0.forward")


def test_the_heat_map_picks_a_step_and_rank_and_both_sides_list_what_is_unmatched(visit, dump):
    page = visit("compare", dump("target of many"), dump("golden of many"))
    cells = {cell.get_attribute("aria-label").split(":")[0]: cell for cell in page.all("#heat-map button")}
    assert len(cells) == 6
    assert [place for place, cell in cells.items() if cell.text == "◆"] == ["step 1, rank 1", "step 2, rank 1"]
    assert page.one("#place").text == "step 1, rank 1"
    cells["step 1, rank 0"].click()
    page.wait(lambda: page.one("#place").text == "step 1, rank 0")
    assert not len(page.pixels("bad"))
    page.press(Keys.LEFT, Keys.ENTER)
    page.wait(lambda: page.one("#place").text == "step 0, rank 0")
    page.filter("golden only")
    assert page.listed == ["Tensor.clone.0.forward", "Tensor.clone.0.backward"]
    page.filter("target only")
    assert "Tensor.contiguous.0.forward" in page.listed
    page.one(".locate").click()
    page.wait(lambda: (page.one("#place").text, page.record) == ("step 1, rank 1", SUSPECT))
    for key, place in (("n", "step 2, rank 1"), ("n", "step 2, rank 1"), ("p", "step 1, rank 1")):
        page.press(key)
        page.wait(lambda place=place: (page.one("#place").text, page.record) == (place, SUSPECT))
    page.one("#search").send_keys("c.up")
    cells["step 2, rank 1"].click()
    page.wait(lambda: page.one("#place").text == "step 2, rank 1")
    assert page.record in page.listed


def test_a_sharded_job_opens_at_the_rank_of_its_fault(visit, sharded):
    page = visit("compare", sharded["gelu"], sharded["single"])
    assert (page.one("#place").text, page.record) == ("step 0, rank 1", SUSPECT)
    assert [cell.text == "◆" for cell in page.all("#heat-map button")] == [False, True]
    assert len(page.all("#suspect-0 canvas")) == 2
    assert page.one("#suspect-0 .path li:last-child .tag").text == "loss"
    assert any(name.startswith("Distributed.all_reduce") for name in page.texts(".path code"))


def test_the_outcomes_come_first_and_say_how_sure_they_are(visit, dump):
    page = visit("compare", dump("trained after a fault"), dump("trained statistics"))
    outcomes = compare_dumps(dump("trained after a fault"), dump("trained statistics")).details["outcomes"]
    errors = [f"{outcomes[kind]['error']:.1e}" for kind in ("output", "loss", "gradients", "update")]
    assert page.texts("#outcomes b") == [f"≈ {errors[0]}", errors[1], f"≈ {errors[2]}", f"≈ {errors[3]}"]
    assert "made from statistics" in page.one("#basis").text
    assert page.one("#outcomes").location["y"] < page.one("#suspect-0").location["y"]

    page = visit("compare", dump("trained after a fault"), dump("trained"))
    assert "exact" in page.one("#outcomes li").text and "statistics" not in page.one("#basis").text
    assert "replay confirms it" in page.one(".reason").text and "Confirm it" not in page.one("#suspect-0").text


def test_the_count_of_spoilt_records_is_that_of_the_filters_and_later_steps_inherit(visit, dump):
    page = visit("compare", dump("trained after a fault"), dump("trained"))
    counts = re.search(r"reaches (\d+) records of step 0, and (\d+) of later", page.one(".reason").text).groups()
    assert f"▲inherits an error {counts[0]}" in page.texts("#filters button") and not page.one("#follows").text
    page.all("#heat-map button")[1].click()
    page.wait(lambda: "after the fault of step 0" in page.one("#follows").text)
    assert f"▲inherits an error {counts[1]}" in page.texts("#filters button")
    assert "beyond rounding" not in page.one("#filters").text


def test_the_path_leads_to_the_loss_and_records_link_to_each_other(visit, dump):
    page = visit("compare", dump("target statistics"), dump("golden statistics"))
    by_the_residuals = ["Functional.linear.3", "Tensor.add.1", "Tensor.add.2", "Tensor.square.0", "Tensor.mean.0"]
    assert page.texts(".path code") == [SUSPECT, *(f"{call}.forward" for call in by_the_residuals)]
    assert list(page.links("Came from")) == ["Functional.linear.2.forward"]
    page.links("Goes to")["Module.b.down.Linear.forward.0"].click()
    assert list(page.links("Came from")) == [SUSPECT, "Functional.linear.3.forward"]
    assert list(page.links("Goes to")) == ["Tensor.add.1.forward"]
    page.links("Goes to")["Tensor.add.1.forward"].click()
    page.links("Same call")["Tensor.add.1.backward"].click()
    assert set(page.links("Came from")) == {"Tensor.add.2.backward", "Functional.layer_norm.2.backward"}  # their sum
    assert not page.all("#record > p .tag")
    page.all(".path button")[-1].click()
    page.wait(lambda: page.record == "Tensor.mean.0.forward")
    assert page.one("#record > p .tag").text == page.one("#tree .tag").text == "loss"


def test_the_path_of_a_backward_suspect_leads_to_the_update(visit, dump):
    page = visit("compare", dump("backward"), dump("trained statistics"))
    *stops, last = page.texts(".path code")
    assert stops == [
        "Functional.gelu.1.backward",
        "Functional.linear.2.backward",
        "Module.b.up.Linear.parameters_grad.0",
    ]
    assert last.startswith("Optimizer.SGD") and "Path to the update" in page.texts("#suspect-0 dt")
    assert "gradients of parameters in 5 records" in page.one("#suspect-0").text  # b.up, b.norm and three in a


def test_without_records_of_ops_the_path_goes_by_modules(visit, dump):
    page = visit("compare", dump("modules target"), dump("modules golden"))
    stops = page.texts("#suspect-0 .path code")
    assert (stops[0], stops[-1]) == ("Module.b.act.GELU.forward.0", "Module.Sequential.forward.0")
    assert "Module.b.Block.forward.0" in stops


def test_a_nan_is_shown_as_one(visit, dump):
    page = visit("compare", dump("nan"), dump("trained"))
    assert page.texts("#outcomes b") == ["NaN or Inf"] * 4
    assert page.one("#suspect-0 .reading").text == f"At {list(NAN_AT)}: NaN or Inf"
    assert "absolute error" not in page.one("#suspect-0").text


def test_modules_are_ranked_and_open_their_own_record(visit, dump):
    page = visit("compare", dump("deep target"), dump("deep golden"))
    layer = "a_rather_long_name_of_layer_1"
    assert page.texts("#ranking button")[0] == f"{layer}.act"
    page.one("#ranking button").click()
    page.wait(lambda: page.record == f"Module.{layer}.act.GELU.forward.0")
    page.one('#tree .module[title="up"]').click()
    assert page.record == f"Module.{layer}.up.Linear.forward.0"
    page.one("#search").send_keys(layer)
    assert page.titles('#tree .module[aria-level="1"]') == [layer]
    inside = [record for record in open_dump(dump("deep target")).records() if record.module.split(".")[0] == layer]
    assert page.one("#matches").text.startswith(f"{len(inside)} of")
    folded = page.one(".path").text
    page.one(".unfold").click()
    assert "Tensor.add.6.forward" not in folded and "Tensor.add.6.forward" in page.one(".path").text


@pytest.fixture
def small_and_dark(browser):  # noqa: F811
    screen = {"width": 800, "height": 600, "deviceScaleFactor": 1, "mobile": False}
    dark = [{"name": "prefers-color-scheme", "value": "dark"}]
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": dark})
    yield
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": []})


def test_at_800_by_600_nothing_is_cut_off_and_the_open_record_is_in_view(visit, dump, small_and_dark):
    page = visit("compare", dump("deep target"), dump("deep golden"))
    page.press("/", "layer_1.up", Keys.ENTER)
    assert sorted(page.texts("#tree .leaf .tail")[:3]) == [".backward.0", ".forward.0", ".parameters_grad.0"]
    page.press(Keys.DOWN)
    assert page.is_in_view("#record h2") and page.is_in_view("#tree .cursor") and page.cut_off() == []
    page.driver.execute_script("scrollTo(0, 0); document.activeElement.blur()")
    page.press("p")
    page.wait(lambda: page.is_in_view("#record h2"))
    page.driver.execute_script("document.querySelector('#tree .figure').append('0000000')")
    assert len(page.cut_off()) == 1


def test_the_map_of_the_error_has_axes_and_keys_and_follows_the_dark(visit, dump, small_and_dark):
    page = visit("compare", dump("target"), dump("golden"))
    assert page.texts(".tile-map .down span") == [f"[{n}, 0, :]" for n in range(4)]
    assert page.texts(".tile-map .across span") == [str(n) for n in range(0, 96, 16)]
    assert int(re.search(r", (\d+)\]", page.one(".reading").text)[1]) in range(40, 48)
    page.tab_to(".tile-map .area")
    page.press(Keys.HOME, Keys.RIGHT)
    assert page.one(".reading").text.endswith(", 1]: 0")
    assert page.one(".tile-map canvas").value_of_css_property("background-color") == "rgba(0, 0, 0, 0)"
    assert page.cut_off() == []


def test_a_scalar_gets_no_map(visit, tmp_path):
    for run, factor in (("target", 2.0), ("golden", 3.0)):
        with PrecisionDebugger(dump_path=tmp_path / run, task="tensor").record(torch.nn.Identity()):
            torch.ones(4).sum() * factor
    page = visit("compare", str(tmp_path / "target"), str(tmp_path / "golden"))
    assert "it is 8 against 12" in page.one(".reason").text and not page.all("#suspect-0 canvas")


def example(folder, name, *arguments):
    script, *options = arguments
    task = ["--task", "tokens"] if script == "serve.py" else []
    assert msprobe("dump", "-o", name, *task, str(EXAMPLES / script), *options, cwd=folder).status == 0
    return str(folder / name)


def test_a_ports_two_trees_stand_side_by_side(visit, tmp_path, small_and_dark):
    port, reference = example(tmp_path, "port", "port.py", "--port", "--bug"), example(tmp_path, "ref", "port.py")
    page = visit("compare", port, reference)
    cells = page.driver.execute_script(
        "return [...byId('pairs').tBodies[0].rows].map((row) => [0, 2].map((n) => "
        "row.cells[n].querySelector('code')?.textContent ?? null))"
    )
    for row in (["blocks.1.up", "layers.1.linear1"], ["blocks.1.q", None], [None, "layers.1.self_attn"]):
        assert row in cells
    for side, run in enumerate((port, reference)):
        paths = {record.module or "(the model)" for record in open_dump(run).records() if record.kind == "module"}
        assert sorted(row[side] for row in cells if row[side]) == sorted(paths)
    blamed = page.one("#pairs tr:has(b.bad)")
    assert blamed.text.startswith("blocks.1 ") and "●" not in blamed.text  # its input agrees, but not its output
    assert page.one(".path .tag").text == "output" and page.cut_off() == []
    page.tab_to("#pairs button")
    page.press(Keys.DOWN, Keys.ENTER)
    page.wait(lambda: page.record == "Module.table.Embedding.forward.0")


def test_tokens_get_a_map_of_layer_by_position(visit, tmp_path, small_and_dark):
    trainer = example(tmp_path, "trainer", "serve.py", "trainer")
    page = visit("compare", example(tmp_path, "server", "serve.py", "server", "--fault"), trainer)

    def reading():
        place, error = page.one(".reading").text.split(": ")
        return place, float(error) > 1e-3

    assert reading() == ("◆ in layers.1, position 12", True)
    page.tab_to("#token-map .area")
    page.press(Keys.LEFT)
    assert reading() == ("◆ in layers.1, position 11", False)
    page.press(Keys.END, Keys.UP)
    assert reading() == ("layers.0, position 15", False) and page.cut_off() == []
    page = visit("compare", example(tmp_path, "healthy", "serve.py", "server"), trainer)
    assert not reading()[1] and "◆" not in page.one("#token-map").text


def test_a_loss_scale_is_no_error_on_the_page(visit, dump):
    page = visit("compare", dump("scaled"), dump("golden"))
    assert page.one("h1").text.startswith("Agrees.")
    assert len(page.pixels("good")) and not len(page.pixels("bad")) and not len(page.pixels("warn"))


def test_check_shows_the_output_beside_float64(visit, dump):
    page = visit("check", dump("target"))
    card = page.one("#suspect-0").text
    assert page.record == SUSPECT and "float64" in page.one("#suspect-0 figcaption").text
    assert "100% at indices 40 to 47 of dimension 2" in card


def test_overflow_check_shows_where_the_infinities_go(visit, dump):
    page = visit("overflow_check", dump("overflow"))
    assert page.record == "Tensor.mul.0.forward"
    assert page.one("#suspect-0 .reading").text.endswith("]: NaN or Inf")
    assert page.texts(".path code") == ["Tensor.mul.0.forward", "Tensor.square.0.forward", "Tensor.mean.0.forward"]
    assert page.pixels("warn")[:, 1].max() < page.pixels("band")[:, 1].min()


def test_the_peers_statistics_are_shown_as_lower_bounds(visit, theirs):  # noqa: F811
    page = visit("compare", str(theirs("gelu")), str(theirs("healthy")))
    assert page.record.startswith("Functional.gelu.") and "≥" in page.one("#suspect-0 table").text
    assert "weak evidence" in page.one("header").text


def test_hostile_names_stay_text(visit, dump):
    page = visit("compare", dump("=hostile target"), dump("hostile golden"))
    assert HOSTILE[1] in page.one("h1").text
    for name in (HOSTILE[0], HOSTILE[4], "\\x1b[2J"):
        page.driver.execute_script("byId('search').value = arguments[0]", name)
        page.one("#search").send_keys(" gelu", Keys.ENTER)
        assert name in page.one("#record").text
    assert page.driver.execute_script("return window.hacked") is None
    assert not page.all("img") and len(page.all("script:not([type])")) == 2
    assert not re.search("[\x1b\x07\u202e]", page.path.read_text(encoding="utf-8"))


@pytest.mark.slow
def test_a_hundred_thousand_records_fit_a_small_file_and_a_small_document(visit, dump, tmp_path):
    long = repeat_step(Path(dump("golden statistics")), tmp_path / "long", 100_000)
    result = compare_runs(long, long, with_grades=True)
    page, total = visit(result=result), result.coverage.compared
    assert total >= 100_000 and page.one("#matches").text == f"{total:,} records"
    assert page.path.stat().st_size < 5e6
    page.one("#search").send_keys("d", Keys.ENTER)  # is in the name of every record
    page.press(Keys.END)
    assert page.one("#matches").text == f"{total:,} records" and page.record == page.listed[-1]
    assert len(page.all("*")) < 1000


def test_a_page_says_what_it_left_out_and_keeps_the_suspects(visit, dump, monkeypatch):
    for name, limit in {
        "_FILES": 4,
        "_RECORDS_IN_FULL": 40,
        "_RECORDS_SHARED": 30,
        "_RECORDS_WITH_STATISTICS": 8,
    }.items():
        monkeypatch.setattr(html, name, limit)
    page = visit("compare", dump("target of many"), dump("golden of many"))
    assert page.record == SUSPECT and "norm" in page.one("#record").text
    page.all(".path button")[-1].click()
    page.wait(lambda: page.record == "Tensor.mean.0.forward")
    assert "2 less grave files did not fit" in page.one("body").text
    assert re.search(r"holds [34]\d of this file's \d+ records", page.one("#thinned").text)
    page.one("#chart").send_keys(Keys.HOME, Keys.RIGHT)
    assert "statistics of this record were left out" in page.one("#record").text
