"""OpenAI's chat completions over HTTP on loopback, with one unguessable URL for each episode."""

import asyncio
import json
import os
import secrets
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from common.rollouts.workers import event_loop

Body = dict[str, Any]
MODEL = "policy"


class Refusal(Exception):
    """Becomes a 400, which clients do not try again. The arguments are a message and a code."""


class Endpoint:
    def __init__(self) -> None:
        self._open: dict[str, Callable[[Body], Future[Body]]] = {}
        self._port = asyncio.run_coroutine_threadsafe(self._listen(), event_loop("http")).result()
        bypassed = ",".join(filter(None, (os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1")))
        os.environ.update(no_proxy=bypassed, NO_PROXY=bypassed)  # or a cluster's proxy would get the agent's calls

    @contextmanager
    def serving(self, answer: Callable[[Body], Future[Body]]) -> Iterator[str]:
        """Gives a base URL. `answer` takes a request, and returns at once with a future of its choices and usage."""
        self._open[key := secrets.token_hex(16)] = answer
        try:
            yield f"http://127.0.0.1:{self._port}/{key}/v1"
        finally:
            del self._open[key]

    async def _listen(self) -> int:
        from aiohttp import web

        application = web.Application(client_max_size=2**26)
        application.router.add_route("*", "/{key}/{path:.*}", self._handle)
        runner = web.AppRunner(application, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        return runner.addresses[0][1]

    async def _handle(self, request: Any) -> Any:
        from aiohttp import web

        def refuse(status: int, message: str, code: str) -> Any:
            error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
            return web.json_response({"error": error}, status=status)

        if request.path.endswith("/models"):
            model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "plaintune"}
            return web.json_response({"object": "list", "data": [model]})
        if not request.path.endswith("/chat/completions"):
            return refuse(404, "Only /chat/completions is served. Set the client to use it.", "unknown_url")
        try:
            body = dict(await request.json())
        except (ValueError, TypeError):
            return refuse(400, "The request is not a JSON object.", "invalid_json")
        if not (answer := self._open.get(request.match_info["key"])):
            return refuse(404, "No episode is running at this URL.", "unknown_url")
        try:
            result = await asyncio.shield(asyncio.wrap_future(answer(body)))
        except Refusal as refusal:
            return refuse(400, *refusal.args)
        head = {
            "id": f"chatcmpl-{secrets.token_hex(8)}",
            "created": int(time.time()),
            "model": body.get("model", MODEL),
        }
        if not body.get("stream"):
            return web.json_response(head | {"object": "chat.completion"} | result)
        chunks = (head | {"object": "chat.completion.chunk"} | chunk for chunk in _as_chunks(result, body))
        events = [*map(json.dumps, chunks), "[DONE]"]
        return web.Response(text="".join(f"data: {event}\n\n" for event in events), content_type="text/event-stream")


def _as_chunks(result: Body, request: Body) -> Iterator[Body]:
    """A reply is streamed once it is whole, since only then is it known whether it holds a call."""
    for choice in result["choices"]:
        delta = dict(choice["message"])
        if "tool_calls" in delta:
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]
        yield {"choices": [{"index": choice["index"], "delta": delta, "finish_reason": None}]}
        yield {"choices": [{"index": choice["index"], "delta": {}, "finish_reason": choice["finish_reason"]}]}
    if (request.get("stream_options") or {}).get("include_usage"):
        yield {"choices": [], "usage": result["usage"]}
