"""CNN/DailyMail's validation set with MLPerf's prompt: from the Hub, or from MLPerf's own cnn_eval.json.

Samples hold the prompt as text. MLPerf's token ids are that text through Llama's tokenizer, and would be nonsense
to any other model.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from genbench.core import assets
from genbench.core.errors import InputError, first_line
from genbench.core.records import AssetRecord, Sample
from genbench.tasks.base import InputSet

NAME = "cnn-dailymail"
ARTICLES = 13_368
PROMPT = (
    "Summarize the following news article in 128 tokens. Please output the summary only, without any other text."
    "\n\nArticle:\n{input}\n\nSummary:"
)
MAX_FILE_BYTES = 1 << 30  # MLPerf's file has a line for every token
HEAD_BYTES = 1 << 16  # enough for any article, after which its token ids begin


def recognises(source: str) -> bool:
    """Say whether this is the set's name, or a file in the layout of cnn_eval.json."""
    with suppress(OSError, RuntimeError, ValueError):
        if (path := Path(source).expanduser()).is_file():
            with path.open("rb") as file:
                head = file.read(HEAD_BYTES)
            return head.lstrip(b"\xef\xbb\xbf \r\n").startswith(b"[") and b'"tok_input":' in head
    return source == NAME


def load(source: str) -> InputSet:
    if source != NAME:
        return _read(Path(source).expanduser())
    import pyarrow.parquet

    fetched = assets.fetch(assets.official(NAME))
    rows = pyarrow.parquet.read_table(fetched.path, columns=["article", "highlights"]).to_pylist()
    samples = _samples((PROMPT, row["article"], row["highlights"]) for row in rows)
    return InputSet(
        NAME, samples, NAME, {"prompts": AssetRecord(sha256=fetched.sha256, pinned=fetched.pinned)}
    )


def _read(path: Path) -> InputSet:
    """Read cnn_eval.json or a part of it. No checksum is published, so it is known by its prompt and its size."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of 1 GiB. Use --prompts {NAME}.")
    try:
        # The ids are dropped as they are read, as they would take most of a gigabyte.
        rows = json.loads(path.read_bytes(), object_hook=lambda row: row | {"tok_input": None})
        entries = [(_template(row["instruction"]), row["input"], row["output"]) for row in rows]
        if not all(isinstance(text, str) and text for entry in entries for text in entry):
            raise ValueError("an instruction, input or output is empty or not text")
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        fault = f"an entry has no {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(
            f"{path} has `tok_input` like MLPerf's cnn_eval.json, but is not such a file: {fault}. "
            f"Download it again, or use --prompts {NAME}."
        ) from None
    official = len(entries) == ARTICLES and {entry[0] for entry in entries} == {PROMPT}
    record = AssetRecord(sha256=assets.remembered_sha256(path), pinned=False)
    return InputSet(path.name, _samples(entries), NAME if official else None, {"prompts": record})


def _template(instruction: Any) -> str:
    template = instruction["llama"] if isinstance(instruction, dict) else instruction
    if "{input}" not in template:
        raise ValueError("its instruction has no {input}")
    return template


def _samples(entries: Iterable[tuple[str, str, str]]) -> tuple[Sample, ...]:
    return tuple(
        Sample(
            index=index, inputs={"prompt": template.replace("{input}", article)}, reference={"text": summary}
        )
        for index, (template, article, summary) in enumerate(entries)
    )
