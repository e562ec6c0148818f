"""The page of `msprobe anomalies`, in Chromium at 800 by 600."""

import json
import math
import re

import pytest
import torch
from torch import nn

from probe.cli import main
from tests.monitor.models import batch, mlp
from tests.monitor.outputs import ALERT, monitor
from tests.monitor.test_command import program
from tests.support.browser import browser, complaints, requests  # noqa: F401

pytest.importorskip("selenium", reason="PAGES ARE NOT TESTED: selenium is not installed")
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.ui import Select, WebDriverWait

LAYERS = [f"model.language_model.decoder.layers.{n}.Self_Attention.linear_qkv.output.0" for n in range(40)]


class Page:
    def __init__(self, driver, folder, *options):
        assert main(["anomalies", str(folder), "--html", *options]) == 0
        self.driver, self.run = driver, driver.execute_script
        driver.get((folder / "anomalies.html").as_uri())
        WebDriverWait(driver, 30).until(lambda _: self.all("#steps span") and self.text("#pointed"))

    def one(self, selector):
        return self.driver.find_element("css selector", selector)

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def text(self, selector):
        return " ".join(self.one(selector).get_attribute("textContent").split())

    def press(self, *keys):
        ActionChains(self.driver).send_keys(*keys).perform()

    def pixels(self, row):
        script = """const cells = byId('cells'), copy = new OffscreenCanvas(cells.width, 1).getContext('2d');
            copy.drawImage(cells, 0, -arguments[0]);
            return [...copy.getImageData(0, 0, cells.width, 1).data]"""
        data = self.run(script, row)
        return [data[at : at + 4] for at in range(0, len(data), 4)]

    def coloured(self, row):
        return [column for column, pixel in enumerate(self.pixels(row)) if pixel[3] > 60]

    def hover(self, row, share):
        """`share` is of the map's width."""
        script = """const [row, share] = arguments, box = byId('cells').getBoundingClientRect();
            const clientY = box.top + box.height * (row + 0.5) / byId('cells').height;
            const event = Object.defineProperty(new MouseEvent('mousemove', {clientY}), 'clientX',
                {value: box.left + box.width * share});
            byId('cells').dispatchEvent(event)"""
        self.run(script, row, share)
        return self.text("#pointed")

    def is_on_screen(self, selector):
        script = """const box = arguments[0].getBoundingClientRect(), page = document.documentElement;
            return box.height > 0 && box.top > -1
                && box.bottom < page.clientHeight + 1 && box.right <= page.clientWidth"""
        return self.run(script, self.one(selector))


