"""Finds the final answer in a reply or in a worked solution. Every checker gets what this finds."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from esopt.rl import reply_format
from esopt.rl.tasks import quantities

_LABEL = re.compile(
    r"(?:^[^\w\n]{0,20}(?:final[ \t]+)?|(?<=[.!?] )\**|\**\bfinal[ \t]+)answer[ \t*]*:"
    r"|^[^\w\n]{0,20}(?:final[ \t]+)?answer[ \t*]*$"  # A heading.
    r"|(?:^|(?<= ))####[ \t]*(?=[-$]*\d(?!\d*\. \w)|\S.*\Z(?<!answer))",  # GSM8K's, but no heading.
    re.IGNORECASE | re.MULTILINE,
)
_PHRASE = re.compile(r"\b(?:the|my) (?:final |correct )?answer is\b:?", re.IGNORECASE)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
_DISPLAYED = re.compile(r"(?:\\\[|\$\$)\s*\n(.*?)(?:\\\]|\$\$)", re.DOTALL)
_BOLD = re.compile(r"(?<![\w)])\*\*(\S.*?)\*\*")
_WRAPPED = re.compile(
    r"""(?:`+([^`]+)`+|\*([^*]+)\*|"([^"]+)"|'([^']+)'|\u201c(.+)\u201d|\u00ab(.+)\u00bb|\$+((?:\\\$|[^$])+)\$+"""
    r"|\\[(\[]((?:(?!\\[)\]]).)+)\\[)\]]|\\text\w*\{([^{}]+)\})[.!]?",
    re.DOTALL,
)
_FLOURISH = re.compile(r"\s*(?:I hope it is correct\.?|[\u2600-\u27bf\ufe0f\U0001f300-\U0001faff]+)$")
_DELIMITERS = re.compile(r"\\[][(),; ]|\\q?quad|\\text|[${}*]")
# Between two answers that are both meant: a list, or a hedge.
_LISTING = re.compile(r"[\s,;]*(?:and\b\s*)?(?:\w+\s*=\s*)?|.{0,40}\b(?:or|maybe|perhaps|possibly)\b(?! rather).{0,40}")
_OR_AFTER = re.compile(r"[\s,(]*or\b(?! rather| equivalently).*\d.*")
_OR_BEFORE = re.compile(r"(-?[\d.]*\d)[\s,]*or\s*$")
_LONGEST_LIST = 20


class _Marked(NamedTuple):
    start: int
    end: int
    content: str


def final_answer(reply: str) -> str | None:
    """Outside any reasoning, the last of: a box, answer tags, "Answer:" and "####". Failing those, "the answer is".

    Answers that are offered side by side are all returned, with commas between them, so that a hedge earns nothing.
    """
    text = reply_format.without_reasoning(reply)
    tags = [_Marked(*tag.span(), tag[1]) for tag in reply_format.ANSWER.finditer(text)]
    boxes, labels = list(_boxes(text)), list(_LABEL.finditer(text)) or list(_PHRASE.finditer(text))
    label = labels[-1] if labels else None
    marked = max(boxes, tags, key=lambda found: found[-1].start if found else -1)
    if not marked:
        return label and _after(label, text)
    is_later = label and label.re is _LABEL and label.start() > marked[-1].start
    return (label and is_later and _after(label, text)) or _with_neighbours(marked, text)


def unwrapped(answer: str) -> str:
    """Without the emphasis, quotation marks or math delimiters around it."""
    answer = (_FLOURISH.sub("", answer) or answer).strip()
    answer = _BOLD.sub(r"\1", answer.removesuffix(".") if answer.endswith("**.") else answer)
    while wrapped := _WRAPPED.fullmatch(answer):
        answer = wrapped[wrapped.lastindex or 0].strip()
    return answer


def is_boxed(text: str) -> bool:
    return any(_boxes(text))


def _boxes(text: str) -> Iterator[_Marked]:
    for box in list(_BOX.finditer(text))[-_LONGEST_LIST:]:
        depth = 1
        for brace in _BRACE.finditer(text, box.end()):
            if not (depth := depth + (brace[0] == "{") - (brace[0] == "}")):
                yield _Marked(box.start(), brace.end(), text[box.end() : brace.start()])
                break


def _after(label: re.Match[str], text: str) -> str:
    rest = text[label.end() :].partition("</answer>")[0]
    if label[0].count("**") % 2:  # The label's emphasis ends after it.
        rest = rest.replace("**", "", 1)
    displayed = _DISPLAYED.match(rest := rest.strip())
    return _unlabelled(displayed[1] if displayed else rest.partition("\n")[0])


def _unlabelled(stated: str) -> str:
    again = _PHRASE.match(stated := stated.strip()) or _LABEL.match(stated)
    return unwrapped((stated[again.end() :] if again else "") or stated)


def _with_neighbours(marked: list[_Marked], text: str) -> str:
    def prose(start: int, end: int | None) -> str:
        return " ".join(_DELIMITERS.sub(" ", text[start:end]).split())

    first = len(marked) - 1
    while first and marked[first - 1].end <= marked[first].start:
        if not _LISTING.fullmatch(prose(marked[first - 1].end, marked[first].start)):
            break
        first -= 1
    answers = [_unlabelled(each.content) for each in marked[first:]]
    start, end = marked[first].start, marked[-1].end
    after = prose(end, end + len(text[end : end + 80].partition("\n")[0])).removesuffix(".").strip()
    if quantities.is_known_unit(after):
        answers[-1] += f" {after}"
    elif _OR_AFTER.fullmatch(after):
        answers.append(after.strip(" ,()").removeprefix("or").strip())
    if before := _OR_BEFORE.search(prose(max(start - 40, 0), start)):
        answers.insert(0, before[1])
    return ", ".join(dict.fromkeys(answers))
