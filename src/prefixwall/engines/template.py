"""What a few small renderings tell of the server's template."""

import calendar
import re
import time

from prefixwall.approvals.bodies import CHAT, Form, write
from prefixwall.approvals.text import SYSTEM, TOOL, USER, Part, Text
from prefixwall.engines.renderings import Decode, Render

_SYSTEM, _TOOL, _USER = "QXSYSTEM", "qxtool", "QXUSER"
_TURN = (Part(USER, _USER),)
_PLAIN = Text((Part(SYSTEM, _SYSTEM),), conversation=_TURN)
_WITH_TOOLS = _PLAIN._replace(tools=(Part(TOOL, f"{_TOOL}\nA tool."),))
# Some templates print the date only with tools, or only without system text.
_SAMPLES = (_PLAIN, _WITH_TOOLS, Text(conversation=_TURN))
_YEAR = re.compile(r"\b20\d\d\b")
_NAMES = (*calendar.month_name[1:], *calendar.month_abbr[1:], *calendar.day_name)
_PART_OF_DATE = re.compile(rf"\d+|\b(?:{'|'.join(_NAMES)})\b")
_MARK_CHARACTERS = 10


class Template:
    def __init__(self, render: Render, decode: Decode) -> None:
        self._render, self._decode = render, decode
        self._rendered = dict.fromkeys(_SAMPLES, "")

    async def has_changed(self) -> bool:
        """As at midnight, if it prints the date."""
        before, now = self._rendered, {}
        for sample in before:
            tokens = await self._render(CHAT, write(sample, Form()))
            # One that is refused from the start is left out, since the engine logs each refusal.
            if tokens or before[sample]:
                now[sample] = self._decode(tokens) or before[sample]
        self._rendered = now
        return now != before

    @property
    def has_tools_first(self) -> bool:
        rendered = self._rendered.get(_WITH_TOOLS, "")
        return 0 <= rendered.find(_TOOL) < rendered.find(_SYSTEM)

    @property
    def prints_date(self) -> bool:
        this_year = time.strftime("%Y")
        return any(this_year in rendered for rendered in self._rendered.values())

    def as_of_today(self, rendered: str) -> str:
        """An earlier day's rendering, with the dates that the template prints now."""
        pieces = re.split(f"\n|{_SYSTEM}|{_USER}", "\n".join(self._rendered.values()))
        for line in dict.fromkeys(filter(_YEAR.search, pieces)):
            any_day = r"\w+".join(map(re.escape, _PART_OF_DATE.split(line)))
            rendered = re.sub(any_day, line.replace("\\", r"\\"), rendered, count=1)
        return rendered

    def source_of(self, rendered: str) -> Text | None:
        """The system text that a rendering seems to be of. None if it has tools, or is raw."""
        plain = self._rendered.get(_PLAIN, "")
        head, found, tail = plain.partition(_SYSTEM)
        if not (found and head and rendered.startswith(head)):
            return None
        with_tools = self._rendered.get(_WITH_TOOLS, plain)
        pairs = enumerate(zip(plain, with_tools, strict=False))
        start = next((index for index, (a, b) in pairs if a != b), None)
        if start is not None and with_tools[start : start + _MARK_CHARACTERS] in rendered:
            return None
        end, rest = tail.partition(_USER)[0][:_MARK_CHARACTERS], rendered.removeprefix(head)
        system, has_ended, _ = rest.partition(end) if end.strip() else (rest, "", "")
        return Text((Part(SYSTEM, system),), cut="" if has_ended else "system") if system else None
