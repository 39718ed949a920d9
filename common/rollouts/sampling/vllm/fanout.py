"""Runs a call on every server, and shares what rank 0 learns from the servers with all ranks."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from common import distributed
from common.failure import StopTogether
from common.messages import Stop
from common.rollouts import loop
from common.rollouts.sampling.vllm.servers import Fault, Server

T = TypeVar("T")


def on_each_server(servers: list[Server], work: Callable[[Server], Coroutine[Any, Any, T]]) -> list[T]:
    """Run `work` on all servers at once. When all have ended, raise the first error, or return the results."""

    async def on_server(server: Server) -> T:
        try:
            return await work(server)
        except Fault as fault:
            raise Fault(server.describe_failure(fault)) from None

    async def on_all() -> list[Any]:
        return await asyncio.gather(*map(on_server, servers), return_exceptions=True)

    results = loop.run(on_all())
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


def on_rank_0(work: Callable[[], T], on_all_ranks: Callable[[], object] | None = None) -> T:
    """Run `work` on rank 0, and give every rank its result, its `Fault` or its `Stop`. Every rank must call this.

    The other ranks run `on_all_ranks` meanwhile. Rank 0 runs it after `work`, even after a `Fault` or a `Stop`.
    """
    outcome: Any = None
    if distributed.rank() == 0:
        try:
            outcome = work()
        except (Fault, Stop) as error:
            outcome = error
    if on_all_ranks:
        on_all_ranks()
    outcome = distributed.gather(outcome)[0]
    if isinstance(outcome, Fault):
        raise outcome
    if isinstance(outcome, Stop):
        raise StopTogether(str(outcome))
    return outcome
