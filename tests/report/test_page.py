"""The page, as a user meets it in a browser."""

import re
from pathlib import Path

import numpy as np
import pytest

from benchmarks.speed.generated import repeat_step
from probe import compare_dumps
from probe.analysis.compare import compare_runs
from probe.cli import main
from probe.report import html
from tests.report.runs import HOSTILE, SUSPECT
from tests.store.mindstudio.conftest import theirs  # noqa: F401 - a fixture
from tests.support.browser import browser, complaints, requests  # noqa: F401 - a fixture

pytest.importorskip("selenium", reason="PAGES ARE NOT TESTED: selenium is not installed")
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.wait import WebDriverWait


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
        return self.texts("#tree .leaf .label")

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
    assert page.texts('#tree [aria-selected="true"] .label') == [page.record]
    page.click_chart(*suspect.mean(axis=0))
    assert page.record == SUSPECT
    page.one("#zoom-in").click()
    page.wait(lambda: abs(page.pixels("bad")[:, 0].mean()) < 60 < abs(suspect[:, 0].mean()))


def test_noise_lies_within_the_band(visit, dump):
    page = visit("compare", dump("bfloat16"), dump("golden statistics"))
    assert page.one("h1").text.startswith("Agrees.")
    assert len(page.pixels("good")) and not len(page.pixels("bad")) and not len(page.pixels("warn"))
    assert not page.all(".suspect")


def test_search_and_filters_narrow_the_tree(visit, dump):
    page = visit("compare", dump("target statistics"), dump("golden statistics"))
    modules = dict(zip(page.texts("#tree .module .label"), page.texts("#tree .module .status"), strict=True))
    assert [label.split()[0] for label, status in modules.items() if status == "suspect"] == ["b", "act"]
    page.one("#search").send_keys("FUNCTIONAL.gelu")
    assert sorted(page.listed) == [f"Functional.gelu.{n}.{p}" for n in range(3) for p in ("backward", "forward")]
    page.one("#phase").send_keys("forward")
    assert page.listed == [f"Functional.gelu.{n}.forward" for n in range(3)]
    page.filter("identical")
    assert page.listed == ["Functional.gelu.0.forward"]
    page.one("#search").send_keys(" nothing")
    assert page.listed == [] and page.one("#matches").text.startswith("0 of")


def test_all_of_it_works_by_keyboard(visit, dump):
    page = visit("compare", dump("target statistics"), dump("golden statistics"))
    for _ in range(12):
        if page.driver.switch_to.active_element.get_attribute("id") != "chart":
            page.press(Keys.TAB)
    page.press(Keys.RIGHT)
    assert page.record == "Module.b.act.GELU.forward.0"
    page.press(Keys.HOME)
    assert page.record == "Functional.layer_norm.0.forward"
    page.press("n")
    assert page.record == SUSPECT
    page.press("/", "c.down", Keys.ENTER)
    assert page.record == "Functional.linear.5.forward"
    page.press(Keys.DOWN)
    assert page.record == "Module.c.down.Linear.forward.0"
    page.press(Keys.LEFT, Keys.LEFT)
    assert page.listed == []
    page.press(Keys.RIGHT)
    assert page.record in page.listed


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


def test_a_sharded_job_opens_at_the_rank_of_its_fault(visit, sharded):
    page = visit("compare", sharded["gelu"], sharded["single"])
    assert (page.one("#place").text, page.record) == ("step 0, rank 1", SUSPECT)
    assert [cell.text == "◆" for cell in page.all("#heat-map button")] == [False, True]
    assert len(page.all("#suspect-0 canvas")) == 2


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
    assert "black is NaN or Inf" in page.one("#suspect-0").text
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
    assert "2 less grave files did not fit" in page.one("body").text
    assert re.search(r"holds [34]\d of this file's \d+ records", page.one("#thinned").text)
    page.one("#chart").send_keys(Keys.HOME, Keys.RIGHT)
    assert "statistics of this record were left out" in page.one("#record").text
