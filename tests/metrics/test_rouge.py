import pytest
from hypothesis import given
from hypothesis import strategies as st

from genbench.core.errors import BrokenOutput
from genbench.core.records import Sample
from genbench.metrics.rouge import KINDS, RougeChecker, agreement, words

OWN = RougeChecker(official=False)
ASCII = st.text("abcdeginsAB 019_'-.,\n", max_size=60)


@given(ASCII, ASCII)
def test_ascii_text_scores_as_in_rouge_score(one, other):
    from rouge_score import rouge_scorer, tokenizers

    tokenizer = tokenizers.DefaultTokenizer(use_stemmer=True)
    assert words(one) == tokenizer.tokenize(one)
    if words(one):
        expected = rouge_scorer.RougeScorer(["rougeL"], tokenizer=tokenizer).score(one, other)["rougeL"]
        assert agreement(one, other) == pytest.approx(expected.fmeasure)


@pytest.mark.parametrize(
    ("reference", "near", "far"),
    [
        ("会議は金曜日に延期された。", "会議は月曜日に延期された。", "猫が寝ている"),
        ("Встреча перенесена на пятницу", "Встреча перенесена на среду", "Кошка спит"),
        ("बैठक शुक्रवार तक टल गई", "बैठक सोमवार तक टल गई", "बिल्ली सो रही है"),
        ("تم تأجيل الاجتماع إلى الجمعة", "تم تأجيل الاجتماع إلى الاثنين", "القطة نائمة"),
        ("การประชุมเลื่อนไปวันศุกร์", "การประชุมเลื่อนไปวันพุธ", "แมว"),
    ],
)
def test_other_scripts_are_scored(reference, near, far):
    for kind in KINDS:
        same, close, wrong = (OWN.compare(reference, reply)[kind] for reply in (reference, near, far))
        assert same == 100 > close >= 50 > wrong
    assert agreement(reference, reference) == 1 > agreement(reference, near) > agreement(reference, far)


def test_texts_without_words_agree_only_if_equal():
    assert (agreement("...", "... "), agreement("...", "!"), agreement("", "word")) == (1, 0, 0)


def test_only_samples_with_a_reference_are_scored_and_nothing_is_downloaded(tmp_path):
    samples = [Sample(index=n, reference={"text": "It rained. We left."} if n else {}) for n in range(3)]
    paths = [tmp_path / f"{n}.txt" for n in range(3)]
    for path, reply in zip(paths, (b"Anything", b" We left.   It rained.", b"\xff"), strict=True):
        path.write_bytes(reply)
    assert OWN.prepare(samples) == {}
    found = dict(OWN.measure(list(zip(samples, paths, strict=True)), "cpu"))
    assert isinstance(found[2], BrokenOutput)
    scores = OWN.summarise(samples[:2], found)
    assert [scores[name] for name in ("rougeL", "rougeLsum", "gen_len")] == [
        {1: (n, 1)} for n in (50, 100, 19)
    ]
