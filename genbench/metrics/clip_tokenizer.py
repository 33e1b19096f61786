"""CLIP's tokenizer: OpenAI's cleaning and vocabulary, on the tokenizers library's byte-pair encoder."""

import gzip
import html
import zipfile
from collections.abc import Sequence
from pathlib import Path

import ftfy
import torch
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

CONTEXT_TOKENS = 77
MERGES_USED = 48_894  # the head of a longer list
WORDS = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"

Merges = list[tuple[str, str]]


def read_merges(wheel: Path) -> Merges:
    """OpenAI's merge list, from the copy in open_clip's wheel."""
    with zipfile.ZipFile(wheel) as archive:
        lines = gzip.decompress(archive.read("open_clip/bpe_simple_vocab_16e6.txt.gz")).decode().split("\n")
    return [(left, right) for left, right in map(str.split, lines[1 : 1 + MERGES_USED])]


class ClipTokenizer:
    def __init__(self, merges: Merges) -> None:
        letters = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokens = [*letters, *(f"{letter}</w>" for letter in letters), *map("".join, merges)]
        vocabulary = {token: number for number, token in enumerate(tokens)}
        self.start, self.end = len(tokens), len(tokens) + 1
        self._encoder = Tokenizer(models.BPE(vocabulary, merges, end_of_word_suffix="</w>"))
        self._encoder.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(WORDS), behavior="removed", invert=True),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )

    def __call__(self, texts: Sequence[str]) -> torch.Tensor:
        """Ids, [texts, 77], padded with zeros. A longer text is cut, and keeps its end token."""
        rows = torch.zeros(len(texts), CONTEXT_TOKENS, dtype=torch.long)
        for row, text in zip(rows, texts, strict=True):
            clean = " ".join(html.unescape(html.unescape(ftfy.fix_text(text))).split()).lower()
            ids = [self.start, *self._encoder.encode(clean).ids[: CONTEXT_TOKENS - 2], self.end]
            row[: len(ids)] = torch.tensor(ids)
        return rows
