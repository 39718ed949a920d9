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


class Refusal(Exception):
    """Becomes a 400, which clients do not try again. The arguments are a message, and any parameter that is wrong."""


class PendingRequest(NamedTuple):
    body: Body
    is_retry: bool  # as OpenAI's client says of a request whose first answer it did not get
    response: asyncio.Future[Body]  # its choices and usage. It is cancelled if the client hangs up


class Endpoint:
    def __init__(self, max_length: int) -> None:
        self._max_length = max_length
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
                if (request := requests.get_nowait()) and not request.response.done():
                    request.response.set_exception(Refusal("The episode has ended."))

    async def _listen(self) -> int:
        from aiohttp import web

        application = web.Application(client_max_size=2**26)
        application.router.add_route("*", "/{key}/{path:.*}", self._handle)
        runner = web.AppRunner(application, access_log=None, handler_cancellation=True)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        return runner.addresses[0][1]

    async def _handle(self, request: Any) -> Any:
        from aiohttp import web

        def refuse(status: int, message: str, parameter: str | None = None) -> Any:
            error = {"message": message, "type": _ERROR_TYPES[status], "param": parameter, "code": status}
            return web.json_response({"error": error}, status=status)

        if request.path.endswith("/models"):
            model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "plaintune"}
            return web.json_response({"object": "list", "data": [model | {"max_model_len": self._max_length}]})
        if not request.path.endswith("/chat/completions"):
            return refuse(404, "Only /chat/completions is served. Set the client to use it.")
        try:
            body = dict(await request.json())
        except (ValueError, TypeError):
            return refuse(400, "The request is not a JSON object.")
        if (requests := self._open.get(request.match_info["key"])) is None:
            return refuse(404, "No episode is running at this URL.")
        is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
        requests.put_nowait(pending := PendingRequest(body, is_retry, asyncio.Future()))
        try:
            result = await pending.response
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
        own = {name: choice[name] for name in ("index", "logprobs", "token_ids")}
        chunk = {"choices": [own | {"delta": delta, "finish_reason": None}]}
        yield chunk | {"prompt_token_ids": result["prompt_token_ids"]}
        yield {"choices": [{name: choice[name] for name in ("index", "finish_reason", "stop_reason")} | {"delta": {}}]}
    if (request.get("stream_options") or {}).get("include_usage"):
        yield {"choices": [], "usage": result["usage"]}
