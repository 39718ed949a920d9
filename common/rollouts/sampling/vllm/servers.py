"""One stock `vllm serve`, over HTTP: the settings that it needs, and replies that are checked before they count."""

import asyncio
import base64
import functools
import json
import math
import os
import re
import shlex
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote_to_bytes, urlsplit

import torch

from common.data.images import store
from common.data.images.stand_ins import images_in, with_placeholders
from common.data.images.tokens import ImageTokens
from common.distributed import machine
from common.flags import SamplingFlags
from common.hub import ModelSource, locate, name_and_revision
from common.messages import Stop, first_line, require, shorten
from common.messages.credentials import without_credentials
from common.rollouts.loop import Overdue, time_limit

_SHAPE_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "model_type",
)
GUARD = ["--middleware", "sweeps.guard.RequireKey"]  # makes a server ask for its API key on every route
ROOT = Path(__file__).parents[4]  # from which a server imports the middleware
_NO_LOGPROB = -9999.0  # what vLLM sends in place of NaN or minus infinity
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the values that vLLM takes for --max-lora-rank


class Fault(Exception):
    """A server did not do as it was asked. Sending it the weights again may mend that."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        """The HTTP status, if the server answered with an error."""


class Completion(NamedTuple):
    ids: list[int]
    logps: list[float]
    labels: list[str]  # of the weights that wrote it


class Prompt(NamedTuple):
    """A prompt as a server takes it."""

    body: dict[str, Any]
    expanded: list[int] | None = None  # if it has images: the ids that the server must arrive at

    @classmethod
    def of(cls, ids: list[int], tokens: ImageTokens) -> "Prompt":
        """The server gets one placeholder for each image, because it would expand our expansions again."""
        ids = tokens.with_written_image_tokens_as_padding(ids)
        images = images_in(ids)
        if not images:
            return cls({"token_ids": ids})
        parts = [{"type": "image_url", "url": store.find(image.digest).data_url()} for image in images]
        body = {"token_ids": tokens.unexpanded(ids), "content_parts": parts, "return_token_ids": True}
        return cls(body, with_placeholders(ids, tokens.image_token_id))


class ServerSettings(NamedTuple):
    """The settings that a run needs its servers to have."""

    model: str
    length: int  # the most tokens in a prompt and its completion
    lora_rank: int  # 0 if whole weights are sent
    sync: str  # how weights are sent: --engine-sync
    adapters: int = 1  # how many LoRA adapters are in use at once
    image_args: str = "{}"

    @classmethod
    def of(cls, args: SamplingFlags, length: int) -> "ServerSettings":
        """The settings that grpo.py's flags call for."""
        adapters = args.max_staleness + 2 if args.max_staleness else 1  # those of running episodes, and the new one
        lora_rank = args.lora_rank if args.sends_adapters else 0
        return cls(args.model, length, lora_rank, args.engine_sync, adapters, getattr(args, "image_args", "{}"))

    @property
    def environment(self) -> dict[str, str]:
        variables = {"VLLM_SERVER_DEV_MODE": "1"}
        if self.lora_rank:
            variables["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        return variables

    @property
    def flags(self) -> list[str]:
        name, revision = name_and_revision(locate(self.model))
        words = [name, "--revision", revision] if revision else [name]
        words += ["--enable-scale-out", "--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"]
        if self.lora_rank:
            max_rank = min((rank for rank in _LORA_RANKS if rank >= self.lora_rank), default=self.lora_rank)
            words += ["--enable-lora", "--max-lora-rank", str(max_rank), "--max-loras", str(self.adapters)]
        if json.loads(self.image_args):
            words += ["--mm-processor-kwargs", self.image_args]
        if self.sync == "nccl":
            words += ["--weight-transfer-config", '{"backend": "nccl"}']
        return [*words, *GUARD, "--max-model-len", str(self.length)]

    def adapter_fields(self, label: str) -> dict[str, str]:
        """The fields by which a request selects the adapter called `label`, in a run that sends adapters."""
        return {"model": label} if self.lora_rank else {}

    def refusal(self, url: str, cause: str) -> Stop:
        """The error for a server with wrong settings, which shows the command that starts it rightly."""
        variables = [f"{name}={value}" for name, value in self.environment.items()]
        variables += ['VLLM_API_KEY="$VLLM_API_KEY"', f"PYTHONPATH={shlex.quote(str(ROOT))}"]
        command = " ".join([*variables, shlex.join(["vllm", "serve", *self.flags])])
        return Stop(
            f"The server at {url} {cause}. Start it like this, with your own host, port and parallelism, and with "
            f"the same secret in VLLM_API_KEY as the trainer has:\n  {command}"
        )


class Server:
    def __init__(self, url: str, settings: ServerSettings) -> None:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        login, _, address = parts.netloc.rpartition("@")
        self.url = f"{parts.scheme}://{address}{parts.path}".rstrip("/").removesuffix("/v1")
        """The server's address, without any credential."""
        self._settings = settings
        self._query = dict(parse_qsl(parts.query))
        self._headers: dict[str, str] = {}
        if login:
            self._headers["Authorization"] = f"Basic {base64.b64encode(unquote_to_bytes(login)).decode()}"
        elif key := os.environ.get("VLLM_API_KEY"):
            without_credentials("key", key)  # registers the key as a secret, to be hidden in messages
            self._headers["Authorization"] = f"Bearer {key}"
        self.requests: set[asyncio.Task[Any]] = set()
        """The completions that the server is working on."""
        self.progress = 0
        """A counter that rises whenever the server finishes a completion, or takes new weights."""

    def describe_failure(self, error: Fault | Stop) -> str:
        return f"The server at {self.url} {error}"

    async def call(self, path: str, body: Any = None, seconds: float = 0) -> Any:
        """Make a GET, or with a `body` a POST. Each call opens a new connection, so none can have gone stale."""
        import aiohttp

        method = "GET" if body is None else "POST"
        try:
            async with (
                time_limit(seconds),
                aiohttp.request(
                    method,
                    self.url + path,
                    json=body,
                    params=self._query,
                    headers=self._headers,
                    timeout=aiohttp.ClientTimeout(),  # turns aiohttp's default limit off
                ) as response,
            ):
                text = await response.text(errors="replace")
        except (aiohttp.ClientError, Overdue) as error:
            raise Fault(f"does not answer ({first_line(error) or type(error).__name__})") from None
        require(
            response.status not in (401, 403),
            f"The server at {self.url} refused {'our key' if self._headers else 'a request without a key'} "
            f"({response.status}). Set VLLM_API_KEY to the key that it was started with.",
        )
        if response.status != 200:
            route = path.partition("?")[0]
            raise Fault(f"answered {route} with {response.status}: {shorten(text, 300)}", response.status)
        try:
            return json.loads(text)
        except ValueError:
            return text

    async def check(self, source: ModelSource, transports: Collection[str], seconds: float) -> dict[str, Any]:
        """Stop the run if the server's settings are wrong. Returns its model config, with its transfer `backend`."""
        try:
            info = await self.call("/server_info?config_format=json", seconds=seconds)
            model_config = info["vllm_config"]["model_config"]
        except (Fault, LookupError, TypeError) as error:
            if isinstance(error, Fault) and (error.status is None or error.status >= 500):
                raise  # the server is down or still starting
            cause = "does not show its settings, as vLLM does in development mode"
            raise self._settings.refusal(self.url, cause) from None

        backend = _section(info["vllm_config"], "weight_transfer_config").get("backend")
        problems = [*self._model_problems(model_config, source), *self._adapter_problems(info)]
        if self._settings.sync == "nccl" and backend not in transports:
            problems.append("takes no weights over NCCL")
        if problems:
            raise self._settings.refusal(self.url, ", and ".join(problems))
        if self._settings.sync == "nccl" and backend == "nccl":
            self._check_nccl(info)
        await self._check_routes(seconds)
        return model_config | {"backend": backend}

    def _model_problems(self, config: dict[str, Any], source: ModelSource) -> Iterator[str]:
        for key in ("model", "tokenizer"):
            if mismatch := _shape_mismatch(str(config.get(key)), source):
                yield f"serves another model, {mismatch}"
                break
        if config["logprobs_mode"] != "processed_logprobs":
            yield f"gives {config['logprobs_mode']}, not those at the temperature"
        if config["generation_config"] != "vllm" or config.get("override_generation_config"):
            yield "applies the checkpoint's sampling settings"
        if config["quantization"]:
            yield f"is quantised ({config['quantization']}), so it needs a bf16 export of the model"
        image_args = _section(config, "multimodal_config").get("mm_processor_kwargs") or {}
        if (source.largest_image or source.image_args) and image_args != source.image_args:
            yield f"gives its image processor {json.dumps(image_args)}, which is not what --image-args says"
        if config["max_model_len"] < self._settings.length:
            yield f"stops at {config['max_model_len']:,} tokens, short of {self._settings.length:,}"

    def _adapter_problems(self, info: dict[str, Any]) -> Iterator[str]:
        rank, adapters = self._settings.lora_rank, self._settings.adapters
        if not rank:
            return
        lora_config = _section(info["vllm_config"], "lora_config")
        loads_adapters = _section(info, "vllm_env").get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", True)
        if not loads_adapters or lora_config.get("max_lora_rank", 0) < rank:
            yield f"takes no adapters of rank {rank}"
        if lora_config.get("max_loras", adapters) < adapters:
            yield f"serves fewer than {adapters} adapters at once"
        if _section(info["vllm_config"], "parallel_config").get("data_parallel_size", 1) > 1:
            yield "has data parallelism, where an adapter reaches one replica"

    def _check_nccl(self, info: dict[str, Any]) -> None:
        """Stop if the server's NCCL version is not the trainer's. With VLLM_NCCL_SO_PATH, its version is unknown."""
        packages = str(_section(info, "system_env").get("pip_packages"))
        # This finds "2.27.5" in "nvidia-nccl-cu12==2.27.5".
        server_versions = re.findall(r"nvidia.nccl\S*==(\d+\.\d+\.\d+)", packages)
        if not server_versions or not torch.cuda.is_available() or _section(info, "vllm_env").get("VLLM_NCCL_SO_PATH"):
            return
        trainer_version = machine.nccl_version()
        require(
            trainer_version in server_versions,
            f"The server at {self.url} has NCCL {server_versions[0]} and the trainer {trainer_version}, which cannot "
            "join one another. Start it with VLLM_NCCL_SO_PATH set to the trainer's libnccl.so.2, or leave "
            "--engine-sync out.",
        )

    async def _check_routes(self, seconds: float) -> None:
        try:  # an empty body fails in any case, but only a missing route answers 404
            await self.call("/inference/v1/generate", {}, seconds)
        except Fault as fault:
            if fault.status == 404:
                raise self._settings.refusal(self.url, "has no route that takes token ids") from None
        # vLLM's --api-key guards only routes like /v1/models, and a wrong key must show before the weights are wiped.
        with suppress(Fault):  # a refused key raises `Stop`, which gets through
            await self.call("/v1/models", seconds=seconds)

    async def generate(
        self, prompt: Prompt, sampling: dict[str, Any], fields: dict[str, Any], seconds: float = 0
    ) -> Completion:
        """Sample one completion, and check it. `fields` are added to the request's body."""
        # A `logprobs` of 0 asks for the sampled token's log-prob alone.
        parameters = sampling | {"logprobs": 0, "ignore_eos": True, "detokenize": False}
        reply = await self.call(
            "/inference/v1/generate", prompt.body | {"sampling_params": parameters} | fields, seconds
        )
        completion = _parse_completion(reply)
        if prompt.expanded and reply.get("prompt_token_ids") != prompt.expanded:
            counts = f"{len(reply.get('prompt_token_ids') or ()):,} against {len(prompt.expanded):,}"
            cause = f"expands a prompt's images into other tokens than the trainer does ({counts})"
            raise self._settings.refusal(self.url, cause)
        _check_completion(completion, set(sampling["stop_token_ids"]), sampling["max_tokens"])
        return completion


def _section(info: dict[str, Any], name: str) -> dict[str, Any]:
    """A part of a server's settings, which may be absent or null."""
    return info.get(name) or {}


def _parse_completion(reply: Any) -> Completion:
    try:
        (choice,) = reply["choices"]
        ids = choice["token_ids"]
        if choice["finish_reason"] not in ("stop", "length"):
            raise Fault(f"broke a completion off ({choice['finish_reason']})")
        logps = [float(entry["logprob"]) for entry in choice["logprobs"]["content"]]
        labels = [str(span["version"]) for span in choice["weight_versions"]]
    except (LookupError, TypeError, ValueError):
        raise Fault(f"gave a reply that cannot be read: {shorten(repr(reply))}") from None
    return Completion(ids, logps, labels)


def _check_completion(completion: Completion, stop_ids: set[int], limit: int) -> None:
    ids, logps, labels = completion
    if not _ends_as_asked(ids, stop_ids, limit):
        raise Fault(f"ended a completion after {len(ids)} of {limit} tokens, which is not where it was asked to")
    if not all(_NO_LOGPROB < logp < math.inf for logp in logps):
        raise Fault("sampled a token whose log-prob is not a number, as when its weights overflow")
    if len(logps) != len(ids) or not labels:
        raise Fault("gave tokens without log-probs or without the version of its weights")


def _ends_as_asked(ids: list[int], stop_ids: set[int], limit: int) -> bool:
    """Whether `ids` end at their first stop token or at the limit, whichever comes first."""
    if not ids or len(ids) > limit or stop_ids.intersection(ids[:-1]):
        return False
    return ids[-1] in stop_ids or len(ids) == limit


@functools.cache
def _shape_mismatch(name: str, source: ModelSource) -> str:
    """How the model called `name` differs in shape from `source`, or "" if it does not.

    The result is also "" if this machine lacks the model's config. Then `Probe` catches a wrong model by its log-probs.
    """
    from huggingface_hub import try_to_load_from_cache

    try:
        path = Path(name, "config.json") if Path(name).is_dir() else try_to_load_from_cache(name, "config.json")
        served = json.loads(Path(str(path)).read_bytes())
    except (OSError, ValueError):
        return ""
    served = served.get("text_config") or served
    trained = source.text_config.to_dict()
    for key in _SHAPE_KEYS:
        if key in served and served[key] != trained.get(key):
            return f"{name}, whose {key} is {served[key]}"
    return ""
