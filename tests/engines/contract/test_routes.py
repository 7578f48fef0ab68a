"""Each text route, through the official clients."""

import anthropic
import openai
import pytest

from testbed.fixtures import core, on
from testbed.servers import BLOCK, fresh_text
from tests.engines.chat_bodies import turn
from tests.engines.publishing import publish


def _openai(server, key):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


def _streamed_usage(create, stream, **arguments):
    if not stream:
        return create(**arguments).usage
    chunks = list(create(stream=True, stream_options={"include_usage": True}, **arguments))
    assert any(chunk.choices for chunk in chunks)
    return chunks[-1].usage


def completions(server, key, text, stream):
    create = _openai(server, key).completions.create
    usage = _streamed_usage(create, stream, model=server.model, prompt=text, max_tokens=2)
    return usage.prompt_tokens_details.cached_tokens


def chat(server, key, text, stream):
    create = _openai(server, key).chat.completions.create
    messages = [{"role": "system", "content": text}, {"role": "user", "content": "Hello"}]
    usage = _streamed_usage(create, stream, model=server.model, messages=messages, max_tokens=2)
    return usage.prompt_tokens_details.cached_tokens


def responses(server, key, text, stream):
    response = _openai(server, key).responses.create(
        model=server.model, instructions=text, input="Hello", max_output_tokens=2, stream=stream
    )
    if stream:
        response = list(response)[-1].response
    return response.usage.input_tokens_details.cached_tokens


def messages(server, key, text, stream):
    client = anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0)
    arguments = {"model": server.model, "system": text, "max_tokens": 2}
    arguments["messages"] = [{"role": "user", "content": "Hello"}]
    if not stream:
        return client.messages.create(**arguments).usage.cache_read_input_tokens or 0
    with client.messages.stream(**arguments) as events:
        return events.get_final_message().usage.cache_read_input_tokens or 0


every_route = pytest.mark.parametrize("send", [completions, chat, responses, messages])


@core
@every_route
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("leaks", [on("stock", True), on("isolate", False)])
def test_a_tenant_hits_its_own_repeat_and_a_second_tenant_does_not(server, send, stream, leaks):
    first, second = server.tenants(2)
    text = fresh_text(70)

    cold, repeat, seen = [send(server, key, text, stream) for key in (first, first, second)]

    assert (cold // BLOCK, repeat // BLOCK) == (0, 2)
    assert seen == (repeat if leaks else 0)


@core
@every_route
@pytest.mark.engine("isolate")
def test_a_tenant_hits_what_is_published(server, send):
    text = fresh_text(70)

    publish(
        server, **{"prompt": text} if send is completions else {"messages": [turn("system", text)]}
    )

    assert send(server, *server.tenants(1), text, stream=False) // BLOCK == 2


@every_route
@pytest.mark.engine("selective")
def test_under_selective_a_tenant_hits_what_another_has_sent(server, send):
    text = fresh_text(70)

    assert [send(server, key, text, stream=False) // BLOCK for key in server.tenants(2)] == [0, 2]


@pytest.mark.engine("isolate")
def test_the_clients_retrieve_a_model(server):
    (key,) = server.tenants(1)
    other = anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0)

    assert _openai(server, key).models.retrieve(server.model).id == server.model
    assert other.models.retrieve(server.model).display_name == server.model
    with pytest.raises(openai.NotFoundError):
        _openai(server, key).models.retrieve("no/such")
    with pytest.raises(anthropic.NotFoundError):
        other.models.retrieve("no/such")


@pytest.mark.engine("isolate")
def test_the_clients_understand_a_refusal(server):
    with pytest.raises(openai.AuthenticationError, match="not valid"):
        chat(server, "pw-wrong", "text", stream=False)
    with pytest.raises(anthropic.AuthenticationError, match="not valid"):
        messages(server, "pw-wrong", "text", stream=False)
