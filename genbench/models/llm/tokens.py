"""Counts the tokens in a reply of a server or of a user's engine. It imports no torch."""

import math
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from tokenizers import Tokenizer

from genbench.core.errors import InputError, first_line
from genbench.core.records import Profile, Settings
from genbench.models import hub, listing, profiles
from genbench.models.base import Output
from genbench.tasks.text import is_visible
from genbench.tasks.transcripts import whisper_module

FILE = "tokenizer.json"
# A model need not split its text as its tokenizer would, and it writes special tokens that no client sees.
CLAIM_SHARE, CLAIM_SPARE = 1.25, 8
STAND_IN_CLAIM_SHARE = 3  # a small vocabulary spells out other scripts byte by byte
CALL_SPARE = 64  # for each tool call, whose markup is the model's own
MAX_BLANKS = 4  # tokens of white space in a row that count: enough for a paragraph's end and an indent
STAND_IN = (
    "The model's tokenizer is not known, so tokens are counted with a general one, and never above the server's "
    "own count. For exact tokens/s and TPOT, name the model's Hub id or folder with --tokenizer."
)


def choose(settings: Settings, profile: Profile) -> tuple[Settings, list[str]]:
    """Return the settings with the tokenizer to count with, and a warning if there is none.

    The Hub is asked only about --tokenizer and the shipped profiles' models: a served model's name may be private.
    """
    if settings.tokenizer:
        _load(settings.tokenizer)
        path = Path(settings.tokenizer).expanduser()
        return settings.replace(tokenizer=str(path.resolve()) if path.exists() else settings.tokenizer), []
    if (model := settings.model) and "model" not in settings.unknown:
        public = [profiles.load(profile.workload, name).model for name in profiles.names(profile.workload)]
        with suppress(InputError, OSError):
            if model in public or Path(model).is_dir() or _cached(model):
                _load(model)
                return settings.replace(tokenizer=model), []
    return settings, [STAND_IN]


def _cached(model: str) -> Path | None:
    listing.check_id(model)
    return max(hub.snapshot(model, "any").parent.glob(f"*/{FILE}"), default=None)


def _load(source: str) -> Tokenizer:
    """Read a tokenizer.json, or that of a folder or a Hub repository."""
    path = Path(source).expanduser()
    try:
        if not path.exists() and not (path := _cached(source) or path).exists():
            (model := listing.Listing.of_repository(source, None)).fetch([FILE])
            path = model.folder
        tokenizer = Tokenizer.from_file(str(path / FILE if path.is_dir() else path))
    except Exception as error:  # the library raises nothing narrower
        raise InputError(
            f"Cannot read the tokenizer {source} ({first_line(error).rstrip('.')}). Give --tokenizer a {FILE}, or a "
            "folder or Hub id that has one."
        ) from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class Counter:
    """Counts with the settings' tokenizer, or else with whichever of Whisper's two gives the fewer tokens."""

    def __init__(self, settings: Settings) -> None:
        self.max_tokens = settings.generation.max_tokens
        self.tokenizer = _load(settings.tokenizer) if settings.tokenizer else None
        names = () if self.tokenizer else ("gpt2", "multilingual")
        self.general = [whisper_module("tokenizer").get_encoding(name) for name in names]

    def counted(self, output: Output) -> Output:
        """Return a reply with the tokens that its text bears out. Its own `tokens` is the system's claim, if any.

        A claim can add only the end token, and one far above the text is a problem.
        """
        if not isinstance(text := output.data, str):
            return output
        every, claim = self._ends(text), output.tokens
        ends = _without_padding(text, every)
        most = (CLAIM_SHARE if self.tokenizer else STAND_IN_CLAIM_SHARE) * len(every) + CLAIM_SPARE
        false = claim and is_visible(text) and claim > most + CALL_SPARE * text.count("<tool_call>")
        problem = f"is claimed to have {claim} tokens, but its text has {len(every)}" if false else None
        tokens = min(claim or len(ends), len(ends) + 1)
        if self._spell(list(output.token_ids), text):
            tokens = len(output.token_ids)
        # An engine does not say why it stopped, and one that ignores the limit may go far beyond it.
        at_limit = not claim and 0 <= len(every) - (self.max_tokens or math.inf) <= tokens / 10
        return replace(
            output,
            problem=output.problem or problem,
            tokens=tokens,
            token_ends=tuple(ends),
            cut_off=output.cut_off or at_limit,
        )

    def _spell(self, ids: list[int], text: str) -> bool:
        """Say whether these are the text's tokens, with at most an end token after them."""
        if not (ids and self.tokenizer and 0 <= min(ids) <= max(ids) < self.tokenizer.get_vocab_size()):
            return False
        return text in self.tokenizer.decode_batch([ids, ids[:-1]], skip_special_tokens=False)

    def _ends(self, text: str) -> list[int]:
        """Return how many characters have been written at the end of each token."""
        if self.tokenizer:
            return [end for _, end in self.tokenizer.encode(text, add_special_tokens=False).offsets]
        encoding, ids = min(
            ((one, one.encode_ordinary(text)) for one in self.general), key=lambda pair: len(pair[1])
        )
        starts = encoding.decode_with_offsets(ids)[1]
        ends = [*starts[1:], len(text)]  # tokens that share a character all end with it
        return [max(end, start + 1) for start, end in zip(starts, ends, strict=False)]


def _without_padding(text: str, ends: list[int]) -> list[int]:
    """Drop the blank tokens at a reply's start and end, and most of a long run of them."""
    spans = zip([0, *ends], ends, strict=False)
    runs = [
        (visible, [end for _, end in run])
        for visible, run in groupby(spans, lambda span: is_visible(text[min(span[0], span[1] - 1) : span[1]]))
    ]
    inner = range(1, len(runs) - 1)
    return [
        end
        for place, (visible, run) in enumerate(runs)
        for end in (run if visible else run[: MAX_BLANKS * (place in inner)])
    ]
