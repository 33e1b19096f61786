"""What a report is made of. A report is a list of blocks, and a section is a function that returns some.

`terminal.show`, `markdown.render` and `pages.document` each take the same list. A string is always shown as text
and never as markup, so a block may hold whatever a user wrote. An empty block shows nothing, and a table leaves out
each column that no row fills. Only a page shows charts, galleries, bars and links.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

Interval = tuple[float, float]
# A verdict's colour (`ungated` is also that of a caution), or grey for what matters less.
Tone = Literal["", "pass", "ungated", "fail", "incomplete", "soft"]
Form = Literal["terminal", "markdown", "page"]


@dataclass(frozen=True)
class Span:
    """Text with a look of its own. A `badge` is a verdict's coloured pill, and `ins` and `del` mark words."""

    text: str
    tone: Tone = ""
    style: Literal["", "bold", "badge", "code", "ins", "del"] = ""
    link: str = ""  # a file relative to the page, or #ANCHOR


Text = str | Span | tuple[str | Span, ...]  # a tuple's parts are joined with nothing between them


def spans(text: Text) -> list[Span]:
    """Return the parts of a text that are not empty."""
    parts = text if isinstance(text, tuple) else (text,)
    return [span for part in parts if (span := Span(part) if isinstance(part, str) else part).text]


def words(text: Text) -> str:
    """Return a text without its look."""
    return "".join(span.text for span in spans(text))


@dataclass(frozen=True)
class Heading:
    text: Text
    level: int = 2  # 1 is the page's title, and 3 the smallest
    anchor: str = ""


@dataclass(frozen=True)
class Verdict:
    """The answer, in a coloured box: its `word` in that colour, the figure that matters, and the reasons."""

    word: str
    tone: Tone
    headline: str = ""
    lines: Sequence[Text] = ()


@dataclass(frozen=True)
class Sentence:
    text: Text
    tone: Tone = ""


@dataclass(frozen=True)
class Command:
    """A command or a path, after the words that lead to it. It is never folded, so that it can be copied."""

    lead: str
    line: str


@dataclass(frozen=True)
class Items:
    """A list. With the tone `soft` it is in small print, as footnotes are."""

    items: Sequence[Text]
    tone: Tone = ""
    numbered: bool = False


@dataclass(frozen=True)
class Facts:
    """Labels and their values. A value that is a list has a line for each item, and an empty one is left out."""

    rows: Sequence[tuple[Text, Text | list[Text] | list[str]]]

    def filled(self) -> list[tuple[Text, list[Text]]]:
        """Return each label that has a value, with the value's lines."""
        rows = ((label, value if isinstance(value, list) else [value]) for label, value in self.rows)
        return [(label, kept) for label, lines in rows if (kept := [one for one in lines if spans(one)])]


@dataclass(frozen=True)
class Tile:
    label: str
    value: str
    detail: str = ""


@dataclass(frozen=True)
class Tiles:
    """Headline figures: large on a page, and a line each elsewhere."""

    tiles: Sequence[Tile]

    def as_facts(self) -> Facts:
        return Facts(
            [
                (one.label, (Span(one.value, style="bold"), one.detail and f" ({one.detail})"))
                for one in self.tiles
            ]
        )


@dataclass(frozen=True)
class Bar:
    """A bar in a table's cell. All the bars of a table share one scale."""

    value: float
    interval: Interval | None = None
    look: Literal["own", "other", "hatched"] = "own"


@dataclass(frozen=True)
class Cell:
    text: Text = ""
    under: Sequence[Text] = ()  # lines of small print
    bars: Sequence[Bar] = ()


@dataclass(frozen=True)
class Column:
    """A `name` says what its row is. A `number` is set to the right, and never folded."""

    title: str  # a terminal breaks it at each \n
    kind: Literal["text", "name", "number"] = "text"
    optional: bool = False  # a narrow terminal leaves these out, the last one first
    page_only: bool = False


@dataclass(frozen=True)
class Row:
    cells: Sequence[Text | Cell]
    remarks: Sequence[str] = ()  # under the row on a page, and elsewhere under the table by the row's name
    group: str = ""  # the title of the group of rows that begins here

    def cell(self, place: int) -> Cell:
        return cell if isinstance(cell := self.cells[place], Cell) else Cell(cell)


