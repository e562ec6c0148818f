"""The time and size of a report on a long pair of dumps, and how quickly its page answers in Chromium.

python -m benchmarks.speed.report [RECORDS]
"""

import contextlib
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.speed.generated import repeat_step
from examples.train import FAULTS, FaultyDevice, Transformer, loss_on_a_batch
from probe import PrecisionDebugger, seed_all
from probe.analysis.compare import compare_runs
from probe.report.files import write_report
from probe.report.html import report_page
from tests.support.browser import start_browser

# Each is timed up to the frame that shows it.
ACTIONS = {
    "search, matching every record": "byId('search').value = 'd'; explorer.filter()",
    "open a record": "explorer.choose(explorer.sheet.length - 1)",
    "zoom": "explorer.chart.zoom(0.5)",
}
TIMED = """
const [done, start] = [arguments[0], performance.now()];
{action};
requestAnimationFrame(() => setTimeout(() => done(performance.now() - start)));
"""


def timed(label, work):
    start = time.perf_counter()
    result = work()
    print(f"{label}: {time.perf_counter() - start:.2f} s", flush=True)
    return result


def visit(page):
    with start_browser() as browser:
        start = time.perf_counter()
        browser.get(page.as_uri())
        while not browser.find_elements("css selector", "body.ready"):
            time.sleep(0.01)
        print(f"open the page: {time.perf_counter() - start:.2f} s")
        for label, action in ACTIONS.items():
            print(f"{label}: {browser.execute_async_script(TIMED.format(action=action)):.0f} ms")


def main(folder, records):
    for run, device in (("target", FaultyDevice(*FAULTS["gelu"])), ("golden", contextlib.nullcontext())):
        seed_all(0)
        model = Transformer()
        with PrecisionDebugger(dump_path=folder / f"short {run}").record(model), device:
            loss_on_a_batch(model).backward()
        repeat_step(folder / f"short {run}", folder / run, records)
    result = timed("compare", lambda: compare_runs(folder / "target", folder / "golden", with_grades=True))
    print(f"{result.coverage.compared:,} records")
    timed("write the page", lambda: report_page(result))
    page = timed("write the page and the CSV", lambda: write_report(result, folder / "out"))
    for file in sorted(page.parent.iterdir()):
        print(f"{file.suffix}: {file.stat().st_size / 1e6:.1f} MB")
    visit(page)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 100_000)
