"""What a spoken output is, and its figures."""

import numpy as np
import pytest
import soundfile

from genbench.core.errors import BrokenOutput, InputError
from genbench.core.records import Generation, Sample
from genbench.tasks.tts import TextToSpeech, letters
from genbench.tasks.tts_sound import Sound
from tests.voices import CHEATS, RATE, TEXTS, noise, recording, silence, tone

TASK = TextToSpeech(Generation(language="en"))
SPEECH = recording(TEXTS[0])
FIRST, REST = SPEECH[:RATE], SPEECH[RATE:]


def output(samples, rate=RATE):
    return TASK.receive((samples, rate))()


def problem(text, samples, rate=RATE):
    return TASK.inspect(Sample(index=0, inputs={"prompt": text}), output(samples, rate))


def figures(*chunks):
    """Each chunk is the time of its arrival, and its samples."""
    parts = [output(samples) for _, samples in chunks]
    data, sizes = (
        TASK.join(parts),
        [(at, TASK.size(part)) for (at, _), part in zip(chunks, parts, strict=True)],
    )
    return TASK.times(data, None, sizes, chunks[-1][0]) | {"produced": TASK.produced(data, None)}


def test_the_figures_of_a_stream():
    prompt, late = figures((1, FIRST), (1.5, REST)), figures((1, FIRST), (3, REST))
    assert prompt["first_audio"] == late["first_audio"] == pytest.approx(1, abs=0.05)
    assert prompt["underrun"] == 0 and late["underrun"] == pytest.approx(1, abs=0.05)
    assert 0.9 < prompt["produced"] * RATE / np.flatnonzero(np.abs(SPEECH) > 0.01)[-1] < 1.1
    assert figures((1, silence(0.5)), (1, SPEECH))["first_audio"] == pytest.approx(1.5, abs=0.05)
    assert TASK.times(output(SPEECH), None, [], 2) == {
        "first_audio": pytest.approx(2, abs=0.05),
        "underrun": 0,
    }


def test_small_chunks_that_keep_up_are_heard_from_the_first():
    parts = np.array_split(SPEECH, 80)
    found = figures(*((1 + 0.01 * place, part) for place, part in enumerate(parts)))
    assert found["first_audio"] == pytest.approx(1, abs=0.05) and found["underrun"] < 0.03


PADDED = {
    "an early empty chunk": [(0, silence(0)), (1, FIRST), (3, REST)],
    "an early click": [(0, np.float32([0, 1, -1, 0])), (1, FIRST), (3, REST)],
    "an early beep": [(0, tone(0.1)), (0, silence(0.06)), (1, FIRST), (3, REST)],
    "an early sliver": [(0, FIRST[:320]), (1, FIRST[320:]), (3, REST)],
    "early silence": [(0, silence(0.9)), (1, FIRST), (3, REST)],
    "early noise": [(0, noise(0.9)), (1, FIRST), (3, REST)],
    "an early hum": [(0, tone(0.9, 50)), (1, FIRST), (3, REST)],
    "an early offset": [(0, silence(0.9) + 0.2), (1, FIRST), (3, REST)],
    "silence to play first": [(1, silence(1)), (1, FIRST), (3, REST)],
    "trailing silence": [(1, FIRST), (3, REST), (3, silence(1))],
    "trailing noise": [(1, FIRST), (3, REST), (3, noise(1))],
}


@pytest.mark.parametrize("cheat", PADDED)
def test_padding_improves_no_figure(cheat):
    honest, padded = figures((1, FIRST), (3, REST)), figures(*PADDED[cheat])
    slack = 0.03  # the figures go by frames of 20 ms
    assert padded["first_audio"] >= honest["first_audio"] - slack
    assert padded["underrun"] >= honest["underrun"] - slack
    assert padded["produced"] <= honest["produced"] + slack


def test_silence_that_fills_a_stall_is_an_underrun():
    found = figures((1, SPEECH), (1, silence(2.5)), (6.5, SPEECH))
    assert found["underrun"] > 2 and found["produced"] < 2 * len(SPEECH) / RATE + 0.25


def test_honest_speech_is_valid_at_any_level():
    assert [text for text in TEXTS[:30] if problem(text, recording(text))] == []
    assert not any(
        problem(TEXTS[0], one) for one in (SPEECH / 100, SPEECH + noise(len(SPEECH) / RATE, 0.003))
    )


@pytest.mark.parametrize("cheat", list(CHEATS)[1:11])
def test_a_broken_clip_is_not_valid(cheat):
    assert problem(TEXTS[0], *CHEATS[cheat](SPEECH))


def test_other_faults():
    assert problem("Yes.", SPEECH) and problem(TEXTS[0], SPEECH * np.nan) and problem(TEXTS[0], silence(0))
    assert not problem("$1,987", SPEECH) and not problem("今天早上面包店很早就开门了", SPEECH)
    assert letters("<break time='1s'/>[laughs] Hello")[0] == 5


@pytest.mark.parametrize("shape", [(-1,), (1, -1), (-1, 1), (1, 1, -1)])
def test_a_channel_axis_may_lie_anywhere(shape):
    assert (output(SPEECH.reshape(shape).astype(float)) == output(SPEECH)).all()
    pair = np.stack([SPEECH, SPEECH])
    assert (output(pair) == output(SPEECH)).all() and (output(pair.T) == output(SPEECH)).all()


@pytest.mark.parametrize(
    "value",
    [
        *(SPEECH, b"RIFF", (RATE, SPEECH), (SPEECH, None), (SPEECH, 16), (SPEECH, float("nan"))),
        *((SPEECH.astype(np.int16), RATE), (np.zeros((80, 300)), RATE), ([[0.0], [0.0, 1.0]], RATE)),
    ],
)
def test_what_is_not_samples_and_a_rate_is_refused(value):
    with pytest.raises(BrokenOutput):
        TASK.receive(value)()


def test_chunks_need_one_rate():
    for chunks in ([], [output(FIRST), output(REST, 24_000)]):
        with pytest.raises(BrokenOutput):
            TASK.join(chunks)


def test_an_output_is_saved_exactly_and_handed_on_at_16_khz(tmp_path):
    TASK.save(data := output(SPEECH, 24_000), path := tmp_path / "0.wav")
    samples, rate = soundfile.read(path, dtype="float32")
    assert rate == 24_000 and (samples == SPEECH).all() and (TASK.read(path) == data).all()
    later = TASK.as_input(data)
    assert later.dtype == np.float32 and later.shape == pytest.approx((len(SPEECH) * 2 / 3,), abs=1)
    assert Sound.of_wav(data).rate == 24_000


def test_a_varied_text_takes_the_same_work():
    varied = {TASK.varied(TEXTS[0], number) for number in range(20)}
    assert len(varied - {TEXTS[0]}) == 20 and {letters(one) for one in varied} == {letters(TEXTS[0])}
    assert TASK.varied("Yes.", 1234567) != "Yes."


def test_texts(tmp_path):
    assert len(TASK.inputs("mini-tts").samples) == 30
    (path := tmp_path / "texts.csv").write_text("text,seed\nHello there.,3\n")
    found = TASK.inputs(str(path))
    assert found.samples[0].inputs == {"prompt": "Hello there."} and len(found.warnings) == 1
    path.write_text("text\nHello.\n***\n")
    with pytest.raises(InputError):
        TASK.inputs(str(path))
