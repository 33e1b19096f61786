"""The inputs of text generation: prompts with or without right answers, chats, and recorded conversations.

A conversation becomes one sample for each turn that awaits a reply, with the recorded history before it.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from genbench.core import assets, cells
from genbench.core.errors import InputError
from genbench.core.records import AssetRecord, Sample
from genbench.core.tables import Row, choose_column, read_rows, unused_columns
from genbench.tasks import cnn_dailymail, files
from genbench.tasks.base import InputSet

BUNDLED = {"mini-text": "prompts/mini-text.txt"}
KNOWN = (*BUNDLED, cnn_dailymail.NAME)
MAX_CHARACTERS = 250_000_000  # of all the requests, each with its history

# Names of the columns, from the surest to the least sure.
PROMPTS = (("prompt", "prompts"), ("question", "instruction", "query"), ("input", "text"))
CHATS = ("messages", "conversations", "conversation")
ANSWERS = (
    ("answer", "answers", "reference", "expected", "ideal"),
    ("target", "completion", "output", "response"),
)
SYSTEMS = ("system", "system_prompt")
CONTEXTS = ("input", "context")  # what an instruction is to be applied to
EXTRAS = (*SYSTEMS, "tools", "group")
MESSAGE_ROW = ("conversation_id", "turn", "role", "content", "tool_calls", "tool_results")
MESSAGE_KEYS = ("name", "tool_call_id", "reasoning_content")

ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
    "human": "user",
    "observation": "tool",
}

Message = dict[str, Any]


@dataclass(frozen=True)
class Chat:
    row: Row  # its first, which holds any system prompt, tools and group
    messages: list[Message]
    answers: Sequence[str] = ()  # any of which is right
    name: str = ""


def load(source: str) -> InputSet:
    """Read a known set by its name, or else a file."""
    if cnn_dailymail.recognises(source):
        return cnn_dailymail.load(source)
    known = source in BUNDLED
    path = assets.bundled(BUNDLED[source]) if known else files.given_path(source, "prompts file", KNOWN)
    names = [*(name for tier in PROMPTS for name in tier), *CHATS, "role"]
    optional = ["id", "index", *(name for tier in ANSWERS for name in tier), *EXTRAS, *MESSAGE_ROW]
    rows = read_rows(path, names, optional)
    chats, used, warnings = _chats(path, rows)
    samples = tuple(_samples(path, chats))
    record = AssetRecord(sha256=assets.digest(path), pinned=known)
    warnings += unused_columns(path, rows, [*used, *EXTRAS])
    return InputSet(source if known else path.name, samples, None, {"prompts": record}, tuple(warnings))


def _chats(path: Path, rows: Sequence[Row]) -> tuple[list[Chat], list[str | None], list[str]]:
    """Return the file's chats, the columns that they came from, and warnings."""
    column, answers = choose_column(rows, CHATS, *PROMPTS), choose_column(rows, *ANSWERS)
    if choose_column(rows, ["role"]) and choose_column(rows, ["content"]) and column not in CHATS:
        return _from_message_rows(rows), [*MESSAGE_ROW, *MESSAGE_KEYS, "type"], []
    if column is None:
        raise InputError(
            f"{rows[0].where} has no `prompt` or `messages`, only {', '.join(rows[0].cells)}. Rename the field."
        )
    context = choose_column(rows, CONTEXTS) if column in PROMPTS[1] else None
    chats, empty = [], []
    for row in rows:
        if column not in row.cells and row.cells.keys() - {"id", "index"}:
            raise InputError(
                f"{row.where} has no `{column}`, as the other rows do. Add it or delete the row."
            )
        if column in CHATS or isinstance(row.cells.get(column), list):
            messages = [one for entry in _listed(row, column) for one in _messages(row.where, entry)]
        else:
            prompt = row.text(column) and "\n\n".join(filter(None, (row.text(column), row.text(context))))
            messages = [{"role": "user", "content": prompt}] if prompt else []
        if messages:
            chats.append(Chat(row, messages, _answers(row, answers)))
        else:
            empty.append(row)
    if not chats:
        raise InputError(f"{rows[0].where}: `{column}` is empty, here and in every row. Fill it in.")
    warnings = [
        f"Skipped {len(empty)} row(s) with no `{column}`; the first is {empty[0].where}." for _ in empty[:1]
    ]
    return chats, [column, answers, context], warnings


def _answers(row: Row, column: str | None) -> list[str]:
    """Return a cell's right answer, or its list of them, which SQuAD's layout has under `text`."""
    cell = row.cells.get(column or "")
    cell = cell["text"] if isinstance(cell, dict) and "text" in cell else cell
    listed = [
        str(one) if isinstance(one, bool) else one for one in (cell if isinstance(cell, list) else [cell])
    ]
    return [text for one in listed if (text := Row(row.where, {str(column): one}).text(column))]


def _from_message_rows(rows: Sequence[Row]) -> list[Chat]:
    """Read a file with one message in each row, as MLPerf's edge agent has."""
    grouped = defaultdict(list)
    for row in rows:
        if row.cells.get("type") != "dataset_metadata":
            grouped[row.text("conversation_id")].append(row)
    chats = []
    for name, own in grouped.items():
        if not name and len(grouped) > 1:
            raise InputError(f"{own[0].where} has no `conversation_id`, as the other rows do. Add it.")
        turns = [cells.whole_number(row, "turn", 0, 10**9) for row in own]
        if None not in turns:
            own = [row for _, row in sorted(zip(turns, own, strict=True), key=lambda pair: pair[0] or 0)]
        messages = [one for row in own for one in _messages(row.where, row.cells)]
        chats.append(Chat(own[0], messages, name=name))
    return chats


