"""Texts whose entities are ranges of characters, as doccano, spaCy, Label Studio and Prodigy write them."""

import ast
import json
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from samestep.data.tables.cells import is_empty
from samestep.data.text.sentences import cut, located_words, unspaced_cuts
from samestep.data.text.tagged_tables import SentenceTable
from samestep.data.text.tags import OUTSIDE, TaggedSentence
from samestep.data.text.tokens import Source, remark_notes
from samestep.errors import UserError

WRITTEN = re.compile(r"""\s*(\[\s*[\[({]|\{\s*["'])""")  # how a cell of text begins that holds spans
FIELDS = (("start", "start_offset"), ("end", "end_offset"), ("label", "labels", "type", "entity", "tag"))
# Other programs count some characters otherwise: the pattern, and what each match counts for.
COUNTINGS = {
    "an emoji as two characters": (r"[^\0-\uffff]", 2),
    "CR LF as one character": (r"\r(?=\n)", 0),
    "a letter and its accent as one character": (r".(?=[\u0300-\u036f])", 0),
}
STRAY_LETTER = re.compile(r"[^\uac00-\ud7a3]")  # In Korean, a syllable that follows a name is a particle.
NOT_ACCEPTED = "not annotated, or not accepted"


class Span(NamedTuple):
    start: int
    end: int
    kind: str
    text: str | None = None  # what it covers, if the file says so

    def __str__(self) -> str:
        return f"[{self.start}, {self.end}, {self.kind!r}]"


def holds_spans(cell: Any) -> bool:
    if isinstance(cell, list):
        return any(isinstance(item, list | dict) for item in cell)
    return isinstance(cell, dict) or bool(WRITTEN.match(str(cell)))


def text_within(cell: Any) -> Any:
    """Label Studio has the text in an object."""
    return cell.get("text", cell) if isinstance(cell, dict) else cell


class Slips:
    """Some spans do cut a word. But if a whole file's do, it counts positions in another way."""

    def __init__(self) -> None:
        self.before: set[str] = set()  # the first letters of what spans leave of their first words
        self.after: set[str] = set()  # and of their last words
        self.cutting: Counter[bool] = Counter()  # spans, by whether they cut a word
        self.may_count_words = True

    def check(self, name: str) -> None:
        if len(self.after) > 1 and all(map(STRAY_LETTER.fullmatch, self.after)):
            problem = "every span ends one character before its word does"
        elif len(self.before) > 1 and all(len(rest) == 1 for rest in self.before):
            problem = "every span begins one character after its word does"
        elif self.may_count_words and self.cutting[True] > self.cutting[False]:
            problem = "most spans cut a word, and all could be positions of words"
        else:
            return
        raise UserError(f"in {name}, {problem}. Count characters from 0, and end each span after its last one.")


