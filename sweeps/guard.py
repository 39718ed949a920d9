"""Middleware for `vllm serve` that asks for $VLLM_API_KEY on every route. --api-key leaves the control routes open.

    PYTHONPATH=PLAINTUNE_FOLDER vllm serve MODEL --middleware sweeps.guard.RequireKey

It runs in vLLM's environment, so it imports only the standard library.
"""

import hmac
import os
from typing import Any


class RequireKey:
    def __init__(self, app: Any) -> None:
        if not os.environ.get("VLLM_API_KEY"):
            raise RuntimeError("VLLM_API_KEY is not set. Give the server and the trainer the same secret in it.")
        self._app = app
        self._expected = f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or hmac.compare_digest(given, self._expected):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})
        else:
            await send({"type": "http.response.start", "status": 401, "headers": [(b"content-type", b"text/plain")]})
            await send({"type": "http.response.body", "body": b"Unauthorized"})
