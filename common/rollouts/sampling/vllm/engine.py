"""Samples from vLLM servers in the built-in sampler's place, and keeps their weights equal to the policy's.

Each update of the weights has a label, `plaintune-RUN-VERSION-NUMBER`, which the servers report with each completion.
RUN is a random id, VERSION is the training step, and NUMBER counts the attempts to send weights.
"""

import asyncio
import math
import os
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from common import distributed, memory
from common.data.images.tokens import ImageTokens
from common.failure import StopTogether, job
from common.files import digest
from common.flags import SamplingFlags
from common.hub import ModelSource
from common.messages import Stop, require, say, warn
from common.model import Model
from common.rollouts import loop
from common.rollouts.sampling.draws import Reply, Request, with_image_token
from common.rollouts.sampling.vllm.broadcast import TRANSPORTS
from common.rollouts.sampling.vllm.fanout import on_each_server, on_rank_0
from common.rollouts.sampling.vllm.probe import Probe
from common.rollouts.sampling.vllm.servers import Completion, Fault, Prompt, Server, ServerSettings
from common.rollouts.sampling.vllm.weights import Update, WeightSender

_TRIES = 4
_TOKENS_PER_TIMEOUT = 2048  # a request gets one --engine-timeout for every this many tokens of its limit
_FOREIGN_WEIGHTS = "has other weights than this run's, as after a restart"


class _ServerStatus(NamedTuple):
    config: dict[str, Any]
    is_fresh: bool  # the server has no weights of this run, as at the start or after a restart


