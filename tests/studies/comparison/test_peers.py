"""What `compare` makes of runs that were altered, whose settings are unknown, or whose outputs are worse."""

import json
import shutil

import pytest

from genbench.core.records import Scores
from genbench.core.result import Check
from genbench.studies.comparison import compare as comparing
from genbench.studies.comparison import decision, machines, peers
from genbench.studies.comparison.rows import Raw
from tests import engines
from tests.studies.made import ODD, row, standings

PRICED = ("--daily-volume", 1000, "--price-per-hour", 10)
SMOOTHED = "outputs = [one.reduce(2).resize(one.size) for one in outputs]"


@pytest.mark.parametrize("edited", ["outputs/00001.txt", "result.json"])
def test_a_run_that_verify_rejects_is_neither_ranked_nor_recommended(runs, toy, printed, tmp_path, edited):
    path = shutil.copytree(runs / "passed", tmp_path / "edited") / edited
    path.write_text("other" if path.suffix == ".txt" else path.read_text().replace('"pass"', '"fail"'))
    assert toy("verify", "edited").code == 1
    found = printed("edited", runs / "passed", runs / ODD, *PRICED, "--price-per-hour", "edited=0.0001")
    assert [one["name"] for one in found["rows"] if not one["rank"]] == ["edited"]
    assert [one["name"] for one in found["decision"]["machines"] if not one["eligible"]] == ["edited"]


def unsure(name, code=None, baseline=None, known=False, **changes):
    """A run that passed, and whose engine may have ignored the profile's 20 steps."""
    scores = Scores(command="", judges={}, inputs="", outputs=name, samples=[], per_sample={})
    raw = Raw(
        unknown_work=[] if known else ["steps"],
        code=code,
        scores=scores.replace(baseline=baseline and scores.replace(outputs=baseline)),
        checks=[Check(name="baseline", status="met", detail="", score="vbench")] if baseline else [],
    )
    return row(name, raw=raw, unknown_settings=raw.unknown_work, **changes)


@pytest.mark.parametrize(
    ("others", "together"),
    [
        ([unsure("b", known=True)], False),
        ([unsure("b", code="another")], False),
        ([unsure("b", code="ours")], True),
        ([unsure("b", known=True, baseline="a")], True),
        ([unsure("b", known=True), unsure("c", code="ours", baseline="b")], True),
        ([unsure("b", known=True), unsure("c", code="another", baseline="b")], False),
    ],
)
def test_a_run_with_unknown_steps_stands_only_with_its_kin(others, together):
    rows = peers.with_assumed_settings([unsure("a", code="ours"), *others])
    found = standings(*rows)
    assert (found["a"].rank is not None and found["a"].group == found["b"].group) == together
    assert together or found["a"].differs_in == ["steps"]
    runs = machines.gather({}, rows)
    assert all(one.eligible for one in decision.decide(runs, rows, runs[0].plan).machines) == together
    assert rows[0].model_dump()["generation"] == {"steps": "unknown", "width": 1280}


@pytest.fixture
def toys(toy, tmp_path):
    """Makes runs that all meet a low threshold, with as many wrong letters in each word as is asked for."""
    profile = 'inputs = "words"\nsamples = 8\ntarget.letters.min = 50\n'
    (tmp_path / "low.toml").write_text(profile)

    def make(**wrong):
        for name, count in wrong.items():
            assert toy("toy", "--profile", "low.toml", "--output", name, wrong=count).code == 0
        return list(wrong)

    return make


def test_a_run_that_is_worse_is_not_the_equal_of_another_that_meets_the_same_threshold(
    toys, printed, tmp_path
):
    names = toys(good=0, worse=2)
    names.append(shutil.copytree(tmp_path / "worse", tmp_path / "worse-too").name)
    found = printed(*names, *PRICED, "--price-per-hour", "good=1000")
    assert {one["verdict"] for one in found["rows"]} == {"pass"}
    assert {one["name"] for one in found["rows"] if one["barred"]} == {"worse", "worse-too"}
    assert (found["decision"]["recommended"], {one["rank"] for one in found["rows"]}) == ("good", {None})
    assert comparing.compare_sweep([tmp_path / name for name in names])[0] == "good"
    assert comparing.compare_sweep([tmp_path / "worse", tmp_path / "worse-too"])[0]


@pytest.mark.slow
def test_blurred_pictures_are_held_against_the_majority_or_a_named_baseline(genbench, compared, tmp_path):
    own = 'base = "mini"\nbaseline = ""\nsamples = 32\ntarget.clip.min = -100\n'
    (tmp_path / "low.toml").write_text(own + "[generation]\nwidth = 128\nheight = 128\n")
    stated = ("--profile", "low.toml", "--steps", 20, "--guidance", 8, "--negative-prompt", "fog")

    def make(name, change="pass", *more):
        ended = genbench(
            "image", *stated, "--engine", engines.write(tmp_path, change, name), "--output", name, *more
        )
        assert ended.result["verdict"] == "pass", ended.said

    def barred(*names):
        return {name for name, one in compared(*names).items() if one["barred"]}

    make("sharp"), make("blurred", SMOOTHED)
    assert barred("sharp", "blurred") == {"sharp", "blurred"}
    shutil.copytree(tmp_path / "sharp", tmp_path / "sharp-too")
    assert barred("sharp", "sharp-too", "blurred") == {"blurred"}
    make("gated", SMOOTHED, "--baseline", "blurred")
    assert barred("sharp", "sharp-too", "blurred", "gated") == {"sharp", "sharp-too"}


def test_what_an_engine_did_not_read_is_shown_as_unknown(genbench, plain_profile, compare):
    timed = ("--profile", plain_profile, "--samples", 1, "--mode", "performance", "--guidance", 5)
    ended = genbench("image", "--engine", "tests.engines:load", *timed)
    (found,) = json.loads(compare(ended.folder, "--json", "--output", "one.json").out)["rows"]
    assert [found["generation"][name] for name in ("steps", "guidance", "width")] == ["unknown", 5, 64]
    assert "steps" in found["unknown_settings"] and any("steps" in note for note in found["notes"])
