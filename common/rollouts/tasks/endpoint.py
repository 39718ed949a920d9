"""Chat completions over HTTP on loopback, as vLLM gives them, with an unguessable URL for each episode."""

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
_ERROR_TYPES = {400: "BadRequestError", 404: "NotFoundError"}


class BadRequest(Exception):
    """Becomes a 400, which clients do not retry. The arguments are a message, and any parameter that is wrong."""


class PendingRequest(NamedTuple):
    body: Body
    is_retry: bool  # from a header that OpenAI's client sets when it got no answer to an earlier try
    response: asyncio.Future[Body]  # for the choices and usage. It is cancelled if the client hangs up


class Endpoint:
    """A rank's one server, which passes each request to the episode that its URL names."""

    def __init__(self) -> None:
        self.max_length = 0
        """The context length that /models states. It is set once the data is read."""
        self._queues: dict[str, asyncio.Queue[PendingRequest | None]] = {}  # by the key in an episode's URL
        self._port = loop.run(self._listen())
        _exempt_loopback_from_proxies()

    @contextmanager
    def serving(self, requests: asyncio.Queue[PendingRequest | None]) -> Iterator[str]:
        """Yield a base URL whose requests go into the queue. Requests that are left there at the end are refused."""
        key = secrets.token_hex(16)
        self._queues[key] = requests
        try:
            yield f"http://127.0.0.1:{self._port}/{key}/v1"
        finally:
            del self._queues[key]
            while not requests.empty():
                request = requests.get_nowait()
                if request and not request.response.done():
                    request.response.set_exception(BadRequest("The episode has ended."))

    async def _listen(self) -> int:
        """Start the server on a free port, and return that port."""
        from aiohttp import web

        application = web.Application(client_max_size=2**26)
        application.router.add_route("*", "/{key}/{path:.*}", self._handle)
        runner = web.AppRunner(application, access_log=None, handler_cancellation=True)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        return runner.addresses[0][1]

    async def _handle(self, request: Any) -> Any:
        if request.path.endswith("/models"):
            return _models_response(self.max_length)
        if request.path.endswith("/chat/completions"):
            return await self._handle_completion(request)
        return _error_response(404, "Only /chat/completions is served. Set the client to use it.")

    async def _handle_completion(self, request: Any) -> Any:
        try:
            body = dict(await request.json())
        except (ValueError, TypeError):
            return _error_response(400, "The request is not a JSON object.")
        requests = self._queues.get(request.match_info["key"])
        if requests is None:
            return _error_response(404, "No episode is running at this URL.")
        is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
        pending = PendingRequest(body, is_retry, asyncio.Future())
        requests.put_nowait(pending)
        try:
            result = await pending.response
        except BadRequest as error:
            return _error_response(400, *error.args)
        return _completion_response(result, body)


def _exempt_loopback_from_proxies() -> None:
    """Add 127.0.0.1 to no_proxy, or else a cluster's proxy would get the agent's calls."""
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    exempt = f"{exempt},127.0.0.1" if exempt else "127.0.0.1"
    os.environ.update(no_proxy=exempt, NO_PROXY=exempt)


def _models_response(max_length: int) -> Any:
    from aiohttp import web

    model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "plaintune", "max_model_len": max_length}
    return web.json_response({"object": "list", "data": [model]})


def _error_response(status: int, message: str, parameter: str | None = None) -> Any:
    from aiohttp import web

    error = {"message": message, "type": _ERROR_TYPES[status], "param": parameter, "code": status}
    return web.json_response({"error": error}, status=status)


def _completion_response(result: Body, request: Body) -> Any:
    from aiohttp import web

    header = {
        "id": f"chatcmpl-{secrets.token_hex(8)}",
        "created": int(time.time()),
        "model": request.get("model", MODEL),
    }
    if not request.get("stream"):
        return web.json_response(header | {"object": "chat.completion"} | result)
    header["object"] = "chat.completion.chunk"
    events = [json.dumps(header | chunk) for chunk in _as_chunks(result, request)]
    events.append("[DONE]")
    return web.Response(text="".join(f"data: {event}\n\n" for event in events), content_type="text/event-stream")


def _as_chunks(result: Body, request: Body) -> Iterator[Body]:
    """A reply is streamed once it is whole, since only then is it known whether it holds a tool call."""
    for choice in result["choices"]:
        delta = dict(choice["message"])
        if "tool_calls" in delta:
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]
        content = _pick(choice, "index", "logprobs", "token_ids") | {"delta": delta, "finish_reason": None}
        yield {"choices": [content], "prompt_token_ids": result["prompt_token_ids"]}
        ending: Body = _pick(choice, "index", "finish_reason", "stop_reason") | {"delta": {}}
        yield {"choices": [ending]}
    stream_options = request.get("stream_options") or {}
    if stream_options.get("include_usage"):
        yield {"choices": [], "usage": result["usage"]}


def _pick(body: Body, *names: str) -> Body:
    return {name: body[name] for name in names}
