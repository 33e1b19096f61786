"""The pages, opened from disk in headless Chromium."""

import shutil
import socket
from dataclasses import dataclass, field
from typing import Any

import pytest
from markupsafe import Markup

from genbench.core.store import RunFolder
from genbench.report import pages
from genbench.report.blocks import Sentence
from genbench.studies.suite.plan import Workload
from tests.studies.made import HOSTILE, ODD, history, suite_folder

WIDTHS = "Promise.all([...document.images].map(image => image.decode().then(() => image.naturalWidth)))"
CHROMIUMS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
PLAY = """async video => {
    video.loop = false;
    const ended = new Promise(done => video.onended = done);
    await video.play();
    await ended;
    return [video.videoWidth, video.videoHeight, video.getVideoPlaybackQuality().totalVideoFrames > 1];
}"""


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := next(filter(None, map(shutil.which, CHROMIUMS)), None)):
        pytest.skip("there is no Chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@dataclass
class Visit:
    page: Any
    errors: list = field(default_factory=list)
    requests: list = field(default_factory=list)

    @property
    def text(self):
        return self.page.locator("body").inner_text()

    def fits(self, width):
        self.page.set_viewport_size({"width": width, "height": 800})
        return self.page.evaluate("document.documentElement.scrollWidth") == width

    @property
    def faults(self):
        return self.errors + [url for url in self.requests if not url.startswith(("file:", "data:"))]


@pytest.fixture
def visit(browser):
    """A request for anything but a file is recorded and stopped."""
    context = browser.new_context()
    context.route(lambda url: not url.startswith("file:"), lambda route: route.abort())

    def open_page(path):
        found = Visit(context.new_page())
        found.page.on("console", lambda said: said.type == "error" and found.errors.append(said.text))
        found.page.on("pageerror", lambda error: found.errors.append(str(error)))
        found.page.on("request", lambda request: found.requests.append(request.url))
        found.page.goto(path.as_uri())
        return found

    yield open_page
    context.close()


@pytest.fixture
def own_prompts(tmp_path):
    (tmp_path / "prompts.txt").write_text(f"{HOSTILE}\na river\n")
    return "--prompts", "prompts.txt", "--samples", 2


def test_a_video_runs_page_plays_its_videos_and_shows_a_script_as_text(double, own_prompts, visit):
    folder = double("video", *own_prompts).folder
    found = visit(folder / "report.html")
    assert HOSTILE in found.page.locator("figcaption", has_text="a fox").inner_text()
    assert (found.page.locator("script, img").count(), found.page.title()) == (0, f"{folder.name}: pass")
    played = found.page.evaluate(f"Promise.all([...document.querySelectorAll('video')].map({PLAY}))")
    assert played == [[64, 48, True]] * 2
    assert all(words in found.text for words in ("PASS", "Mean latency", "Fidelity", "random weights"))
    assert (found.faults, "MLPerf's definition" in found.text, found.fits(375)) == ([], False, True)


def test_an_image_runs_page_shows_its_images_and_so_does_the_page_across_models(
    double, own_prompts, visit, tmp_path
):
    folder = double("image", *own_prompts, "--scenario", "offline").folder
    found = visit(folder / "report.html")
    found.page.locator("img").last.scroll_into_view_if_needed()
    assert found.page.evaluate(WIDTHS) == [64] * 2
    assert (HOSTILE in found.text, "Mean latency" in found.text, found.faults) == (True, False, [])

    other = shutil.copytree(folder, tmp_path / "other")
    assert double("compare", folder, other, "--across", "models", "--output", "one.html").code == 0
    shown = visit(tmp_path / "one.html")
    shown.page.locator("img").last.scroll_into_view_if_needed()
    assert shown.page.evaluate(WIDTHS) == [64] * (2 * 2)  # samples, runs
    files = [url for url in shown.requests if url.startswith("file:")]
    assert (HOSTILE in shown.text, shown.faults, files) == (True, [], [(tmp_path / "one.html").as_uri()])
    assert shown.fits(400)


def test_the_worst_transcript_comes_first_with_its_errors_marked(double, visit):
    ended = double("speech", "--samples", 4, fault="cut", fault_from=3)
    found, cut = visit(ended.folder / "report.html"), RunFolder(ended.folder).lines()[-1]
    lines, missed = found.page.locator(".gallery figure"), ended.result["accuracy"]["scores"]["errors"]
    assert lines.first.locator("a").inner_text() == f"Sample {cut.index}"
    assert lines.first.locator("ins").count() == lines.locator("ins").count() == missed > 0
    assert (lines.locator("audio").count(), found.faults, found.fits(375)) == (1, [], True)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("broken", ("FAIL", "rejected")),
        ("stopped", ("INCOMPLETE", "RuntimeError", "genbench resume")),
        ("unscored", ("NOT CHECKED", "not ranked")),
    ],
)
def test_a_page_says_what_its_verdict_makes_of_the_timings(runs, visit, name, words):
    found = visit(runs / name / "report.html")
    assert all(part in found.text for part in words)
    assert (words[0], found.faults) == (found.page.locator(".verdict strong").inner_text(), [])


