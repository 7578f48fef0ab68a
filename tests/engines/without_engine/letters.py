"""A front end with one token for each byte, a real Jinja template, and a date that a test sets."""

import hashlib
from datetime import date
from pathlib import Path

import jinja2

from prefixwall.approvals.bodies import CHAT, COMPLETIONS
from prefixwall.approvals.entries import BLOCK_TOKENS

# It has nothing before the system text, so that a prompt of blocks can have a preamble.
BARE = (
    "{% for m in messages %}{% if m.role != 'system' %}<{{ m.role }}>{% endif %}{{ m.content }}"
    "{% endfor %}{{ tools | tojson if tools }}<assistant>"
)
DATED = (Path(__file__).parents[1] / "dated.jinja").read_text()


def text_of(blocks):
    """Each name stands for one of the catalogue's blocks."""
    return "".join(hashlib.sha256(repr(b).encode()).hexdigest()[:BLOCK_TOKENS] for b in blocks)


class Letters:
    """`shift` makes it another tokenizer. `rendered` has the bodies that the API half asked for."""

    def __init__(self, template=BARE, today=date(2026, 3, 9), shift=0):
        self.tokenizer, self.today, self._shift = self, today, shift
        self.rendered = []
        self.use(template)

    def use(self, template):
        now = {"strftime_now": lambda form: self.today.strftime(form)}
        self._template = jinja2.Environment().from_string(template, now)

    def get_vocab(self):
        return {chr(byte): byte + self._shift for byte in range(256)}

    def encode(self, text):
        return [byte + self._shift for byte in text.encode()]

    def decode(self, tokens, **_):
        return bytes(token - self._shift for token in tokens).decode(errors="replace")

    async def render(self, route, body):
        self.rendered.append(body)
        return await self.tokens(route, body)

    async def tokens(self, route, body):
        if route == COMPLETIONS:
            prompt = body["prompt"]
            return self.encode(f"{prompt}.") if isinstance(prompt, str) else prompt
        if route != CHAT:
            return []
        return self.encode(self._template.render(body | body.get("chat_template_kwargs", {})))
