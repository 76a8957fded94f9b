"""GET /v1/models."""

from datetime import UTC, datetime

from starlette.requests import Request
from starlette.responses import Response

from greenroom.errors import RequestError
from greenroom.http.replies import JsonResponse
from greenroom.http.server import ApiServer


async def list_models(http: Request) -> Response:
    server: ApiServer = http.app.state.server
    await server.started.wait()
    facts = {"object": "model", "created": server.created, "owned_by": "greenroom", "root": server.config.model}
    models = {
        name: {"id": name, **facts, "max_model_len": server.model.max_len} for name in server.settings.model_names
    }
    base = next(iter(models.values()))
    models |= {name: base | {"id": name, "root": name, "parent": base["id"]} for name in server.adapters.names()}
    if (name := http.path_params.get("name")) and name not in models:
        raise RequestError(f"The model `{name[:256]}` does not exist", "model", 404)
    for model in models.values():  # as Anthropic's clients expect
        model.update(
            type="model",
            lifecycle="active",
            display_name=model["id"],
            created_at=datetime.fromtimestamp(server.created, UTC),
        )
    return JsonResponse(models[name] if name else {"object": "list", "data": list(models.values()), "has_more": False})