class SpanRows(SentenceTable):
    remarks: Counter[str]  # of the latest pass, as in `Encoded`

    def source(self, rows: Callable[[], Iterator[list[Any]]]) -> Source:
        source = super().source(rows)
        return source._replace(
            notes=lambda: source.notes() + remark_notes(self.remarks, source.name),
            first_rows=lambda: (is_accepted for *_, is_accepted in self._rows()),
        )

    def sentences(self) -> Iterator[TaggedSentence]:
        """Words are cut as those of a raw text are, and also wherever a span begins or ends."""
        self.remarks = Counter()
        slips = Slips()
        for where, cell, entities, is_accepted in self._rows():
            if not is_accepted:
                self.table.left_out[NOT_ACCEPTED] += 1
                continue
            if isinstance(cell, list):
                raise UserError(f"{where}: spans count characters, so data.text_column must name a text, not a list.")
            text = "" if is_empty(cell) else self.table.text(cell, self.text_column, where)
            cuts = unspaced_cuts(text)
            edges = {edge for word in located_words(cut(text, cuts))[1] for edge in word}
            spans = self._placed(_spans(entities, where), text, edges, where)
            inside = {edge for span in spans for edge in span[:2]} - edges
            if inside:
                self.remarks["have a span that begins or ends inside a word, which `predict` keeps whole"] += 1
            sentence = cut(text, [*cuts, *inside])
            words = located_words(sentence)[1]
            tags = [OUTSIDE] * len(words)
            for span in spans:
                first, end = (bisect_left(words, (edge,)) for edge in span[:2])
                tags[first:end] = [f"B-{span.kind}", *[f"I-{span.kind}"] * (end - first - 1)]
                slips.before.add(text[slice(*words[first - 1])][:2] if span.start in inside else "")
                slips.after.add(text[slice(*words[end])][:2] if span.end in inside else "")
                slips.cutting[not inside.isdisjoint(span[:2])] += 1
                slips.may_count_words = slips.may_count_words and span.end <= len(words) - len(inside)
            yield TaggedSentence(sentence, tags, places=[where] * len(tags))
        slips.check(self.table.name)

    def _rows(self) -> Iterator[tuple[str, Any, Any, bool]]:
        """Where each row is, its text, its entities, and whether Prodigy or Label Studio has it as accepted."""
        records = self.table.records(self.text_column, optional=(self.label_column, "answer"))
        for where, (cell, entities, answer) in records:
            entities = _parsed(entities, where)
            is_accepted = answer not in ("reject", "ignore")
            if isinstance(entities, list) and all(isinstance(each, dict) and "result" in each for each in entities):
                results = [each["result"] for each in entities if not each.get("was_cancelled")]
                if results[1:]:
                    raise UserError(f"{where}: the text is annotated {len(results)} times. Keep one annotation.")
                is_accepted = is_accepted and (bool(results) or not (entities or isinstance(cell, dict)))
                entities = [item for result in results for item in result if "value" in item and _is_region(item)]
            yield where, text_within(cell), entities, is_accepted

    def _placed(self, spans: list[Span], text: str, edges: set[int], where: str) -> list[Span]:
        """In order, without spaces at their ends, and counted as Python counts unless only another counting fits."""

        def fits(span: Span) -> bool:
            covered = text[span.start : span.end]
            if span.text is not None:
                return span.end <= len(text) and covered.split() == span.text.split()
            return span.start in edges and span.end in edges and covered == covered.strip()

        if not all(map(fits, spans)):
            for name, (pattern, size) in COUNTINGS.items():
                moved = _recounted(spans, text, pattern, size)
                if moved and all(map(fits, moved)):
                    self.remarks[f"have spans that count {name}"] += 1
                    spans = moved
                    break
        trimmed = set()
        for span in spans:
            covered = text[span.start : span.end]
            if not 0 <= span.start < span.end <= len(text) or not covered.strip():
                raise UserError(f"{where}: the span {span} is empty, or not within {len(text)} characters. Fix it.")
            if span.text is not None and not fits(span):
                raise UserError(f"{where}: the span {span} covers {covered[:40]!r}, not {span.text[:40]!r}. Fix it.")
            start = span.end - len(covered.lstrip())
            trimmed.add(Span(start, start + len(covered.strip()), span.kind))
        ordered = sorted(span for span in trimmed if span.kind != OUTSIDE)
        for first, second in pairwise(ordered):
            if second.start < first.end:
                raise UserError(f"{where}: the spans {first} and {second} overlap, and a word has one tag. Keep one.")
        return ordered


def _is_region(item: dict[str, Any]) -> bool:
    """Label Studio also lists choices and comments."""
    return item.get("type", "labels") == "labels"


def _recounted(spans: list[Span], text: str, pattern: str, size: int) -> list[Span]:
    """Where the spans lie if each match of `pattern` was counted as `size` characters. Empty if one lies nowhere."""
    sizes = [1] * len(text)
    for match in re.finditer(pattern, text):
        sizes[match.start()] = size
    ours: dict[int, int] = {}
    for position, theirs in enumerate(accumulate(sizes, initial=0)):
        ours.setdefault(theirs, position)
    if not all(span.start in ours and span.end in ours for span in spans):
        return []
    return [span._replace(start=ours[span.start], end=ours[span.end]) for span in spans]


def _parsed(cell: Any, where: str) -> Any:
    """A cell of text holds JSON, or a list as Python writes it."""
    if not isinstance(cell, str):
        return cell or []
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(cell.strip() or "[]") or []
        except (ValueError, SyntaxError, TypeError):
            continue
    raise UserError(f'{where}: {cell[:60]!r} is no list of spans such as [[0, 5, "PER"]]. Fix it.')


def _spans(entities: Any, where: str) -> list[Span]:
    if isinstance(entities, dict) and "entities" in entities:  # spaCy
        entities = entities["entities"] or []
    elif isinstance(entities, dict) and all(isinstance(field, list) for field in entities.values()):  # `datasets`
        entities = [dict(zip(entities, fields, strict=False)) for fields in zip(*entities.values(), strict=False)]
    if not isinstance(entities, list | tuple):
        entities = [entities]
    return [_span(item, where) for item in entities]


def _span(item: Any, where: str) -> Span:
    fields, text = item, None
    if isinstance(item, dict):
        named = item["value"] if isinstance(item.get("value"), dict) else item  # Label Studio
        fields = [next((named[name] for name in names if name in named), None) for names in FIELDS]
        text = named.get("text")
    match fields:
        case [start, end, str() | int() as kind] | [start, end, [str() as kind]] if str(kind).strip():
            if all(re.fullmatch(r"-?\d+(\.0)?", str(edge)) for edge in (start, end)):
                covered = text if isinstance(text, str) else None
                return Span(int(float(start)), int(float(end)), str(kind).strip(), covered)
    raise UserError(
        f"{where}: {str(item)[:80]} is no span with one type. Write [start, end, type], or an object with start, end "
        "and label."
    )
