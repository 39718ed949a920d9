"""OpenAI's chat completions over HTTP on loopback, with one unguessable URL for each episode."""

import asyncio
import json
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from common.rollouts import loop

Body = dict[str, Any]
MODEL = "policy"


class Refusal(Exception):
    """Becomes a 400, which clients do not try again. The arguments are a message and a code."""


class PendingRequest(NamedTuple):
    body: Body
    response: asyncio.Future[Body]  # its choices and usage


class Endpoint:
    def __init__(self) -> None:
        self._open: dict[str, asyncio.Queue[PendingRequest | None]] = {}
        self._port = loop.run(self._listen())
        bypassed = ",".join(filter(None, (os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1")))
        os.environ.update(no_proxy=bypassed, NO_PROXY=bypassed)  # or a cluster's proxy would get the agent's calls

    @contextmanager
    def serving(self, requests: asyncio.Queue[PendingRequest | None]) -> Iterator[str]:
        """Gives a base URL, whose requests go into the queue. Those that are left there at the end are refused."""
        self._open[key := secrets.token_hex(16)] = requests
        try:
            yield f"http://127.0.0.1:{self._port}/{key}/v1"
        finally:
            del self._open[key]
            while not requests.empty():
                if request := requests.get_nowait():
                    request.response.set_exception(Refusal("The episode has ended.", "episode_ended"))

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
        if (requests := self._open.get(request.match_info["key"])) is None:
            return refuse(404, "No episode is running at this URL.", "unknown_url")
        requests.put_nowait(pending := PendingRequest(body, asyncio.Future()))
        try:
            result = await asyncio.shield(pending.response)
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
