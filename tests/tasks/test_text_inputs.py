import json

import pytest

from genbench.core.errors import InputError
from genbench.tasks import text_inputs

ARGUMENTS = '{"city": "Oslo"}'
CALL = {"id": "call00000", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Is it raining?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "rain", "tool_call_id": "call00000"},
    {"role": "assistant", "content": "Yes."},
]
SHAREGPT = [
    {"from": "human", "value": "Is it raining?"},
    {"from": "function_call", "value": json.dumps({"name": "weather", "arguments": {"city": "Oslo"}})},
    {"from": "observation", "value": "rain"},
    {"from": "gpt", "value": "Yes."},
]
EDGE = [
    {"_type": "dataset_metadata", "version": 1},
    {"conversation_id": "1", "turn": 1, "role": "user", "content": "Is it raining?", "system": "Be brief."},
    {"conversation_id": "1", "turn": 4, "role": "assistant", "content": "Yes."},
    {"conversation_id": "1", "turn": 2, "role": "assistant", "content": None, "tool_calls": [CALL]},
    {
        "conversation_id": "1",
        "turn": 3,
        "role": "tool",
        "tool_results": [{"tool_call_id": "call00000", "content": "rain"}],
    },
]


@pytest.fixture
def load(tmp_path):
    def read(content, name="inputs.jsonl"):
        text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
        (tmp_path / name).write_text(text)
        return text_inputs.load(str(tmp_path / name))

    return read


@pytest.mark.parametrize(
    "rows", [[{"messages": CHAT}], [{"system": "Be brief.", "conversations": SHAREGPT}], EDGE]
)
def test_each_form_of_a_conversation_gives_the_same_turns(load, rows):
    first, second = load(rows).samples
    assert first.inputs == {"prompt": "Is it raining?", "messages": CHAT[:2], "conversation": "1", "turn": 1}
    assert (first.reference, second.reference) == ({"tool_calls": [CALL]}, {})
    assert (second.inputs["messages"], second.inputs["turn"]) == (CHAT[:4], 2)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'Question,Answer\n"Add:\n\n1, 2",3\n'),
        ("a.jsonl", [{"instruction": "Add:", "input": "1, 2", "output": 3}]),
        ("a.jsonl", [{"prompt": "Add:\n\n1, 2", "context": None, "answers": ["3"]}]),
        (
            "a.jsonl",
            [
                {
                    "messages": [
                        {"role": "user", "content": "Add:\n\n1, 2"},
                        {"role": "assistant", "content": "3"},
                    ]
                }
            ],
        ),
        (
            "a.jsonl",
            [
                {
                    "input": [{"role": "user", "content": [{"type": "text", "text": "Add:\n\n1, 2"}]}],
                    "ideal": "3",
                }
            ],
        ),
    ],
)
def test_each_form_of_a_right_answer(load, name, content):
    (sample,) = load(content, name).samples
    assert (sample.inputs, sample.reference) == ({"prompt": "Add:\n\n1, 2"}, {"text": "3"})


@pytest.mark.parametrize("content", [{"messages": CHAT}, CHAT, [{"messages": CHAT}]])
def test_a_json_file_may_hold_one_chat_or_a_list(load, content):
    assert len(load(json.dumps(content, indent=1), "chat.json").samples) == 2


def test_what_is_left_out_is_named(load):
    found = load([{"prompt": "Hi", "temperature": 1}, {"prompt": "", "temperature": 1}])
    assert (len(found.samples), len(found.warnings)) == (1, 2)


@pytest.mark.parametrize(
    "row",
    [
        {"title": "Hi"},
        {"messages": "Hi"},
        {"messages": ["Hi"]},
        {"messages": [{"role": "narrator", "content": "Hi"}]},
        {"messages": [{"role": "assistant", "content": "Hi"}]},
        {"messages": [{"role": "user", "text": "Hi"}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
        {"messages": [CHAT[1], {"role": "assistant", "tool_calls": [{"id": "1"}]}]},
        {"prompt": "Hi", "tools": [{"function": "weather"}]},
    ],
)
def test_a_bad_row_is_refused_by_its_line(load, row):
    with pytest.raises(InputError, match="line 1"):
        load([row])


def test_histories_past_the_limit_are_refused(load, monkeypatch):
    monkeypatch.setattr(text_inputs, "MAX_CHARACTERS", 200)
    with pytest.raises(InputError):
        load([{"messages": CHAT}])
