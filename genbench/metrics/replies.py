"""What can be measured in a language model's replies with no scoring model."""

from genbench.core.records import Generation, Measurement, Sample, Scoring
from genbench.metrics.base import MeanChecker, Outputs, Results, Shares, one_by_one
from genbench.tasks.transcripts import read_lines


class ReplyChecker(MeanChecker):
    name = "replies"

    def measure(self, outputs: Outputs, device: str) -> Results:
        return one_by_one(outputs, lambda sample, path: {"text": read_lines(path)})

    def shares(self, sample: Sample, measurement: Measurement) -> Shares:
        return {"reply_length": (len(" ".join(measurement["text"].split())), 1)}


def checker(generation: Generation, scoring: Scoring) -> ReplyChecker:
    return ReplyChecker()
