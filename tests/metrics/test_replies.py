import pytest

from genbench import metrics
from genbench.core.records import Sample, Scores
from genbench.metrics import replies


def score(name, reply, **reference):
    shares = replies.ReplyChecker().shares(Sample(index=0, reference=reference), {"text": reply, "loop": 0})
    return shares[name][0] if name in shares else None


@pytest.mark.parametrize(
    ("reply", "right", "expected"),
    [
        ("The Pacific Ocean.", "pacific ocean", 100),
        ("<think>Lyon?</think> Paris", "Paris", 100),
        ("1,000", "1000", 100),
        ("-4", "4", 0),
        ("1.5", "15", 0),
        ("C++", "C", 0),
        ("B", "A", 0),
        ("Paris or Lyon", "Paris", 0),
        ("anything", "an answer of far more than five words", None),
    ],
)
def test_exact_match(reply, right, expected):
    assert score("exact_match", reply, text=right) == expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ('<tool_call>{"name": "bash", "arguments": {"cmd": "cd /a; python -V"}}</tool_call>', 100),
        ('{"name": "bash", "parameters": {"cmd": "echo \'a; cd\' | python"}}', 100 / 3),
        ("<function=bash>\n<parameter=cmd>\ncd x\n</parameter></function>", 50),
        ('<tool_call>{"name": "bash", "arguments": {"cmd": "cd', 0),
        ('{"name": "search", "arguments": {}}', 0),
    ],
)
def test_tool_calls_are_compared_by_their_executables(reply, expected):
    call = {"function": {"name": "bash", "arguments": '{"cmd": "cd src && A=1 /usr/bin/python3 -m pytest"}'}}
    assert score("tool_call_match", reply, tool_calls=[call]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ("a b c", "a b c", (300, 3)),
        ("a b x y z", "a b c d e", (200, 3)),
        ("a", "a b", (100, 2)),
        ("你好吗", "你好啊", (200, 3)),
    ],
)
def test_words_are_compared_only_until_two_replies_part(ours, theirs, expected):
    empty = Scores(command="", judges={}, inputs="", outputs="", samples=[0], per_sample={"reply_length": {}})
    both = metrics.paired(empty.replace(texts={0: ours}), empty.replace(texts={0: theirs}))
    assert [one.per_sample["agreement"][0] for one in both] == [expected, (100 * expected[1], expected[1])]
