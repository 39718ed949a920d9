"""Samples from vLLM servers in the built-in sampler's place, and keeps their weights the policy's."""

import asyncio
import itertools
import math
import os
import shutil
import time
from collections import deque
from collections.abc import Callable, Collection, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch

from common import distributed, memory
from common.data import Group
from common.failure import StopTogether, job
from common.files import digest
from common.hub import ModelSource
from common.messages import Stop, require, say, warn
from common.model import Model, export
from common.model.selfcheck import probe_ids
from common.model.stored_rows import whole_tensors
from common.rollouts import loop
from common.rollouts.sampling.broadcast import TRANSPORTS, Broadcast
from common.rollouts.sampling.draws import Reply, Request
from common.rollouts.sampling.servers import Fault, Server, ServerSettings

T = TypeVar("T")
_TRIES = 4
_TOKENS_IN_A_TIMEOUT = 2048  # that a server must be able to write in --engine-timeout
_PROBE_TOKENS = 136, 8  # a prompt that fills blocks of the prefix cache, and a completion
_FP32_GAP = 1e-3  # in the mean, in nats


class EngineFlags(Protocol):
    model: str
    engine: list[str]
    engine_timeout: float
    max_new_tokens: int
    temperature: float
    max_staleness: int
    max_sampler_gap: float


