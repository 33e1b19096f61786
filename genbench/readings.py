"""The record of what a machine's sensors read during the timed phase."""

from pydantic import BaseModel


class Telemetry(BaseModel, frozen=True):
    pass
