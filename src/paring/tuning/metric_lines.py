"""Reading metrics from what a program printed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from paring.tuning.goal import NUMBER, SCORE, SECONDS, SPLITS, NoScoreError

_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_NAMED = re.compile(r"""(?<![\w./@-])([^\W\d][\w./@-]*+)["']?[ \t]*+[:=][ \t]*+""")
# The word just before a name, as in "val loss", "[val] loss" or {"val": {"loss".
_WORD_BEFORE = re.compile(r"""(?<![\w.])([^\W\d]\w*)[ \t:\]"'{(]+$""")
# A number that runs on, as in 0,93 or 3/10 or 12:30, isn't one. A unit may follow it.
_PLAIN = re.compile(rf"({NUMBER})(?![,/:._x]?\d|(?<=[fnyFNY])\w)")
# As array libraries print one: tensor(0.93, device='cuda:0'), np.float64(0.93), array([0.93]); or "0.93".
_WRAPPED = re.compile(rf"""(?:[A-Za-z_][\w.]*\()?[\["']*({NUMBER})[\]"']*(?:\)|, ?[a-z_]+=|(?<=[\]"'])(?!, ?\[))""")
# What stands where a number should, unlike prose such as "loss: cross entropy".
_UNREADABLE = re.compile(r"[<\[]|[^\s{]*[\d(]|(?i:none|null|n/a)\b")
_LONGEST_VALUE = 80


@dataclass(frozen=True)
class _Mention:
    line: int
    word: str  # before the name, in lower case; empty if there is none
    name: str
    value: float | None  # None if it can't be read
    text: str

    @property
    def full_name(self) -> str:
        return f"{self.word} {self.name.lower()}".strip()


def read_metrics(printed: str, wanted: Sequence[str]) -> dict[str, float]:
    """The last value printed for each name that is wanted. The score may also be all that the last line holds."""
    lines = [line.strip() for line in _COLOUR.sub("", printed).splitlines() if line.strip()]
    mentions = [mention for number, line in enumerate(lines) for mention in _mentions(number, line)]
    last = lines[-1] if lines else ""
    metrics = {}
    if SCORE in wanted and (bare := re.fullmatch(f"({NUMBER})", last) or _WRAPPED.fullmatch(last)):
        metrics[SCORE] = float(bare[1])
    for name in wanted:
        if name not in metrics and (value := _last_value(mentions, name)) is not None:
            metrics[name] = value
    numbered = [mention for mention in mentions if mention.value is not None]
    names = list(dict.fromkeys(mention.name.lower() for mention in numbered))
    if list(wanted) == [SCORE] and not metrics and len(names) == 1 and numbered[-1].line == len(lines) - 1:
        value = _last_value(mentions, names[0])
        assert value is not None
        return {numbered[-1].name: value}
    if missing := [name for name in wanted if name not in metrics and name != SECONDS]:
        seen = f"It printed {', '.join(name[:40] for name in names[-8:])}: choose one with --metric." if names else ""
        raise NoScoreError(
            f"The command printed no {missing[0]}; its last line was {last[:120]!r}. "
            + (seen or f"Print a line such as {missing[0]}=0.25 on standard output.")
        )
    return metrics


def _mentions(number: int, line: str) -> list[_Mention]:
    found = []
    for named in _NAMED.finditer(line):
        text = line[named.end() : named.end() + _LONGEST_VALUE]
        value = _PLAIN.match(line, named.end()) or _WRAPPED.match(text)
        if value or _UNREADABLE.match(text):
            before = _WORD_BEFORE.search(line[max(0, named.start() - _LONGEST_VALUE) : named.start()])
            word = before[1].lower() if before else ""
            found.append(_Mention(number, word, named[1], float(value[1]) if value else None, text))
    return found


def _last_value(mentions: list[_Mention], name: str) -> float | None:
    """None if the name was never printed. "val loss" answers to `loss`, `val loss` and `val_loss`."""
    key = name.lower()
    own = [mention for mention in mentions if mention.name.lower() == key]
    own = own or [mention for mention in mentions if key in (mention.full_name, mention.full_name.replace(" ", "_"))]
    if not own:
        return None
    last_line = [mention for mention in own if mention.line == own[-1].line]
    unqualified = [mention for mention in last_line if not mention.word]
    chosen = (unqualified or last_line)[-1]
    if chosen.word:
        splits = [mention for mention in own if mention.word in SPLITS] if chosen.word in SPLITS else []
        rivals = list(dict.fromkeys(mention.full_name for mention in splits + last_line))
        if len(rivals) > 1:
            raise NoScoreError(
                f"The command printed more than one {name}: {', '.join(map(repr, rivals[:8]))}. Choose one by its "
                f"full name, as in --metric {rivals[0]!r}."
            )
    if chosen.value is None:
        raise NoScoreError(
            f"The command printed no {name} that can be read: the last was {chosen.text!r}. "
            f"Print one plain number, as in {name}=0.25."
        )
    return chosen.value
