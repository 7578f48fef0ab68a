"""Text as the catalogue knows it: what a request says, in no API's form and no model's tokens."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

# Texts are compared and counted in blocks of this size, which are about 16 tokens long.
BLOCK_BYTES = 64
# The kinds of part that may be cut anywhere. Any other is JSON, and is kept whole or not at all.
SYSTEM, DEVELOPER, USER, ASSISTANT = "system", "developer", "user", "assistant"
# A further piece of the turn before it.
MORE = "more"
# A name and, after a line break, a description. The rest of that tool follows as a `SCHEMA`.
TOOL = "tool"
PROMPT = "prompt"
PLAIN_KINDS = frozenset({SYSTEM, DEVELOPER, USER, ASSISTANT, MORE, TOOL, PROMPT})
SCHEMA, TOKENS, OPTIONS = "schema", "tokens", "options"

STRANDS = ("system", "tools", "conversation", "options")
# Begins a part's label. In a tenant's text it is shown as another sign, so no label can be forged.
_LABEL, _NOT_A_LABEL = "\u241e", "\u241f"
# No UTF-8 holds this byte.
_PADDING = b"\xfe"


class Part(NamedTuple):
    kind: str
    text: str

    def __repr__(self) -> str:
        return f"Part({self.kind!r}, ...)"

    def labelled(self) -> str:
        return f"{_LABEL}{self.kind}\n{self.text.replace(_LABEL, _NOT_A_LABEL)}\n"


Strand = tuple[Part, ...]


class Text(NamedTuple):
    """Some templates print the tools first and some the system text, so each is a strand apart."""

    system: Strand = ()
    tools: Strand = ()
    # Turns after the opening ones, or a raw prompt.
    conversation: Strand = ()
    # Documents, and free text for the template.
    options: Strand = ()
    # The strand that stops before its end, if one does.
    cut: str = ""
    # Set in an entry that is for one tenant's users, and not for everyone.
    tenant: str = ""

    @classmethod
    def from_stored(cls, stored: Any) -> Self:
        system, tools, conversation, options = (tuple(Part(*p) for p in s) for s in stored[:4])
        return cls(system, tools, conversation, options, *stored[4:])

    @property
    def is_empty(self) -> bool:
        return not (self.system or self.tools or self.conversation)

    @property
    def is_raw(self) -> bool:
        """A raw prompt passes through no template."""
        return bool(self.conversation) and self.conversation[0].kind in (PROMPT, TOKENS)

    @property
    def opening(self) -> "Text":
        return Text(self.system, self.tools, cut=self.cut if self.cut in STRANDS[:2] else "")

    @property
    def words(self) -> str:
        """All but the tools, with nothing between the parts."""
        return "".join(part.text for part in (*self.system, *self.conversation))

    def identity(self) -> str:
        return json.dumps(self if self.tenant else self[:-1])

    def strands(self, tools_first: bool) -> Iterator[tuple[str, Strand]]:
        for name in ("tools", "system", *STRANDS[2:]) if tools_first else STRANDS:
            if strand := getattr(self, name):
                yield name, strand

    def shown(self, tools_first: bool) -> str:
        """What a reviewer reads. A position in a text is a position in this."""
        return "".join(p.labelled() for _, strand in self.strands(tools_first) for p in strand)

    def stream(self, tools_first: bool) -> bytes:
        """`shown` in whole blocks. Two texts begin alike as far as their streams do."""
        stream = b""
        for name, strand in self.strands(tools_first):
            stream += "".join(map(Part.labelled, strand)).encode(errors="surrogatepass")
            if name == self.cut and len(stream) > BLOCK_BYTES:
                # The last line break is the label's, and not that of the text that was cut.
                return stream[: (len(stream) - 1) // BLOCK_BYTES * BLOCK_BYTES]
            stream += _PADDING * (BLOCK_BYTES - len(stream) % BLOCK_BYTES)
        return stream

    def first_blocks(self, blocks: int, tools_first: bool) -> "Text":
        stream = self.stream(tools_first)[: blocks * BLOCK_BYTES]
        # This drops the padding, and half a character.
        return self.up_to(len(stream.decode(errors="ignore")), tools_first)

    def up_to(self, position: int, tools_first: bool) -> "Text":
        kept: dict[str, Any] = {"tenant": self.tenant}
        for name, strand in self.strands(tools_first):
            for index, part in enumerate(strand):
                if position < (length := len(part.labelled())):
                    parts = strand[:index] + _beginning(part, position)
                    kept |= {name: parts, "cut": name if parts else ""}
                    return Text(**kept)
                position -= length
            kept[name] = strand
        return self


def _beginning(part: Part, position: int) -> Strand:
    text = part.text[: max(0, position - len(f"{_LABEL}{part.kind}\n"))]
    # An engine may refuse a tool with half a name.
    is_usable = "\n" in text if part.kind == TOOL else text and part.kind in PLAIN_KINDS
    return (Part(part.kind, text),) if is_usable else ()
