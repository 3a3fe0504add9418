"""Whether two answers are the same mathematics. Nothing is rounded, and no unit or letter is dropped."""

import functools
import re
from collections.abc import Callable
from fractions import Fraction

from esopt.rl.tasks import extraction, moments, quantities, symbolic

_LONGEST, _MOST_ITEMS = 1000, 30
_SENTENCE = re.compile(
    r"(?!.*(?:\bnot\b|n't|\bnever\b))(?:[^\W\d][\w']*,? ){1,12}"
    r"(?:is|are|was|were|be|equals|has|have|makes|costs):? (.+)"
)
_WORDS = re.compile(r"[^\W\d_]+(?:\s+[^\W\d_]+)*")
_NAME = re.compile(r"\\?[a-zA-Z]+(?:_\{?\w+\}?)?(?:\(\w\))?|\([a-z](?:, ?[a-z])+\)")
_RATIO = re.compile(r"[\d.]+(?: *: *[\d.]+)+")
_ITEMS = r"\\cup(?![a-z])|,?\s+(?:and|or)\s|;|,(?!\d{3}(?!\d))|(?<!\d),"  # Not the comma of thousands.
_BRACKETED = re.compile(r"([(\[])(.*)([)\]])")
_SET = re.compile(r"\\?\{(.*?)\\?\}")
_ASKS_FOR_A_RATIO = re.compile(r"\b(?:ratios?|odds)\b", re.IGNORECASE)
_ASKS_FOR_AN_ORDER = re.compile(
    r"\b(?:(?<!any )(?<!in )order(?!ed)|sort|arrange|respectively|(?:least|smallest|largest|greatest) to)\b",
    re.IGNORECASE,
)


def as_asked(answer: str, question: str) -> str:
    """Spells out what only the question tells: that 2:10 is no time of day, or that the order in a list counts."""
    if _RATIO.fullmatch(text := extraction.unwrapped(answer).removesuffix(".")):
        return re.sub(" *: *", " : ", text) if _ASKS_FOR_A_RATIO.search(question) else answer
    items = _split(text, _ITEMS) if "," in text and _ASKS_FOR_AN_ORDER.search(question) else []
    return f"({', '.join(items)})" if len(items) > 1 else answer


@functools.lru_cache(maxsize=2**14)
def equal(prediction: str, answer: str) -> float:
    if max(len(prediction), len(answer)) > _LONGEST:
        return float(prediction.split() == answer.split())
    one, other = (quantities.respelt(extraction.unwrapped(text)) for text in (prediction, answer))
    sentence = _SENTENCE.fullmatch(one)
    return float(_same_lists(one, other) or bool(sentence and _same_lists(sentence[1], other)))


def _split(text: str, separator: str) -> list[str]:
    """At the separators outside all brackets."""
    parts, depth, start = list[str](), 0, 0
    for found in re.finditer(rf"({separator})|([(\[{{])|[)\]}}]", text):
        if found[1] is None:
            depth += 1 if found[2] else -1
            if depth < 0:
                return [text]
        elif not depth:
            parts, start = [*parts, text[start : found.start()].strip()], found.end()
    return [*parts, text[start:].strip()]


def _items(text: str) -> list[str]:
    """Of a list, a set or a union, in which order does not count."""
    if (inside := _SET.fullmatch(text)) and len(members := _split(inside[1], ",")) > ("\\" not in text[:1]):
        items = members
    else:
        items = _split(text, _ITEMS)
    return list(dict.fromkeys(item.replace(r"\pm", sign) for item in items for sign in "+-"))


def _same_lists(one: str, other: str) -> bool:
    if not (one and other) or one == other:
        return bool(one and other)
    if (verdict := moments.same(one, other)) is not None:
        return verdict
    left, right = _items(one), _items(other)
    if len(left) != len(right) or len(left) > _MOST_ITEMS:
        return False
    return all(any(_same(a, b) for b in right) for a in left) and all(any(_same(a, b) for a in left) for b in right)


@functools.lru_cache(maxsize=2**10)
def _same(one: str, other: str) -> bool:
    for compare in _COMPARISONS:
        if (verdict := compare(one, other)) is not None:
            return verdict
    return _same_quantities(one, other)


def _same_text(one: str, other: str) -> bool | None:
    left, right = (re.sub(r"(?<!\d)\s|\s(?!\d)", "", text) for text in (one, other))
    if left == right:
        return True
    left, right = (re.sub(r"^\((\w)\)$", r"\1", " ".join(text.split())) for text in (one, other))
    if not (_WORDS.fullmatch(left) and _WORDS.fullmatch(right)):
        return None
    # As products of letters, "east" and "seat" would be equal.
    return left.casefold() == right.casefold() or (None if len(left) == len(right) == 2 else False)


def _same_equations(one: str, other: str) -> bool | None:
    """`x = 5` and `2 + 3 = 5` both say 5."""
    sides, plain = sorted((_split(text, r"(?<![<>!])=|\\in(?![a-z])") for text in (one, other)), key=len, reverse=True)
    if len(sides) == 1 or len(plain) > 1:
        return None
    values = sides[1:] if _NAME.fullmatch(sides[0]) else sides
    return all(_same_lists(value, plain[0]) for value in values)


def _same_tuples(one: str, other: str) -> bool | None:
    """Intervals too."""
    left, right = (
        (match[1] + match[3], items)
        if (match := _BRACKETED.fullmatch(text)) and len(items := _split(match[2], ",")) > 1
        else None
        for text in (one, other)
    )
    if not (left and right):
        return False if left or right else None
    return left[0] == right[0] and len(left[1]) == len(right[1]) and all(map(_same, left[1], right[1]))


def _same_ratios(one: str, other: str) -> bool | None:
    if ":" not in one + other:
        return None
    left, right = map(_proportions, (one, other))
    return left is not None and left == right


def _proportions(text: str) -> list[Fraction] | None:
    """Each term over the last. A fraction is a ratio of two."""
    *terms, last = map(quantities.number, map(str.strip, text.split(":") if ":" in text else (text, "1")))
    return [term / last for term in terms if term is not None] if last and None not in terms else None


_COMPARISONS: tuple[Callable[[str, str], bool | None], ...] = (
    _same_text,
    moments.same,
    _same_equations,
    _same_tuples,
    _same_ratios,
)


def _same_quantities(one: str, other: str) -> bool:
    """A unit may be left out, but two units must be the same one."""
    left, right = map(quantities.split, (one, other))
    if left.unit and right.unit and left.unit != right.unit:
        return False
    factors = [Fraction(left.scale, right.scale)]
    if (is_percent := left.unit == ("%",)) != (right.unit == ("%",)):  # 50% is 0.5 too.
        factors.append(factors[0] / 100 if is_percent else factors[0] * 100)
    a, b = map(quantities.number, (left.value, right.value))
    if a is not None and b is not None:
        return any(a * factor == b for factor in factors)
    return any(symbolic.equal(left.value, right.value, factor) for factor in factors)
