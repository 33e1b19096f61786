"""The gate's arithmetic, and the statistics under it."""

import re
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from genbench import metrics
from genbench.core import stats
from genbench.core.errors import InputError
from genbench.core.records import Sample, Scores
from genbench.core.result import Check
from genbench.gate import checks
from genbench.gate.scores import ScoreTable, worst
from genbench.metrics.vbench import DIMENSIONS
from genbench.models import profiles
from genbench.run import selection

PUBLISHED_ORDER = sorted(DIMENSIONS)


def scores(**values):
    """Each value is a list with one amount per sample."""
    per_sample = {
        name: {index: (amount, 1) for index, amount in enumerate(row)} for name, row in values.items()
    }
    samples = list(range(len(next(iter(values.values())))))
    return Scores(command="", judges={}, inputs="", outputs="", samples=samples, per_sample=per_sample)


def against(ours, theirs, set_size=None):
    return checks.baseline(ours, theirs, checks.Context(set_size or len(theirs.samples)))


def total(dimensions):
    per_sample = {name: {0: (value, 1)} for name, value in zip(PUBLISHED_ORDER, dimensions, strict=True)}
    return ScoreTable(per_sample, [0]).score("vbench")


def test_a_random_voice_gets_the_tolerance_of_seeds_though_most_of_its_clips_are_perfect():
    before, after = [100] * 24 + [100, 100, 100, 75, 80, 85], [100] * 24 + [70, 80, 80, 100, 100, 85]
    paces, noise = np.linspace(13, 16, 30), np.random.default_rng(0).normal(0, 0.15, 30)

    def status(accuracy, pace):
        ours, theirs = (
            scores(spoken_word_accuracy=accuracy, pace=pace),
            scores(spoken_word_accuracy=before, pace=paces),
        )
        return next(one.status for one in against(ours, theirs) if one.score == "spoken_word_accuracy")

    assert (status(after, paces + noise), status(after, paces)) == ("met", "undecided")
    assert status([0] * 3 + before[3:], paces + noise) == "missed"


def test_a_published_total_is_the_plain_mean_of_its_dimensions():
    assert total([0.2110, 0.9172, 0.9444, 0.9193, 0.3219, 0.9069]) == pytest.approx(70.3453, abs=0.005)


def test_every_published_total_is_reproduced(shared_data):
    text = (shared_data.parent / "facts" / "published.md").read_text()
    rows = re.findall(r"vbench_score: ([\d.]+) \| ((?:0\.\d+(?:, )?){6}) \|", text)
    assert len(rows) == 12
    for published, dimensions in rows:  # the dimensions are given to four places
        assert total(map(float, dimensions.split(", "))) == pytest.approx(float(published), abs=0.005)


@pytest.mark.parametrize(
    ("workload", "name", "inside", "outside"),
    [
        ("video", "vbench", [69.7752, 69.78, 100], [69.7751, 0]),
        ("image", "clip", [31.6864, 31.8133], [31.6863, 31.8134]),
        ("image", "fid", [23.0109, 23.9500], [23.0108, 23.9501]),
        ("speech", "word_accuracy", [100 - 2.0671, 100 - 3.04], [100 - 3.05]),
    ],
)
def test_both_sides_of_every_threshold(workload, name, inside, outside):
    limits = profiles.load(workload, "reference").target[name]
    for value in inside + outside:
        check = checks.threshold(name, value, None, limits)
        assert (check.status == "met") == (check.margin >= 0) == (value in inside)
    assert checks.threshold(name, None, None, limits).status == "missed"


def test_a_threshold_inside_the_interval_is_within_noise():
    limits = profiles.load("video", "reference").target["vbench"]
    assert checks.threshold("vbench", 70.0, (69.5, 70.5), limits).within_noise
    assert not checks.threshold("vbench", 70.5, (70.0, 71.0), limits).within_noise


@pytest.mark.parametrize(
    ("name", "just_met", "just_missed"),
    [("word_accuracy", 0.9901, 0.9899), ("clip", 0.9981, 0.9979), ("fid", 1.0199, 1.0201)],
)
def test_both_sides_of_every_baseline_bar(name, just_met, just_missed):
    theirs = np.linspace(20, 90, 50)
    for factor, status in ((just_met, "met"), (just_missed, "missed")):
        assert [
            check.status for check in against(scores(**{name: theirs * factor}), scores(**{name: theirs}))
        ] == [status]


