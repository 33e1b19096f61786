"""MLPerf's three benchmarks. Each one's model, settings, inputs and target are its task's `reference` profile."""

from dataclasses import dataclass

from genbench import profiles
from genbench.names import Dtype, Scenario, TaskName
from genbench.records import Profile
from genbench.result import AuditName


@dataclass(frozen=True)
class Benchmark:
    name: str  # in LoadGen's mlperf.conf and in a submission
    task: TaskName
    dtypes: tuple[Dtype, ...]  # those that the reference implementation runs in
    scenarios: tuple[Scenario, ...]
    audits: tuple[AuditName, ...]  # those that the closed division requires
    sampling_target: int  # of TEST01's audit.config

    @property
    def profile(self) -> Profile:
        return profiles.load(self.task, "reference")


BENCHMARKS: dict[TaskName, Benchmark] = {
    benchmark.task: benchmark
    for benchmark in (
        Benchmark(
            name="wan-2.2-t2v-a14b",
            task="video",
            dtypes=("bf16",),
            scenarios=("single-stream", "offline"),
            audits=("TEST04",),
            sampling_target=50,
        ),
        Benchmark(
            name="stable-diffusion-xl",
            task="image",
            dtypes=("fp32", "fp16"),
            scenarios=("single-stream", "offline", "server"),
            audits=("TEST01", "TEST04"),
            sampling_target=128,
        ),
        Benchmark(
            name="whisper",
            task="speech",
            dtypes=("bf16",),
            scenarios=("offline",),
            audits=("TEST01",),
            sampling_target=4096,
        ),
    )
}
