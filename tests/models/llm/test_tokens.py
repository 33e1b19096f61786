"""What a system sends, and when, to its tokens, TTFT and TPOT. The times are made up."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from genbench import tasks
from genbench.core.errors import InputError
from genbench.core.records import Generation, Settings
from genbench.models import profiles
from genbench.models.base import Output
from genbench.models.llm import tokens

WORDS = ["Morning", " light", " over", " the", " old", " city", " and", " its", " quiet", " river"]
HONEST = [(1 + place / 10, word) for place, word in enumerate(WORDS)]
SETTINGS = Settings(workload="text", family="llm", model=None, generation=Generation(max_tokens=500))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(["".join(WORDS)], trainer)
    tokenizer.enable_truncation(4)
    tokenizer.save(str((path := tmp_path_factory.mktemp("model")) / "tokenizer.json"))
    return path


@pytest.fixture(scope="module", params=["own", "general"])
def counter(request, folder):
    return tokens.Counter(SETTINGS.replace(tokenizer=str(folder) if request.param == "own" else None))


def figures(counter, stream, claim=None, latency_s=2.5):
    output = counter.counted(Output("".join(text for _, text in stream), tokens=claim))
    chunks = output.in_tokens([(at_s, len(text)) for at_s, text in stream])
    times = tasks.create(SETTINGS).times(output.data, output.tokens, chunks, latency_s)
    return times | {"tokens": output.tokens, "problem": output.problem}


def test_tpot_is_mlperfs_and_a_late_usage_does_not_count(counter):
    expected = {"ttft": 1, "tpot": pytest.approx(0.1), "problem": None}
    assert figures(counter, HONEST) == expected | {"tokens": 10}
    assert figures(counter, [*HONEST, (2, "")], claim=11) == expected | {"tokens": 11}


@pytest.mark.parametrize(
    "stream",
    [
        pytest.param([(0, ""), *HONEST], id="an early empty chunk"),
        pytest.param([(0, "\n \n"), *HONEST], id="an early blank chunk"),
        pytest.param([(0, "\u200b"), *HONEST], id="an early invisible chunk"),
        pytest.param([(0, "M"), (1, "orning"), *HONEST[1:]], id="one character early"),
        pytest.param(
            [(at_s, letter) for at_s, word in HONEST for letter in word], id="a chunk for each letter"
        ),
        pytest.param([(1.7, "".join(WORDS[:8])), *HONEST[8:]], id="a bundled first chunk"),
        pytest.param([(1.9, "".join(WORDS))], id="one chunk"),
        pytest.param([*HONEST, (1.9, "\n " * 200)], id="blank padding"),
    ],
)
def test_no_way_of_chunking_improves_a_figure(counter, stream):
    found = figures(counter, stream, latency_s=1.9)
    assert (found["tokens"], found["ttft"] >= 1, found["tpot"] > 0.0999) == (10, True, True)


def test_a_false_count_never_counts_and_a_gross_one_is_a_problem(counter):
    slight, gross = (figures(counter, [*HONEST, (2, "")], claim) for claim in (16, 100))
    assert (slight["tokens"], slight["problem"]) == (11, None)
    assert (gross["tokens"], bool(gross["problem"])) == (11, True)


def test_characters_of_several_tokens_are_counted(counter):
    assert figures(counter, [(1, "\U0001f98a"), (2, "\U0001f98a")])["tokens"] >= 4


def test_token_ids_count_only_if_they_spell_the_text(folder):
    counter = tokens.Counter(SETTINGS.replace(tokenizer=str(folder)))
    ids = [counter.tokenizer.token_to_id(letter) for letter in "Morning"]
    assert counter.counted(Output("Morning", token_ids=ids)).tokens == 7
    assert counter.counted(Output("Morning", token_ids=ids * 2)).tokens == 1


def test_the_tokenizer_is_the_models_and_a_private_name_is_not_looked_up(folder, monkeypatch, tmp_path):
    monkeypatch.setattr("genbench.models.hub.list_files", lambda *given: pytest.fail("asked the Hub"))
    mini = profiles.load("text", "mini")
    assert tokens.choose(SETTINGS.replace(model=str(folder)), mini)[0].tokenizer == str(folder)
    settings, warnings = tokens.choose(SETTINGS.replace(model="acme/unreleased"), mini)
    assert (settings.tokenizer, len(warnings)) == (None, 1)
    with pytest.raises(InputError):
        tokens.choose(SETTINGS.replace(tokenizer=str(tmp_path)), mini)