@dataclass(frozen=True)
class Table:
    columns: Sequence[Column]
    rows: Sequence[Row]
    small: bool = False

    def filled(self, page: bool = False) -> dict[int, Column]:
        """Return the columns to show, by their place."""
        return {
            place: column
            for place, column in enumerate(self.columns)
            if page or not column.page_only
            for cells in [[row.cell(place) for row in self.rows]]
            if any(spans(one.text) or any(map(spans, one.under)) or (page and one.bars) for one in cells)
        }

    def remarks(self) -> Items:
        """Return each remark once, after the names of the rows that it is about."""
        place = next((place for place, column in enumerate(self.columns) if column.kind == "name"), 0)
        names: dict[str, list[str]] = {}
        for row in self.rows:
            for text in row.remarks:
                names.setdefault(text, []).append(words(row.cell(place).text))
        return Items([(Span(f"{', '.join(rows)}: ", "ungated"), text) for text, rows in names.items()])


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    label: str = ""  # written beside it, if there is room
    hint: str = ""  # shown on hovering
    tone: Tone = ""  # blue without one
    hollow: bool = False
    small: bool = False
    x_span: Interval | None = None
    y_span: Interval | None = None


@dataclass(frozen=True)
class Line:
    """Pairs of x and y. Of a very long line, only the highest point of each stretch is drawn."""

    pairs: Sequence[tuple[float, float]]
    label: str = ""  # in the legend
    colour: int = 0  # one of five
    style: Literal["solid", "dashed", "dots", "bar"] = "solid"


@dataclass(frozen=True)
class Axis:
    """With `auto`, the scale is logarithmic if the values span more than a factor of 30, and else fits them.

    `zero` starts at 0, and `zero-or-log` does so unless `auto` would be logarithmic. `date` takes Unix times.
    `count` has rows numbered from the top.
    """

    label: str
    scale: Literal["auto", "zero", "zero-or-log", "date", "count"] = "auto"
    marks: Sequence[tuple[str, float]] = ()  # dashed lines across the chart, each with its label


@dataclass(frozen=True)
class Chart:
    """Lines, labelled points with their intervals, and a histogram, in any mix. Neighbours stand side by side."""

    title: str
    x: Axis
    y: Axis
    note: str = ""
    lines: Sequence[Line] = ()
    points: Sequence[Point] = ()
    histogram: Sequence[float] = ()  # the values to count


@dataclass(frozen=True)
class Output:
    """One output. Each file is shown as its MIME type asks: as a video, a picture, a sound, or else a link."""

    title: Text = ""
    files: Sequence[str] = ()  # relative to the page, or data: URIs. Several stand in a strip
    text: Text = ""  # what a text output says
    details: Sequence[Text] = ()  # lines of small print
    poster: str = ""  # of a video


@dataclass(frozen=True)
class Gallery:
    """Outputs in a grid. With a `title`, it is one sample's outputs side by side, each under its own title."""

    outputs: Sequence[Output]
    title: Text = ""
    files: Sequence[str] = ()  # the sample's inputs, such as its recording


@dataclass(frozen=True)
class Group:
    """Blocks that belong together. On a page, neighbours that are `half` wide, and charts, stand side by side."""

    blocks: Sequence["Block"]
    only: Form | tuple[Form, ...] = ("terminal", "markdown", "page")
    folded: str = ""  # the words to click on to see them. A terminal shows them without the words
    open: bool = False  # whether it is unfolded at first
    half: bool = False

    def shown_in(self, form: Form) -> bool:
        return form in (self.only if isinstance(self.only, tuple) else (self.only,))


Block = Heading | Verdict | Sentence | Command | Items | Facts | Tiles | Table | Chart | Gallery | Group


def on_page(*inner: Block, half: bool = False) -> Group:
    return Group(inner, "page", half=half)


def as_text(report: Iterable[Block], form: Form) -> list[Block]:
    """Return what a terminal or Markdown shows. Tiles become facts, and neighbouring facts are joined."""
    shown: list[Block] = []
    for block in _ungrouped(report, form):
        if isinstance(block, Facts) and shown and isinstance(last := shown[-1], Facts):
            shown[-1] = Facts([*last.rows, *block.rows])
        elif not is_empty(block):
            shown.append(block)
    return shown


def _ungrouped(report: Iterable[Block], form: Form) -> Iterator[Block]:
    for block in report:
        if isinstance(block, Tiles):
            yield block.as_facts()
        elif isinstance(block, Group) and block.shown_in(form):
            folds = form == "markdown" and block.folded and not block.open
            yield from [block] if folds else _ungrouped(block.blocks, form)
        elif not isinstance(block, Chart | Gallery | Group):
            yield block


def is_empty(block: Block) -> bool:
    match block:
        case Sentence(text):
            return not spans(text)
        case Facts():
            return not block.filled()
        case Items([]) | Tiles([]) | Table(_, []) | Gallery([]):
            return True
    return False