class Engine:
    """Has the methods of `Sampler` that `Collector` and grpo.py use. Making one, on every rank, checks the servers."""

    def __init__(
        self, source: ModelSource, stop_ids: Collection[int], longest_prompt: int, run_dir: Path, args: EngineFlags
    ) -> None:
        self._staleness, self._timeout, self._max_gap = args.max_staleness, args.engine_timeout, args.max_sampler_gap
        require(
            self._timeout <= distributed.PATIENCE / 2, f"--engine-timeout may be {distributed.PATIENCE // 2} at most."
        )
        self._source, self._folder = source, run_dir.resolve() / "engine"  # the weights pass through it
        self._needs = ServerSettings.of(args, longest_prompt + args.max_new_tokens)
        self._servers = list({(server := Server(url, self._needs)).url: server for url in args.engine}.values())
        self._sampling: dict[str, Any] = {"temperature": args.temperature, "stop_token_ids": sorted(stop_ids)}
        self._run = f"plaintune-{distributed.gather(os.urandom(4).hex())[0]}-"  # each label goes on: VERSION-NUMBER
        self._label, self._sent, self._kept = "", 0, deque[str]()
        self._broadcast: Broadcast | None = None
        self._fault = "", ""  # the label under which a server last failed, and how
        self._error: StopTogether | None = None
        self._running = self.most_at_once = self.version = 0
        self.sync_seconds = 0.0
        self._published = asyncio.Event()  # set, and replaced, whenever the servers have new weights
        self._watcher: asyncio.Task[None] | None = None
        self._on_rank_0(self._await_servers)
        self.close()

    def describe(self) -> dict[str, str]:
        way = "adapters" if self._needs.lora_rank else "weights"
        return {"sampler": f"vLLM on {len(self._servers)} server(s), {way} by {self._needs.sync}"}

    def prepare(self, policy: Model) -> None:
        self._policy = policy

    def release(self) -> None:
        """It holds no memory here."""

    def pause(self) -> None:
        """It computes nothing here."""

    def close(self) -> None:
        """Remove what was sent, also by an earlier run in this folder."""
        if distributed.rank() == 0:
            while self._kept:
                self._remove(self._kept.popleft())
            shutil.rmtree(self._folder, ignore_errors=True)

    def refresh(self, policy: Model, version: int) -> None:
        """A failure waits for the next `recover`. By then the script has logged its step, which can so be saved."""
        began, self._policy, self.version = time.perf_counter(), policy, version
        try:
            self._publish()
        except StopTogether as error:
            self._error = error
        self.sync_seconds = time.perf_counter() - began

    @property
    def fault(self) -> str:
        """How a server has failed since it last got weights. If any rank has one, all must call `recover`."""
        return str(self._error or "") or (self._fault[1] if self._fault[0] == self._label else "")

    def recover(self) -> None:
        if self._error:
            raise self._error
        cause = max(distributed.gather(self.fault))
        warn(f"{cause}. Its unfinished completions are dropped, and sampled again once it has the weights.")
        self._publish()

    async def sample(self, request: Request) -> Reply:
        if distributed.rank() == 0 and (self._watcher is None or self._watcher.done()):
            self._watcher = asyncio.create_task(self._watch())
        *group, number = request.episode or request.seed  # an episode stays on one server, and a group spreads over all
        server = self._servers[(int(digest(group), 16) + number) % len(self._servers)]
        sampling = self._sampling | {"max_tokens": request.limit, "seed": int(digest(request.seed)[:15], 16)}
        sampling["temperature"] = 0 if request.greedy else request.temperature or sampling["temperature"]
        sampling |= {"top_p": request.top_p} if request.top_p < 1 else {}
        self._running += 1
        self.most_at_once = max(self.most_at_once, self._running)
        try:
            ids, logps, version = await self._insist(server, request.prompt, sampling)
        finally:
            self._running -= 1
        end = request.stops(ids, 0) if request.stops else None
        ended = end or ids[-1] in self._sampling["stop_token_ids"]
        return Reply(ids[:end], logps[:end], "end" if ended else "length", version)

    async def _insist(
        self, server: Server, prompt: list[int], sampling: dict[str, Any]
    ) -> tuple[list[int], list[float], int]:
        for _ in range(_TRIES):
            label, published = self._label, self._published
            try:
                ids, logps, labels = await self._completion(server, prompt, sampling, label)
                if not all(each.startswith(self._run) for each in labels):
                    raise Fault("has other weights than this run's, as after a restart")
                return ids, logps, min(map(self._version, [label] if self._needs.lora_rank else labels))
            except Fault as fault:
                cause = f"The server at {server.url} {fault.args[0]}"
            if label == self._label:
                self._fault = label, cause
            await published.wait()
        raise Stop(f"{cause}, in {_TRIES} tries. Look at its log, and check that no other run uses it.")

    async def _completion(
        self, server: Server, prompt: list[int], sampling: dict[str, Any], label: str
    ) -> tuple[list[int], list[float], list[str]]:
        """It may wait behind others for any time, but not while its server finishes nothing."""
        if self._error:
            raise Fault("did not take the weights")
        request = asyncio.create_task(server.generate(prompt, sampling, self._addressed(label) | {"cache_salt": label}))
        server.requests.add(request)
        patience, progress = self._timeout * math.ceil(sampling["max_tokens"] / _TOKENS_IN_A_TIMEOUT), -1
        try:
            while not request.done():
                if progress == server.progress:
                    raise Fault(f"finished no completion in {patience:g} s (--engine-timeout)")
                progress = server.progress
                with suppress(loop.Overdue):
                    async with loop.time_limit(patience):
                        await asyncio.wait([request])
            if request.cancelled():
                raise Fault("went away")
            server.progress += 1
            return request.result()
        finally:
            request.cancel()
            server.requests.discard(request)

    async def _watch(self) -> None:
        """While completions are running, because the connection to a machine that went down never ends."""
        await asyncio.sleep(min(5, self._timeout))
        while self._running:
            label = self._label
            for server in self._servers:
                try:
                    if not await self._is_ours(server):
                        raise Fault("has other weights than this run's, as after a restart")
                except (Fault, Stop) as fault:
                    if label == self._label:
                        self._fault = label, f"The server at {server.url} {fault.args[0]}"
            await asyncio.sleep(min(5, self._timeout))

    async def _announce(self, label: str, restarted: list[Server]) -> None:
        """Requests that failed try again now, and so do those that a restarted server will never answer."""
        self._label = label
        for request in (request for server in restarted for request in server.requests):
            request.cancel()
        for server in self._servers:
            server.progress += 1
        self._published.set()
        self._published = asyncio.Event()

    async def _is_ours(self, server: Server) -> bool:
        return self._run in str(await server.call("/weight_info", seconds=min(30, self._timeout)))

    def _addressed(self, label: str) -> dict[str, str]:
        return {"model": label} if self._needs.lora_rank else {}

    def _version(self, label: str) -> int:
        return int(label.split("-")[2])

    @memory.phase("sending weights to the engine")
    @torch.no_grad()
    def _publish(self) -> None:
        """A server whose update failed stays paused, so that nothing is sampled from half of it."""
        restarted: list[Server] = []
        for _ in range(_TRIES):
            settings, new = self._on_rank_0(self._await_servers)
            restarted += itertools.compress(self._servers, new)
            self._sent += 1
            label = f"{self._run}{self.version}-{self._sent}"
            try:
                self._send(label, settings[0]["backend"], new)
                self._probe(label, settings)
            except Fault as fault:
                cause = fault.args[0]
            else:
                return loop.run(self._announce(label, restarted))
        raise StopTogether(
            f"{cause}\nThe weights were sent {_TRIES} times. Look at its log, and check that it serves "
            f"{self._source.name} and can read {self._folder}."
        )

    def _await_servers(self) -> tuple[list[dict[str, Any]], list[bool]]:
        """Their settings, and which do not hold weights of this run."""
        deadline, told = time.monotonic() + self._timeout, False

        async def look(server: Server) -> tuple[dict[str, Any], bool]:
            return await server.check(self._source, TRANSPORTS, min(30, self._timeout)), not await self._is_ours(server)

        while True:
            try:
                settings, new = zip(*self._on_each(look), strict=True)
                return list(settings), list(new)
            except Fault as fault:
                require(job.signalled_at is None, f"{fault.args[0]}, and a signal stopped the run.")
                require(
                    time.monotonic() < deadline,
                    f"{fault.args[0]}, after {self._timeout:g} s. Start it, or raise --engine-timeout.",
                )
                if not told:
                    say(f"{fault.args[0]}. Waiting for it for up to {self._timeout:g} s.")
                told = True
                time.sleep(0.5)

    def _send(self, label: str, backend: str, new: list[bool]) -> None:
        path, needs = self._folder / label, self._needs

        def post(route: str, body: Any) -> None:
            self._on_each(lambda server: server.call(route, body, self._timeout))

        async def blank(server: Server) -> None:  # a tensor that never arrives would keep values that are nearly right
            with suppress(Fault):
                if new[self._servers.index(server)]:
                    await server.call("/weight_checker", {"action": "reset"}, self._timeout)

        def update() -> None:
            self._folder.mkdir(exist_ok=True)
            self._kept.append(label)
            if needs.lora_rank:
                post("/v1/load_lora_adapter", {"lora_name": label, "lora_path": str(path)})
            else:
                post("/pause?mode=keep&clear_cache=true", {})
                self._on_each(blank)
                if needs.sync == "nccl":
                    group, self._broadcast = self._broadcast, None  # one that failed is not used again
                    if group and any(new):
                        group.close()
                    if not group or any(new):
                        group = Broadcast(self._servers, backend, self._timeout)
                    group.send(tensors)
                    self._broadcast = group
                else:
                    post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(path)}})
            post("/update_weight_version", {"new_version": label})
            post("/resume", {})
            lag = self._staleness + 1  # a request keeps its adapter until it ends
            while len(self._kept) > 1 and (not needs.lora_rank or self._version(self._kept[0]) <= self.version - lag):
                self._remove(self._kept.popleft())

        if needs.sync == "nccl":
            tensors = whole_tensors(self._policy)
            self._on_rank_0(update, lambda: deque(tensors, 0))  # every rank takes part in gathering them
        else:
            (export.export_adapter if needs.lora_rank else export.export_weights)(self._policy, path)
            self._on_rank_0(update)

    def _remove(self, label: str) -> None:
        with suppress(Fault):
            if self._needs.lora_rank:
                self._on_each(lambda server: server.call("/v1/unload_lora_adapter", {"lora_name": label}, 30))
        shutil.rmtree(self._folder / label, ignore_errors=True)

    def _probe(self, label: str, settings: list[dict[str, Any]]) -> None:
        """Each server continues the same prompt twice: as its prefix cache has it, and past that cache."""
        policy, temperature = self._policy, self._sampling["temperature"]
        room = min(policy.max_length, *(each["max_model_len"] for each in settings))
        count = min(_PROBE_TOKENS[1], room - 1)
        prompt = probe_ids(policy, min(_PROBE_TOKENS[0], room - count))
        sampling: dict[str, Any] = self._sampling | {"stop_token_ids": [], "max_tokens": count, "seed": self.version}

        async def ask(server: Server) -> list[Any]:
            ways = (self._addressed(label) | salt for salt in ({}, {"cache_salt": f"{label}-probe"}))
            return await asyncio.gather(*(server.generate(prompt, sampling, way, self._timeout) for way in ways))

        replies = [reply for pair in self._on_rank_0(lambda: self._on_each(ask)) for reply in pair]
        size = policy.config.vocab_size
        group = Group(prompt, [[min(token, size - 1) for token in ids] for ids, *_ in replies])

        def gaps(temperature: float) -> list[list[float]]:
            found = torch.zeros(len(replies), count, device=distributed.device())
            for pack in policy.packs([group], split=True):
                found[pack.responses] = policy(pack, temperature)
            gap = distributed.sum_over_ranks(found) - torch.tensor([logps for _, logps, _ in replies])
            return gap.abs().mean(1).view(-1, 2).tolist()

        for at, (cached, fresh) in enumerate(gaps(temperature)):
            exact = policy.dtype == torch.float32 and "float32" in settings[at]["dtype"]
            limit = (_FP32_GAP if exact else self._max_gap / 2) / min(temperature, 1) if self._max_gap else math.inf
            if cached <= limit and fresh <= limit:
                continue
            if fresh <= limit:
                cause = "It has a stale prefix cache. Start it with --no-enable-prefix-caching."
            elif temperature != 1 and gaps(1.0)[at][1] <= limit:
                cause = "It gives raw log-probs. Start it with --logprobs-mode processed_logprobs."
            else:
                cause = (
                    f"It did not load every tensor, or serves another model. Start it anew from {self._source.name}. "
                    "If the gap is only a sensitive model's rounding, raise --max-sampler-gap."
                )
            raise StopTogether(
                f"With the weights of step {self.version}, the log-probs of the server at {self._servers[at].url} are "
                f"{max(cached, fresh):.2g} nats from the trainer's, where {limit:.2g} is allowed. {cause}"
            )

    def _on_each(self, work: Callable[[Server], Coroutine[Any, Any, T]]) -> list[T]:
        async def named(server: Server) -> T:
            try:
                return await work(server)
            except Fault as fault:
                raise Fault(f"The server at {server.url} {fault.args[0]}") from None

        async def on_all() -> list[Any]:
            return await asyncio.gather(*map(named, self._servers), return_exceptions=True)

        results = loop.run(on_all())
        for error in (result for result in results if isinstance(result, BaseException)):
            raise error
        return results

    @staticmethod
    def _on_rank_0(work: Callable[[], T], meanwhile: Callable[[], object] = str) -> T:
        """All ranks get its result, its `Fault` or its `Stop`. All do `meanwhile` too, rank 0 afterwards."""
        result: Any = None
        try:
            result = work() if distributed.rank() == 0 else None
        except (Fault, Stop) as error:
            result = error
        meanwhile()
        if isinstance(result := distributed.gather(result)[0], Fault | Stop):
            raise result if isinstance(result, Fault) else StopTogether(str(result))
        return result