def _listed(row: Row, column: str) -> list[dict[str, Any]]:
    """Return a cell's list of objects, which a table holds as JSON text."""
    try:
        value = row.cells.get(column) or []
        value = json.loads(value) if isinstance(value, str) else value
        value = json.loads(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())
    except (ValueError, TypeError, RecursionError):
        value = None
    if not isinstance(value, list) or not all(isinstance(entry, dict) for entry in value):
        raise InputError(f"{row.where}: `{column}` is not a valid JSON list of objects. See docs/text.md.")
    return value


def _messages(where: str, entry: dict[str, Any]) -> list[Message]:
    """Return one recorded entry in OpenAI's shape. An entry with the results of several tools makes several."""
    row, speaker = Row(where, entry), entry.get("role") or entry.get("from")
    if not (role := ROLES.get(str(speaker).strip().lower())):
        raise InputError(f"{where}: a message has the role {speaker!r}. Use system, user, assistant or tool.")
    if results := _listed(row, "tool_results"):
        return [one for result in results for one in _messages(where, result | {"role": "tool"})]
    content, calls = entry.get("content", entry.get("value")), _listed(row, "tool_calls")
    if role == "user" and content is None:
        raise InputError(f"{where}: a message of the user's has no `content`. Add it, or rename its text.")
    if speaker == "function_call":  # one call or a list of them, as JSON text
        listed = content if str(content).lstrip()[:1] == "[" else f"[{_content(where, content)}]"
        content, calls = "", _listed(Row(where, {"value": listed}), "value")
    message: Message = {"role": role, "content": _content(where, content)}
    message |= {key: row.text(key) for key in MESSAGE_KEYS if row.text(key)}
    return [message | ({"tool_calls": [_call(where, call) for call in calls]} if calls else {})]


def _content(where: str, content: object) -> str:
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise InputError(f"{where}: a message holds more than text, such as an image. Take that out.")
        content = "\n".join(part["text"] for part in content)
    text = json.dumps(content, ensure_ascii=False) if isinstance(content, dict) else content
    return "" if text is None else str(text).encode(errors="replace").decode()


def _function(where: str, entry: dict[str, Any]) -> dict[str, Any]:
    """Return the function of a tool or of a call, which ShareGPT does not wrap."""
    function = entry.get("function", entry)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(
            f"{where}: a tool or a call of one has no function's name. Write it as OpenAI's API does."
        )
    return function


def _call(where: str, call: dict[str, Any]) -> dict[str, Any]:
    function = _function(where, call)
    named = {"name": function["name"], "arguments": _content(where, function.get("arguments") or {})}
    return {"id": call.get("id"), "type": "function", "function": named}


def _link_calls(messages: Sequence[Message]) -> None:
    """Give calls and their results the ids that servers demand, where the recording has none."""
    ids: list[str] = []
    answered = 0
    for message in messages:
        for call in message.get("tool_calls", ()):
            call["id"] = call["id"] or f"call{len(ids):05}"  # Mistral's template wants nine characters
            ids.append(call["id"])
        if message["role"] == "tool" and answered < len(ids):
            message.setdefault("tool_call_id", ids[answered])
            answered += 1


def _samples(path: Path, chats: Sequence[Chat]) -> Iterator[Sample]:
    turns = [_turns(chat) for chat in chats]
    # Single exchanges are an evaluation set, whose replies are right answers. A longer recording's are only history.
    recorded, index, characters = any(len(own) > 1 for own in turns), 0, 0
    for number, (chat, own) in enumerate(zip(chats, turns, strict=True), 1):
        system = next(filter(None, map(chat.row.text, SYSTEMS)), None)
        opening = [{"role": "system", "content": system}] if system else []
        tools = [
            {"type": "function", "function": _function(chat.row.where, tool)}
            for tool in _listed(chat.row, "tools")
        ]
        _link_calls(chat.messages)
        for turn, end in enumerate(own, 1):
            history, reply = [*opening, *chat.messages[:end]], next(iter(chat.messages[end : end + 1]), {})
            if (characters := characters + sum(len(one["content"]) + 30 for one in history)) > MAX_CHARACTERS:
                raise InputError(
                    f"{path} is over the limit of {MAX_CHARACTERS:,} characters, counting each turn with its "
                    "history. Give a part of it."
                )
            prompt = next((one["content"] for one in reversed(history) if one["role"] == "user"), "")
            inputs = {"prompt": prompt, "messages": history if len(history) > 1 else None, "tools": tools}
            if recorded:
                inputs |= {"conversation": chat.name or str(number), "turn": turn}
            said = "" if recorded or "tool_calls" in reply else reply.get("content") or ""
            right, *others = chat.answers or [said]
            reference = {"text": right, "other_texts": others, "tool_calls": reply.get("tool_calls")}
            yield Sample(
                index=index,
                inputs={name: value for name, value in inputs.items() if value or name == "prompt"},
                reference={name: value for name, value in reference.items() if value},
                group=chat.row.text("group"),
            )
            index += 1


def _turns(chat: Chat) -> list[int]:
    """Return how many messages each request holds. With a right answer, the whole chat is one request."""
    roles = [*(message["role"] for message in chat.messages), "assistant"]
    ends = [
        end
        for end in range(1, len(roles))
        if roles[end - 1] in ("user", "tool") and roles[end] == "assistant"
    ]
    if not ends:
        raise InputError(
            f"{chat.row.where}: no message of the user's awaits a reply. Add one, or delete the row."
        )
    return ends[-1:] if chat.answers else ends
