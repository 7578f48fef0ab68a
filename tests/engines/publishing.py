"""Makes a prompt public on a shared server, as a publisher would."""

import json

from tests.commands import prefixwall


def publish(server, **body):
    """The server computes the prompt too, so the next request for it is a hit."""
    file = server.admin.config.with_name("publication.json")
    file.write_text(json.dumps(body))
    result = prefixwall("publish", file, "--url", server.url, "--key", server.publisher_key)
    assert result.code == 0, result.err