@pytest.fixture
def show(browser):  # noqa: F811
    size = {"width": 800, "height": 600, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    yield lambda folder, *options: Page(browser, folder, *options)
    assert (complaints(browser), len(requests(browser))) == ([], 1)


def write(folder, norm, steps, names=LAYERS[:1], ranks=1):
    """Statistics with the norms `norm(step, row, rank)`."""
    for rank in range(ranks):
        lines = [
            f"-1,{step},{name},forward,{norm(step, row, rank)}" for step in steps for row, name in enumerate(names)
        ]
        (folder / f"rank_{rank}").mkdir()
        (folder / f"rank_{rank}/module_step0-9999.csv").write_text(
            "\n".join(["vpp_stage,step,module_name,scope,norm", *lines, ""])
        )
    return folder


def test_a_monitored_run_with_a_name_that_looks_like_markup(tmp_path, show):
    name = "<img src=x onerror=alert(1)></script>"
    model = nn.ModuleDict({name: mlp()[0]})
    with monitor(tmp_path, "module", alert=ALERT, format="hdf5").start(model) as watching:
        for step in range(600):
            with torch.no_grad():
                model[name](batch(step) * {301: 100, 500: torch.nan}.get(step, 1))
            watching.step()
    page = show(tmp_path)
    assert page.one("#chart canvas").size["width"] > 500
    assert page.text("#chosen") == f"{name}.input.0 (activation)" and "of 2 steps" in page.text("#thinning")
    (red, green, _, opacity), usual, broken = (page.pixels(0)[step // 2] for step in (301, 100, 500))
    assert red > 2 * green and opacity > 240 and usual[3] < 40 and broken[3] == 255 and broken[0] < 60
    page.all("#anomalies tbody tr")[1].click()
    assert page.text("#chosen") == f"{name}.output.0 (activation)"


@pytest.mark.parametrize("factor", [1, 4, 100, 0], ids=["healthy", "too small for a rule", "reported", "gone"])
def test_a_lasting_fault_is_coloured_and_the_steps_before_it_are_not(tmp_path, show, factor):
    page = show(write(tmp_path, lambda step, *_: (5 + step % 2) * (factor if step >= 15 else 1), range(50)))
    assert page.coloured(0) == ([] if factor == 1 else list(range(15, 50)))


def test_a_fault_in_the_second_step_is_not_taken_for_usual(tmp_path, show):
    page = show(write(tmp_path, lambda step, *_: 1e6 if step else 1, range(8)))
    assert page.coloured(0) == list(range(1, 8))


def test_drift_shows_only_against_the_first_steps(tmp_path, show):
    page = show(write(tmp_path, lambda step, *_: 1.03**step, range(200)))
    assert page.coloured(0) == []
    Select(page.one("#reference")).select_by_value("first")
    assert set(range(60, 200)) <= set(page.coloured(0)) <= set(range(20, 200))


def test_a_column_names_its_steps_and_the_rank_that_stands_out(tmp_path, show):
    def norm(step, _, rank):  # the other rank's shard is larger than the spike
        return 1000 if rank == 0 else {1237: 200, 1500: math.nan, 1600: math.inf}.get(step, 2)

    page = show(write(tmp_path, norm, range(2000), ranks=2))
    said = {step: page.hover(0, (step + 0.5) / 2000).partition(", ")[2] for step in (0, 1237, 1500, 1600)}
    assert said == {
        0: "steps 0\N{EN DASH}3, rank 0: largest norm 1000, with no earlier norm above 0 to compare",
        1237: "steps 1236\N{EN DASH}1239, rank 1: largest norm 200, 100x its usual 2",
        1500: "steps 1500\N{EN DASH}1503, rank 1: largest norm NaN, against its usual 2",
        1600: "steps 1600\N{EN DASH}1603, rank 1: largest norm Inf, against its usual 2",
    }
    Select(page.one("#rank")).select_by_visible_text("0")
    assert page.coloured(0) == []


@pytest.mark.parametrize("steps", [range(1), range(4), [*range(10), *range(100, 400, 25)]], ids=len)
def test_step_labels_are_whole_and_stand_at_their_columns(tmp_path, show, steps):
    page = show(write(tmp_path, lambda *_: 1, steps))
    cells = page.one("#cells").rect
    for label in page.all("#steps span"):
        share = (label.rect["x"] + label.rect["width"] / 2 - cells["x"]) / cells["width"]
        assert int(label.get_attribute("textContent")) == steps[int(share * len(steps))]
    ticks = page.run(
        """const drawn = [];
        CanvasRenderingContext2D.prototype.fillText = function (text) {
            if (this.textAlign === 'center') drawn.push(text);
        };
        byId('frame').dispatchEvent(new KeyboardEvent('keydown', {key: 'Home'}));
        return drawn"""
    )
    assert ticks and all(re.fullmatch(r"\d+", tick) for tick in ticks), ticks


@pytest.fixture
def many(tmp_path, show):
    def norm(step, row, rank):
        return 1.2345e-5 * (row + 1) * (1e3 if step >= 12 and row >= 30 and rank >= 5 else 1)

    return show(write(tmp_path, norm, range(25), LAYERS, ranks=9))


def test_the_keyboard_reaches_every_cell_with_the_chart_in_sight(many):
    many.press(Keys.TAB, Keys.TAB, Keys.ENTER)
    assert many.text("#pointed").startswith(f"{LAYERS[30]}, step 12, rank 5: norm 0.3827, 1,000x its usual 3.827e-04")
    assert many.text("#anomalies td:last-child").endswith("norm is 0.3827, 1,000x its average 0.0003827")
    for keys, row, step in [
        ([Keys.UP, Keys.LEFT], 29, 11),
        ([Keys.END, Keys.RIGHT, *[Keys.PAGE_DOWN] * 9], 39, 24),
        ([Keys.HOME, *[Keys.PAGE_UP] * 9, Keys.DOWN, Keys.RIGHT], 1, 1),
    ]:
        many.press(*keys)
        assert many.text("#pointed").startswith(f"{LAYERS[row]}, step {step},") and LAYERS[row] in many.text("#chosen")
        assert f"step {step}rank 0" in many.text("#chart div:not([hidden]) > .uplot .u-legend")
        assert all(map(many.is_on_screen, ("#chart", "#cursor", "#pointed", "#key")))
        frame, cursor = many.one("#frame").rect, many.one("#cursor").rect
        assert frame["y"] + 17 <= cursor["y"] <= frame["y"] + frame["height"] - cursor["height"]


def test_a_click_on_a_low_row_keeps_the_chart_in_sight_and_nothing_is_cut_off(many):
    many.run("scrollTo(0, 1e6); byId('frame').scrollTop = 1e6")
    assert not many.is_on_screen("#chart")
    many.all("#names div")[-1].click()
    assert LAYERS[-1] in many.text("#chosen") and many.is_on_screen("#chart")
    cut = """const page = document.documentElement;
        return [page, ...document.querySelectorAll('.card, td, #pointed, #frame, #names div')].filter((one) =>
            one.scrollWidth > one.clientWidth + 1
            || (one.matches('#names div') && one.scrollHeight > one.clientHeight + 2)
        ).map((one) => one.outerHTML.slice(0, 80))"""
    assert many.run(cut) == []


def test_the_filter_ignores_case_and_says_when_nothing_matches(many):
    many.one("#filter").send_keys("LAYERS.7.self_")
    assert [name.text for name in many.all("#names div")] == [LAYERS[7]] and LAYERS[7] in many.text("#chosen")
    assert not many.one("#no-match").is_displayed()
    many.one("#filter").send_keys("x")
    assert many.one("#no-match").text == 'No name here contains "LAYERS.7.self_x".'
    many.all("#anomalies tbody tr")[0].click()
    assert len(many.all("#names div")) == len(LAYERS) and not many.one("#no-match").is_displayed()


def test_two_runs_and_the_command_that_is_copied(tmp_path, show):
    program(tmp_path, 22)
    program(tmp_path, 22, spike_at=20)
    page = show(tmp_path)
    assert page.text("h1") == "First anomaly: step 42 (step 20 of run 2), rank 0, the model's input.0 (forward)"
    assert page.text("#pointed").startswith("the model's input.0, step 42 (step 20 of run 2): norm")
    assert "step 3 (run 1)" in page.hover(0, 3.5 / 44)
    line, cells = page.one("#run-starts div").rect, page.one("#cells").rect
    assert line["x"] == pytest.approx(cells["x"] + cells["width"] / 2, abs=2)
    assert [option.text for option in page.all("#scope option")] == [
        "activation (forward)",
        "activation's gradient (backward)",
    ]
    page.one("#copy").send_keys(Keys.ENTER)
    WebDriverWait(page.driver, 30).until(lambda _: page.text("#copy") == "Copied")
    page.one("#filter").send_keys(Keys.CONTROL, "v")
    assert page.one("#filter").get_attribute("value") == "msprobe dump --step 19-20 --rank 0 SCRIPT"


def test_a_table_with_every_column_fits(tmp_path, show):
    write(tmp_path, lambda *_: 1, range(123_450, 123_460))
    (tmp_path / "rank_0/runs.jsonl").write_text('{"first_step": 123455, "earlier_end": 123460, "offset": 0}\n')
    entry = dict.fromkeys(("micro_step", "pp_stage", "vpp_stage", "call_id"), 12) | {"rank": 0, "step": 123_456}
    entry |= {"tag_name": f"{LAYERS[0]}/rank0/actv_grad", "group_mates": [0]}
    entry["message"] = "AnomalyTurbulence: norm is 1.234e-05, 1,000x its average 1.234e-08"
    (tmp_path / "anomaly.json").write_text(json.dumps({"": entry}))
    page = show(tmp_path)
    table, card = page.one("#anomalies").rect, page.one(".card").rect
    assert len(page.all("#anomalies th")) == 10 and table["x"] + table["width"] < card["x"] + card["width"]
    figures = [word for word in page.all("#anomalies .word") if re.search(r"\d", word.text)]
    assert len(figures) > 8 and max(word.rect["height"] for word in figures) < 25  # each is on one line
