"""Which tokens follow from a text alone? Those that two renderings of it have in common.

Wherever the text may go on, the two have different dummies. A request decides only how many of the
text's own parts are used, and whether each strand ends there. None of its text is rendered.
"""

from typing import NamedTuple

from prefixwall.approvals import text as kinds
from prefixwall.approvals.text import STRANDS, Part, Strand, Text

# A tokenizer may join the template's last line break with one that starts the user's text. The
# second turn provokes that, or a preamble's length would tell how the real turn starts.
DUMMY_TURNS = ("a", "\n\n0")
# Other starts, such as punctuation, can merge too, and no two dummies provoke them all. So the last
# common tokens, which under most templates are the user turn's header, are left out.
BOUNDARY_TOKENS = 2
# For the middle of a text. They merge with nothing, and differ from their first byte on.
_DUMMY_ENDINGS = ("\ue000a", "\U000f00000")
_DUMMY_TOOLS = ("a", "z0")


class Extent(NamedTuple):
    parts: int
    goes_on: bool


# One for each strand.
Shape = tuple[Extent, ...]


def shape_for(text: Text, sent: Text) -> Shape:
    """How `text` is rendered for a request that says `sent`."""
    shape = []
    for name in STRANDS:
        mine, theirs = getattr(text, name), getattr(sent, name)
        if mine == theirs and name not in (text.cut, sent.cut):
            shape.append(Extent(len(mine), name == "conversation" and not mine))
        elif name == "options" or not theirs:
            shape.append(Extent(0, name in ("conversation", sent.cut)))
        else:
            shape.append(Extent(_usable_parts(mine, theirs), True))
    return tuple(shape)


def _usable_parts(mine: Strand, theirs: Strand) -> int:
    for index, part in enumerate(mine):
        if index == len(theirs) or part != theirs[index]:
            # Another API's part would get the whole body refused.
            return index + (part.kind in kinds.PLAIN_KINDS or part.kind == kinds.SCHEMA)
    return len(mine)


def drafts(text: Text, shape: Shape) -> list[Text]:
    """Two, or one if nothing goes on."""
    if text.is_raw:
        return [text]
    whole = [
        getattr(text, name)[: extent.parts] for name, extent in zip(STRANDS, shape, strict=True)
    ]
    if not any(extent.goes_on for extent in shape):
        return [Text(*whole)]
    return [_draft(whole, shape, which) for which in (0, 1)]


def spare_tokens(shape: Shape) -> int:
    """How many of the common tokens are left out."""
    system, tools, conversation, _ = shape
    ends_at_a_turn = conversation == (0, True) and not (system.goes_on or tools.goes_on)
    return BOUNDARY_TOKENS if ends_at_a_turn else 0


def _draft(strands: list[Strand], shape: Shape, which: int) -> Text:
    system, tools, conversation, options = strands
    ending = _DUMMY_ENDINGS[which]
    if shape[0].goes_on:
        system = _extended(system, ending) or (Part(kinds.SYSTEM, ending),)
    if shape[1].goes_on:
        if tools and tools[-1].kind == kinds.TOOL:
            tools = _extended(tools, ending if "\n" in tools[-1].text else f"\n{ending}")
        else:
            tools += (Part(kinds.TOOL, f"{_DUMMY_TOOLS[which]}\n{ending}"),)
    if shape[2].goes_on:
        conversation = _extended(conversation, ending) or conversation
        roles = [part.kind for part in conversation if part.kind != kinds.MORE]
        if roles[-1:] != [kinds.USER]:
            conversation += (Part(kinds.USER, DUMMY_TURNS[which]),)
    return Text(system, tools, conversation, options)


def _extended(strand: Strand, ending: str) -> Strand:
    """Empty if the strand does not end in plain text."""
    if not strand or strand[-1].kind not in kinds.PLAIN_KINDS:
        return ()
    return (*strand[:-1], Part(strand[-1].kind, strand[-1].text + ending))