def test_the_vbench_bar_and_prompts_without_annotations():
    for names in (("vbench", *DIMENSIONS), DIMENSIONS[:4]):
        theirs = scores(**{name: [0.5] * 40 for name in names})
        for factor, status in ((0.9901, "met"), (0.9899, "missed")):
            assert (
                against(scores(**{name: [0.5 * factor] * 40 for name in names}), theirs)[0].status == status
            )


def test_a_shortfall_inside_the_noise_is_undecided():
    (check,) = against(scores(word_accuracy=[90] * 39 + [30]), scores(word_accuracy=[90] * 40))
    assert (check.status, check.within_noise) == ("undecided", True)
    assert check.margin < 0


def test_a_small_subset_can_fail_but_not_pass_and_a_small_whole_set_can_do_both():
    theirs = scores(word_accuracy=[90] * 100)
    assert against(scores(word_accuracy=[90] * 29), theirs)[0].status == "undecided"
    assert against(scores(word_accuracy=[90] * 30), theirs)[0].status == "met"
    assert against(scores(word_accuracy=[10] * 5), theirs)[0].status == "missed"
    assert against(scores(word_accuracy=[90] * 5), scores(word_accuracy=[90] * 5))[0].status == "met"


def test_one_ruined_clip_of_eight_is_no_noise():
    assert (
        against(scores(word_accuracy=[100] * 7 + [4]), scores(word_accuracy=[100] * 8))[0].status == "missed"
    )


def test_a_noisy_score_within_the_limit_is_undecided_and_says_how_many_would_decide():
    ours = np.tile([70.0, 90.0], 20)
    (check,) = against(scores(word_accuracy=ours), scores(word_accuracy=[80] * 40))
    assert (check.status, check.margin > 0) == ("undecided", True)
    count = int(re.search(r"Score about (\d+)", check.detail)[1])
    enough = scores(word_accuracy=np.resize(ours, count)), scores(word_accuracy=[80] * count)
    assert (count < 150, against(*enough)[0].status) == (True, "met")


def test_a_baseline_vouches_only_for_the_samples_that_it_covers():
    ours, theirs = scores(word_accuracy=[90] * 100), scores(word_accuracy=[90] * 30)
    assert checks.baseline(ours, theirs, checks.Context(100, timed=range(30)))[0].status == "met"
    (check,) = checks.baseline(ours, theirs, checks.Context(100, timed=range(31)))
    assert (check.status, "--samples 31" in check.detail) == ("undecided", True)


@pytest.mark.parametrize(
    ("given", "statuses"),
    [({}, ["missed"]), ({"*": 0.03}, ["met"]), ({"*": 0.03, "word_accuracy": 0.01}, ["missed"])],
)
def test_tolerances(given, statuses):
    ours, theirs = scores(word_accuracy=[88] * 40), scores(word_accuracy=[90] * 40)
    assert [
        one.status for one in checks.baseline(ours, theirs, checks.Context(40, tolerances=given))
    ] == statuses


def test_the_repeats_of_a_prompt_count_as_one_sample():
    values = np.random.RandomState(0).normal(50, 5, 20).repeat(5)
    table, prompts = ScoreTable(scores(clip=values).per_sample, range(100)), np.arange(100) // 5
    alone, together = (stats.reach(table.influence("clip"), 0.025, one) for one in (None, prompts))
    widths = [
        np.ptp(stats.bootstrap([""] * 100, partial(table.resampled, "clip"), one)) for one in (None, prompts)
    ]
    assert (together / alone, widths[1] / widths[0]) == pytest.approx((5**0.5, 5**0.5), rel=0.15)


def test_fid_is_not_compared_across_set_sizes():
    found = against(scores(fid=[9] * 40, clip=[30] * 40), scores(fid=[5] * 80, clip=[30] * 80))
    assert {check.score: check.status for check in found} == {"fid": "undecided", "clip": "met"}


