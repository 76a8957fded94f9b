"""The routes."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.routing import Route

from greenroom.config import ServerConfig
from greenroom.errors import GreenroomError
from greenroom.http import operations
from greenroom.http.catalog import list_models
from greenroom.http.chat import ChatCompletion
from greenroom.http.completions import Completion
from greenroom.http.exchange import Exchange
from greenroom.http.gate import Gate
from greenroom.http.messages import Message, MessageTokens
from greenroom.http.metrics import metrics
from greenroom.http.replies import error_response
from greenroom.http.responses import InputTokens, Response, stored_response
from greenroom.http.tokens import Detokenize, Tokenize
from greenroom.http.ui import dashboard, to_dashboard
from greenroom.http.vectors import Classification, Embedding, Rerank, Score

EXCHANGES: dict[str, type[Exchange]] = {
    "/v1/completions": Completion,
    "/v1/chat/completions": ChatCompletion,
    "/v1/responses": Response,
    "/v1/responses/input_tokens": InputTokens,
    "/v1/messages": Message,
    "/v1/messages/count_tokens": MessageTokens,
    "/v1/embeddings": Embedding,
    "/classify": Classification,
    **dict.fromkeys(("/v1/score", "/score"), Score),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), Rerank),
    "/tokenize": Tokenize,
    "/detokenize": Detokenize,
}


def make_probe_app() -> Starlette:
    """For the port that answers for all of a node's ranks."""
    routes = [
        Route("/health", operations.health),
        *(Route(path, operations.all_ready) for path in ("/ready", "/readyz")),
    ]
    return Starlette(routes=routes, exception_handlers={GreenroomError: error_response})


def make_app(config: ServerConfig) -> Starlette:
    routes = [
        *(Route(path, exchange.endpoint, methods=["POST"]) for path, exchange in EXCHANGES.items()),
        Route("/v1/responses/{id}", stored_response, methods=["GET", "DELETE"]),
        Route("/v1/models", list_models),
        Route("/v1/models/{name:path}", list_models),
        Route("/health", operations.health),
        Route("/ping", operations.health, methods=["GET", "POST"]),
        Route("/ready", operations.ready),
        Route("/version", operations.version),
        Route("/status", operations.status),
        Route("/metrics", metrics),
        Route("/ui", dashboard),
        Route("/ui/", to_dashboard),
    ]
    if config.admin_key:
        routes += [
            Route("/admin/scale", operations.scale, methods=["POST"]),
            Route("/admin/restart", operations.restart, methods=["POST"]),
            Route("/v1/load_lora_adapter", operations.load_adapter, methods=["POST"]),
            Route("/v1/unload_lora_adapter", operations.unload_adapter, methods=["POST"]),
        ]
    middleware = [Middleware(Gate, config)]
    if config.allowed_origins:  # outside the gate, since a browser's preflight has no key
        allowed = config.allowed_origins, config.allowed_methods or ["*"], config.allowed_headers or ["*"]
        middleware.insert(
            0, Middleware(CORSMiddleware, *allowed, config.allow_credentials, expose_headers=["x-request-id"])
        )
    handled = (GreenroomError, HTTPException, ClientDisconnect, Exception)
    return Starlette(routes=routes, middleware=middleware, exception_handlers=dict.fromkeys(handled, error_response))
