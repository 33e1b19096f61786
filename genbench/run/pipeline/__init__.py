"""Pipelines: `file` reads one, `plan` makes its run's record, and `scoring` scores each of its stages."""