@pytest.mark.parametrize(
    ("given", "complete", "verdict"),
    [
        ("outputs:met", True, "ungated"),
        ("outputs:met latency:met", True, "ungated"),
        ("outputs:met threshold:met threshold:met", True, "pass"),
        ("outputs:met threshold:met threshold:missed", True, "fail"),
        ("outputs:met baseline:met baseline:undecided", True, "ungated"),
        ("outputs:met baseline:undecided fidelity:met", True, "pass"),
        ("outputs:met baseline:undecided threshold:met", True, "pass"),
        ("outputs:met baseline:missed threshold:met", True, "fail"),
        ("outputs:met baseline:met fidelity:missed", True, "fail"),
        ("outputs:met threshold:met", False, "incomplete"),
        ("outputs:met speed:met memory:met alignment:met", True, "ungated"),
        ("outputs:met threshold:met speed:undecided", True, "ungated"),
        ("outputs:met threshold:met memory:undecided", True, "ungated"),
        ("outputs:undecided threshold:met", True, "ungated"),
        ("outputs:missed", False, "fail"),
    ],
)
def test_verdicts(given, complete, verdict):
    pairs = (item.split(":") for item in given.split())
    assert (
        checks.verdict([Check(name=name, status=status, detail="") for name, status in pairs], complete)
        == verdict
    )


@pytest.mark.parametrize(
    ("count", "expected"),
    [
        (10, (6, 10, 10, None)),
        (63, (32, 57, 63, None)),
        (64, (33, 58, 64, 64)),
        (100, (51, 91, 100, 98)),
        (248, (125, 224, 246, 236)),
    ],
)
def test_percentiles_are_loadgens(count, expected):
    values = list(range(count, 0, -1))
    assert (
        *(stats.percentile(values, share) for share in (0.5, 0.9, 0.99)),
        stats.early_stopping(values),
    ) == expected


@given(st.integers(1, 3000))
def test_early_stopping_follows_the_binomial_rule(count):
    allowed = np.flatnonzero(binom.cdf(np.arange(count), count, 0.1) < 0.01)
    over = allowed.max(initial=0)
    assert stats.early_stopping(range(count)) == (count - over if over else None)


@given(st.lists(st.tuples(st.floats(0, 100), st.integers(1, 40)), min_size=2, max_size=12))
def test_a_score_and_its_interval_lie_within_the_samples_range(rows):
    table = ScoreTable(
        {"clip": {i: (value * weight, weight) for i, (value, weight) in enumerate(rows)}}, range(len(rows))
    )
    low, high = stats.bootstrap([""] * len(rows), lambda counts: table.resampled("clip", counts))
    values, weights = zip(*rows, strict=True)
    assert table.score("clip") == pytest.approx(np.average(values, weights=weights))
    assert min(values) - 1e-9 <= low <= high <= max(values) + 1e-9


def test_the_interval_is_as_wide_as_theory_says_and_keeps_groups_apart():
    values = np.random.RandomState(1).normal(0, 1, 400) + np.repeat([0, 100], 200)
    table = ScoreTable(scores(clip=values).per_sample, range(400))
    low, high = stats.bootstrap(["a"] * 200 + ["b"] * 200, lambda counts: table.resampled("clip", counts))
    assert high - low == pytest.approx(2 * 1.96 / 20, rel=0.15)


def test_the_worst_samples_are_the_highest_errors_and_the_lowest_scores():
    sample_scores = {0: (5, 1), 1: (30, 10), 2: (9, 1)}
    assert (worst("wer", sample_scores), worst("clip", sample_scores)) == ([2, 0, 1], [1, 0, 2])


@given(st.lists(st.integers(1, 40), min_size=1, max_size=3), st.floats(0, 1))
def test_any_number_of_samples_is_spread_over_the_groups(sizes, share):
    groups = [str(group) for group, size in enumerate(sizes) for _ in range(size)]
    order = selection.order([Sample(index=index, group=group) for index, group in enumerate(groups)])
    assert sorted(order) == list(range(len(groups)))
    chosen = [groups[index] for index in order[: round(share * len(groups))]]
    for group, size in enumerate(sizes):
        assert abs(chosen.count(str(group)) - size * len(chosen) / len(groups)) < 1.5


def test_a_new_metric_needs_only_its_row_and_an_unknown_one_is_an_error(monkeypatch):
    ours, theirs = scores(sharpness=[1] * 40), scores(sharpness=[2] * 40)
    with pytest.raises(InputError, match="no metric 'sharpness'"):
        against(ours, theirs)
    monkeypatch.setitem(metrics.METRICS, "sharpness", metrics.Metric("Sharpness", "sharpness", tolerance=0.1))
    assert [check.status for check in against(ours, theirs)] == ["missed"]
