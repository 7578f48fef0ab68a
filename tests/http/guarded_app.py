"""The guard in front of an application with vLLM's kinds of route, which echoes what it gets."""

from argparse import Namespace

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.testclient import TestClient

from prefixwall.config.keys import digest
from prefixwall.config.schema import Config
from prefixwall.config.secret import Secret
from prefixwall.http.caller import current_caller
from prefixwall.http.guard import Guard
from prefixwall.tenants.directory import Directory
from testbed.guards import guard_rules

MODELS = ["org/model", "/models/local", "./here", "plain"]
ORIGIN = "https://app.example"
CONFIG = {
    "tenants": {
        "acme": {"keys": [digest("acme")]},
        "globex": {"keys": [digest("globex")]},
        "app": {"keys": [digest("app")], "scope": "user"},
    },
    "gateways": {"edge": {"keys": [digest("edge")]}},
    "operators": {"root": {"keys": [digest("root")]}},
}


class GuardedApp:
    """`reached` lists the routes that the application was asked for.

    `requester` is the cache scope of the last request.
    """

    def __init__(self, salt_only=False, root_path="", **config):
        self.reached, self.requester = [], None
        self.configure(**config)
        posts = ["/v1/completions", "/v1/messages", "/tokenize", "/v1/audio/transcriptions"]
        app = Starlette(
            routes=[
                *(Route(path, _echo, methods=["POST"]) for path in [*posts, "/sleep"]),
                Route("/v1/models", _list_models),
                Mount("/metrics", Response()),
            ],
            middleware=[
                Middleware(Guard, lambda: self.directory, guard_rules(salt_only)),
                Middleware(self._recording),
                Middleware(CORSMiddleware, [ORIGIN], ["*"], ["*"], allow_credentials=True),
            ],
        )
        app.state.args = Namespace(
            allowed_origins=[ORIGIN],
            allowed_methods=["*"],
            allowed_headers=["*"],
            allow_credentials=True,
        )
        self.client = TestClient(app, root_path=root_path, follow_redirects=False)

    def configure(self, secret=b"s" * 32, **config):
        self.directory = Directory(Config.model_validate(CONFIG | config), Secret(secret))

    def request(self, route, key="acme", headers=None, **options):
        credentials = {"x-api-key": key} if key else {}
        return self.client.request(*route.split(), headers=credentials | (headers or {}), **options)

    def post(self, key="acme", **options):
        return self.request("POST /v1/completions", key, **options)

    def _recording(self, app):
        async def record(scope, receive, send):
            self.reached.append(f"{scope['method']} {scope['path']}")
            self.requester = (caller := current_caller.get()) and caller.requester
            await app(scope, receive, send)

        return record


async def _echo(request):
    return Response(await request.body(), headers={"salt": current_caller.get().requester.salt})


async def _list_models(request):
    return JSONResponse(
        {"data": [{"id": name, "created": 86400, "parent": None} for name in MODELS]}
    )