def test_a_broken_output_comes_first(toy, visit):
    folder = toy("toy", "--mode", "accuracy", "--samples", 3, fault="blank", fault_from=2).folder
    faults = visit(folder / "report.html").page.locator(".gallery figure")
    assert [figure.locator(".fail").count() for figure in faults.all()] == [1, 0, 0]


def test_the_comparison_is_one_file_with_bars_intervals_and_costs(runs, toy, visit, tmp_path):
    offer = f'2,system-hour,USD,2026-03-01,"{HOSTILE}"'
    header = "system,price_per_hour,unit,currency,date,seller"
    (tmp_path / "prices.csv").write_text(f"{header}\npassed,{offer}\n{ODD},{offer}\n")
    assert toy("compare", runs, "--prices", "prices.csv", "--output", "one.html").code == 0
    found = visit(tmp_path / "one.html")
    assert all(words in found.text for words in (HOSTILE, ODD, "Cost against speed"))
    assert found.page.locator("script, img").count() == 0
    assert found.page.locator(".track .own + u").count() >= 2
    assert (found.faults, found.requests) == ([], [(tmp_path / "one.html").as_uri()])
    assert found.fits(400)


def test_the_trend_page_marks_each_step_and_keeps_labels_as_text(runs, toy, visit, tmp_path):
    days = history(runs / "passed", tmp_path / "all", "letters")
    assert toy("compare", "--trend", days, "--output", "one.html").code == 0
    shown = visit(tmp_path / "one.html")
    assert "commit: <c9> to <c10>" in shown.text
    parts = ("svg", "svg [style*=dasharray]", "svg title")
    assert [shown.page.locator(part).count() for part in parts] == [3, 3, 60]
    assert (shown.faults, shown.fits(400)) == ([], True)


def test_these_checks_catch_a_page_that_does_not_escape(visit, tmp_path):
    pages.save(tmp_path / "raw.html", pages.document("", [Sentence(Markup(HOSTILE))]))
    found = visit(tmp_path / "raw.html")
    assert HOSTILE not in found.text
    assert any("Content Security Policy" in error for error in found.errors)
    assert found.page.title() != "ran"  # the page's policy is a second defence


def test_these_checks_catch_a_request_and_a_video_that_cannot_play(visit, tmp_path):
    (tmp_path / "bad.mp4").write_bytes(b"not a video")
    with socket.create_server(("127.0.0.1", 0)) as own:
        url = f"http://127.0.0.1:{own.getsockname()[1]}/a.png"
        (tmp_path / "bad.html").write_text(f'<img src="{url}"><video src="bad.mp4" muted>')
        found = visit(tmp_path / "bad.html")
    assert url in found.faults
    with pytest.raises(Exception, match="NotSupportedError"):
        found.page.locator("video").evaluate(PLAY)


def test_the_decision_fits_a_phone_and_the_first_printed_sheet(toy, tmp_path, visit, runs, per_day):
    name = "<img src=x> & [red]"
    plan = [Workload(name="words", task="toy", daily_volume=per_day / 5)]
    suite_folder(tmp_path / "suites" / name, plan, words=runs / "trusted")
    for number in range(4):
        suite_folder(tmp_path / "suites" / f"wrong-{number}", plan, words=runs / "broken")
    (tmp_path / "prices.csv").write_text(
        "system,price_per_hour,unit,currency,date,purchase_price,lifetime_years\n"
        f"{name},2,system-hour,USD,2026-03-01,30000,3\n"
    )
    assert toy("compare", "suites", "--prices", "prices.csv").code == 0
    opened = visit(tmp_path / "results" / "comparison" / "comparison.html")
    page = opened.page
    assert page.locator(".verdict strong").first.inner_text().startswith(f"Rent 1 \xd7 {name}")
    assert (page.locator("img").count(), opened.faults) == (0, [])
    assert page.locator("svg").first.locator("title").count() == page.locator("ol li").count() > 0
    assert opened.fits(375)
    page.emulate_media(media="print")
    # A4's width and Letter's height, inside the margins.
    page.set_viewport_size({"width": 717, "height": 979})
    page.evaluate("document.querySelector('.halves').scrollIntoView({block: 'nearest'})")
    assert page.evaluate("scrollY") == 0
