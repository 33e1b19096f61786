"""How MLPerf's benchmarks are audited and submitted. Each one is defined by its task's `reference` profile."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from genbench.core.errors import InputError
from genbench.core.names import Scenario
from genbench.core.records import Profile, Rules
from genbench.core.result import AuditName
from genbench.metrics.vbench import DIMENSIONS
from genbench.models import profiles

SYSTEM_TYPES = ("datacenter", "edge", "datacenter,edge")


@dataclass(frozen=True)
class Benchmark:
    task: str
    # Those of the closed division, with the scenarios that each needs.
    system_types: Mapping[str, tuple[Scenario, ...]]
    audits: tuple[AuditName, ...]  # those that the closed division requires
    sampling_target: int  # of TEST01's audit.config
    accuracy_line: str  # of accuracy.txt, as the reference's scorer prints it
    accuracy_mark: str  # text that only this benchmark's accuracy.txt holds
    score_labels: Mapping[str, str]  # each metric's label in published results; empty: those are not read
    test04_offline_samples: int | None = None  # the minimum of TEST04's audit.config
    other_names: tuple[str, ...] = ()  # in published summaries
    input_type: str = "text"
    reviewed_samples: tuple[int, ...] = ()  # whose outputs are submitted: the round's draw
    needs_official_scorer: bool = False
    mean_clip_s: float | None = None  # set where MLPerf's figure is tokens per second
    submitted_as: str | None = None  # where that is not its name in LoadGen's mlperf.conf
    eos_token_ids: tuple[int, ...] = ()  # set for a language model

    @cached_property
    def profile(self) -> Profile:
        return profiles.load(self.task, "reference")

    @property
    def rules(self) -> Rules:
        assert self.profile.mlperf
        return self.profile.mlperf

    @property
    def name(self) -> str:
        return self.submitted_as or self.rules.name

    @property
    def default_audits(self) -> tuple[AuditName, ...]:
        return self.audits if self.eos_token_ids else ("TEST01", "TEST04")


def find(task: str) -> Benchmark:
    """Return MLPerf's benchmark of a task, or raise InputError."""
    if task not in BENCHMARKS:
        raise InputError(
            f"MLPerf has no benchmark of {task}, so there is nothing to audit or export. It has "
            f"{', '.join(BENCHMARKS)}. `genbench verify` checks a run of any task."
        )
    return BENCHMARKS[task]


def with_wer(scores: Mapping[str, float]) -> dict[str, float]:
    """Add the WER, which MLPerf's Whisper results imply and do not list."""
    return {**scores, **({"wer": 100 - scores["word_accuracy"]} if "word_accuracy" in scores else {})}


def reduced_dtypes(optimisations: Sequence[str]) -> list[str]:
    """Return the dtypes in which the fast engine's optimisations do part of the work."""
    return list(dict.fromkeys(re.findall(r"\b(?:bf16|fp16|fp8|int8)\b", " ".join(optimisations))))


BENCHMARKS: dict[str, Benchmark] = {
    benchmark.task: benchmark
    for benchmark in (
        Benchmark(
            task="video",
            system_types={"datacenter": ("single-stream", "offline")},
            audits=("TEST04",),
            sampling_target=50,
            accuracy_line="{{'vbench_score': {vbench:.12f}}}",
            accuracy_mark="vbench_score",
            score_labels={"vbench": "vbench_score"} | {name: name for name in DIMENSIONS},
            test04_offline_samples=20,
            other_names=("text_to_video",),
            reviewed_samples=(130, 106, 84, 59, 12, 123, 43, 22, 238, 32),
            needs_official_scorer=True,
        ),
        Benchmark(
            task="image",
            system_types={
                "edge": ("single-stream", "offline"),
                "datacenter,edge": ("single-stream", "offline", "server"),
            },
            audits=("TEST01", "TEST04"),
            sampling_target=128,
            accuracy_line="{{'CLIP_SCORE': {clip:.12f}, 'FID_SCORE': {fid:.12f}}}",
            accuracy_mark="FID_SCORE",
            score_labels={"clip": "clip_score", "fid": "fid_score"},
            test04_offline_samples=500,
        ),
        Benchmark(
            task="speech",
            system_types=dict.fromkeys(SYSTEM_TYPES, ("offline",)),
            audits=("TEST01",),
            sampling_target=4096,
            accuracy_line="Word Error Rate: {wer:.12f}%, accuracy={word_accuracy:.12f}%",
            accuracy_mark="Word Error Rate",
            score_labels={"word_accuracy": "accuracy"},
            input_type="int16",
            mean_clip_s=10.91 * 3600 / 1633,
        ),
        Benchmark(
            task="text",
            system_types={"datacenter": ("offline", "server")},
            audits=("TEST06",),
            sampling_target=128,  # MLPerf sets none, as it does not ask for TEST01
            accuracy_line="{{'rouge1': '{rouge1:.12f}', 'rouge2': '{rouge2:.12f}', 'rougeL': '{rougeL:.12f}', "
            "'rougeLsum': '{rougeLsum:.12f}', 'gen_len': {gen_len_sum:.0f}, 'gen_num': {samples}}}",
            accuracy_mark="rougeLsum",
            score_labels={},
            input_type="int32",
            submitted_as="llama3.1-8b",
            eos_token_ids=(128001, 128008, 128009),
        ),
    )
}