class Engine:
    """Has the methods of `Sampler` that `Collector` and grpo.py use. Making one, on every rank, checks the servers."""

    def __init__(
        self, source: ModelSource, stop_ids: Collection[int], longest_prompt: int, run_dir: Path, args: SamplingFlags
    ) -> None:
        longest_timeout = distributed.TIMEOUT_SECONDS // 2  # half of how long ranks wait for one another
        require(args.engine_timeout <= longest_timeout, f"--engine-timeout may be {longest_timeout} at most.")
        self._timeout = args.engine_timeout
        self._source = source
        self._temperature = args.temperature
        self._stop_ids = sorted(with_image_token(stop_ids, source))
        self._image_tokens = ImageTokens(source)
        self._settings = ServerSettings.of(args, longest_prompt + args.max_new_tokens)
        servers = [Server(url, self._settings) for url in args.engine]
        self._servers = list({server.url: server for server in servers}.values())  # one for each URL

        folder = run_dir.resolve() / "engine"
        self._sender = WeightSender(self._servers, self._settings, folder, self._timeout, args.max_staleness)
        self._probe = Probe(
            self._servers, self._settings, source.name, self._temperature, args.max_sampler_gap, self._timeout
        )
        run_id = distributed.gather(os.urandom(4).hex())[0]  # every rank takes rank 0's
        self._run = f"plaintune-{run_id}-"  # the start of every label
        self._label = ""  # of the weights that the servers now have
        self._updates_sent = 0
        self._published = asyncio.Event()  # set, and replaced, whenever the servers have new weights

        self._last_fault = "", ""  # the label under which a server last failed, and how it failed
        self._refresh_error: StopTogether | None = None
        self._health_task: asyncio.Task[None] | None = None
        self._running_requests = 0

        # These three mean the same as in `Sampler`.
        self.most_at_once = 0
        self.sync_seconds = 0.0
        self.version = 0
        on_rank_0(self._await_servers)
        self._sender.remove_all()

    def describe(self) -> dict[str, str]:
        payload = "adapters" if self._settings.lora_rank else "weights"
        return {"sampler": f"vLLM on {len(self._servers)} server(s), {payload} by {self._settings.sync}"}

    def prepare(self, policy: Model) -> None:
        self._policy = policy

    def release(self) -> None:
        """Do nothing: the servers hold none of the trainer's memory."""

    def pause(self) -> None:
        """Do nothing: the servers do not compute on the trainer's device."""

    def close(self) -> None:
        self._sender.remove_all()

    # Sampling

    async def sample(self, request: Request) -> Reply:
        if distributed.rank() == 0 and (self._health_task is None or self._health_task.done()):
            self._health_task = asyncio.create_task(self._poll_health())
        server = self._server_for(request)
        prompt = Prompt.of(request.prompt, self._image_tokens)
        sampling = self._sampling_params(request)
        self._running_requests += 1
        self.most_at_once = max(self.most_at_once, self._running_requests)
        try:
            (ids, logps, _), version = await self._generate_with_retries(server, prompt, sampling)
        finally:
            self._running_requests -= 1
        kept_length = request.stops(ids, 0) if request.stops else None  # None without a stop string, which keeps all
        stopped = kept_length or ids[-1] in self._stop_ids
        return Reply(ids[:kept_length], logps[:kept_length], "end" if stopped else "length", version)

    def _server_for(self, request: Request) -> Server:
        """An episode stays on one server, and a group's episodes are spread over all."""
        *group_seed, index_in_group = request.episode or request.seed
        return self._servers[(int(digest(group_seed), 16) + index_in_group) % len(self._servers)]

    def _sampling_params(self, request: Request) -> dict[str, Any]:
        temperature = request.temperature or self._temperature
        params = {
            "temperature": 0 if request.greedy else temperature,
            "stop_token_ids": self._stop_ids,
            "max_tokens": request.limit,
            "seed": int(digest(request.seed)[:15], 16),  # 60 bits, which fit a signed 64-bit integer
        }
        if request.top_p < 1:
            params["top_p"] = request.top_p
        return params

    async def _generate_with_retries(
        self, server: Server, prompt: Prompt, sampling: dict[str, Any]
    ) -> tuple[Completion, int]:
        """A completion, and the version of the oldest weights that wrote it. Each retry waits for the next update."""
        for _ in range(_TRIES):
            label = self._label
            published = self._published
            try:
                completion = await self._completion(server, prompt, sampling, label)
                if not all(reported.startswith(self._run) for reported in completion.labels):
                    raise Fault(_FOREIGN_WEIGHTS)
                labels = [label] if self._settings.lora_rank else completion.labels  # a request keeps its adapter
                return completion, min(map(self._version, labels))
            except Fault as fault:
                cause = server.describe_failure(fault)
            self._record_fault(label, cause)
            await published.wait()
        raise Stop(f"{cause}, in {_TRIES} tries. Look at its log, and check that no other run uses it.")

    async def _completion(self, server: Server, prompt: Prompt, sampling: dict[str, Any], label: str) -> Completion:
        """Make one request. It may queue behind others for any time, as long as its server keeps finishing some."""
        if self._refresh_error:
            raise Fault("did not take the weights")
        # With the label as its salt, a request matches no prefix that the server cached under an earlier label.
        fields = self._settings.adapter_fields(label) | {"cache_salt": label}
        task = asyncio.create_task(server.generate(prompt, sampling, fields))
        server.requests.add(task)
        seconds = self._timeout * math.ceil(sampling["max_tokens"] / _TOKENS_PER_TIMEOUT)
        last_progress = -1
        try:
            while not task.done():
                if server.progress == last_progress:
                    raise Fault(f"finished no completion in {seconds:g} s (--engine-timeout)")
                last_progress = server.progress
                with suppress(loop.Overdue):
                    async with loop.time_limit(seconds):
                        await asyncio.wait([task])
            if task.cancelled():  # by `_announce`, after the server restarted
                raise Fault("went away")
            server.progress += 1
            return task.result()
        finally:
            task.cancel()
            server.requests.discard(task)

    def _version(self, label: str) -> int:
        """The VERSION in `plaintune-RUN-VERSION-NUMBER`."""
        return int(label.split("-")[2])

    # Faults

    @property
    def fault(self) -> str:
        """How a server has failed since it last got weights. If any rank has a fault, all must call `recover`."""
        if self._refresh_error:
            return str(self._refresh_error)
        label, cause = self._last_fault
        return cause if label == self._label else ""

    def recover(self) -> None:
        """Send the weights again, or raise the error that `refresh` held back."""
        if self._refresh_error:
            raise self._refresh_error
        cause = max(distributed.gather(self.fault))  # any rank's fault: the ranks without one give ""
        warn(f"{cause}. Its unfinished completions are dropped, and sampled again once it has the weights.")
        self._publish()

    def _record_fault(self, label: str, cause: str) -> None:
        """Record a fault under the weights of `label`, unless a later update has already mended it."""
        if label == self._label:
            self._last_fault = label, cause

    async def _poll_health(self) -> None:
        """Poll the servers while requests run, because a request to a machine that went down would hang for ever."""
        interval = min(5, self._timeout)
        await asyncio.sleep(interval)
        while self._running_requests:
            label = self._label
            for server in self._servers:
                try:
                    if not await self._has_our_weights(server):
                        raise Fault(_FOREIGN_WEIGHTS)
                except (Fault, Stop) as error:
                    self._record_fault(label, server.describe_failure(error))
            await asyncio.sleep(interval)

    async def _has_our_weights(self, server: Server) -> bool:
        return self._run in str(await server.call("/weight_info", seconds=min(30, self._timeout)))

    # Weights

    def refresh(self, policy: Model, version: int) -> None:
        """Send the policy's weights to the servers. Every rank must call this.

        A failure is held back until the next `recover`. By then the script has logged its step, and can save it.
        """
        began = time.perf_counter()
        self._policy = policy
        self.version = version
        try:
            self._publish()
        except StopTogether as error:
            self._refresh_error = error
        self.sync_seconds = time.perf_counter() - began

    @memory.phase("sending weights to the engine")
    @torch.no_grad()
    def _publish(self) -> None:
        """Send the weights and check the servers' log-probs, with retries. Then let requests use the new weights."""
        restarted: list[Server] = []  # those that were fresh in any of the tries
        for _ in range(_TRIES):
            statuses = on_rank_0(self._await_servers)
            configs = [status.config for status in statuses]
            fresh = [server for server, status in zip(self._servers, statuses, strict=True) if status.is_fresh]
            restarted += fresh
            self._updates_sent += 1
            label = f"{self._run}{self.version}-{self._updates_sent}"
            try:
                self._sender.send(self._policy, Update(label, self.version, fresh, configs[0]["backend"]))
                self._probe.check(self._policy, label, self.version, configs)
            except Fault as fault:
                cause = str(fault)
            else:
                loop.run(self._announce(label, restarted))
                return
        raise StopTogether(
            f"{cause}\nThe weights were sent {_TRIES} times. Look at its log, and check that it serves "
            f"{self._source.name} and can read {self._sender.folder}."
        )

    async def _announce(self, label: str, restarted: list[Server]) -> None:
        """Make requests use `label`, and retry those that failed or that a restarted server will never answer."""
        self._label = label
        for server in restarted:
            for request in server.requests:
                request.cancel()
        for server in self._servers:
            server.progress += 1  # the pause for an update must not time requests out
        self._published.set()
        self._published = asyncio.Event()

    def _await_servers(self) -> list[_ServerStatus]:
        """Wait until all servers answer, and check their settings."""
        deadline = time.monotonic() + self._timeout
        has_told_user = False
        while True:
            try:
                return on_each_server(self._servers, self._status)
            except Fault as fault:
                require(job.signalled_at is None, f"{fault}, and a signal stopped the run.")
                require(
                    time.monotonic() < deadline,
                    f"{fault}, after {self._timeout:g} s. Start it, or raise --engine-timeout.",
                )
                if not has_told_user:
                    say(f"{fault}. Waiting for it for up to {self._timeout:g} s.")
                    has_told_user = True
                time.sleep(0.5)

    async def _status(self, server: Server) -> _ServerStatus:
        config = await server.check(self._source, TRANSPORTS, min(30, self._timeout))
        return _ServerStatus(config, is_fresh=not await self._has_our_weights(server))
