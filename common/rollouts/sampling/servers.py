"""One stock `vllm serve`, over HTTP: the settings that it needs, and replies that are checked before they count."""

import asyncio
import base64
import functools
import json
import math
import os
import re
import shlex
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote_to_bytes, urlsplit

import torch

from common.hub import ModelSource, name_and_revision
from common.messages import Stop, first_line, require, shorten
from common.messages.credentials import without_credentials
from common.rollouts.loop import Overdue, time_limit

_SHAPE = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "model_type")
GUARD = ["--middleware", "sweeps.guard.RequireKey"]
ROOT = Path(__file__).parents[3]  # from which the server imports that
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # that vLLM takes as a limit


class Fault(Exception):
    """A server did not do as it was asked. Sending it the weights again may mend that."""


class ServerSettings(NamedTuple):
    """Those that a run needs its servers to have."""

    model: str
    length: int
    lora_rank: int
    sync: str
    adapters: int = 1  # in use at once

    @classmethod
    def of(cls, args: Any, length: int) -> "ServerSettings":
        """From grpo.py's flags. Adapters on experts travel merged into the weights."""
        adapters = args.max_staleness + 2 if args.max_staleness else 1  # those of running episodes, and the new one
        return cls(args.model, length, 0 if args.lora_experts else args.lora_rank, args.engine_sync, adapters)

    @property
    def environment(self) -> dict[str, str]:
        return {"VLLM_SERVER_DEV_MODE": "1"} | ({"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"} if self.lora_rank else {})

    @property
    def flags(self) -> list[str]:
        name, revision = name_and_revision(self.model)
        words = [name, "--revision", revision] if revision else [name]
        words += ["--enable-scale-out", "--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"]
        if self.lora_rank:
            rank = min((rank for rank in _LORA_RANKS if rank >= self.lora_rank), default=self.lora_rank)
            words += ["--enable-lora", "--max-lora-rank", str(rank), "--max-loras", str(self.adapters)]
        words += ["--weight-transfer-config", '{"backend": "nccl"}'] * (self.sync == "nccl")
        return [*words, *GUARD, "--max-model-len", str(self.length)]

    def refusal(self, url: str, cause: str) -> Stop:
        setting = [f"{name}={value}" for name, value in self.environment.items()]
        setting += ['VLLM_API_KEY="$VLLM_API_KEY"', f"PYTHONPATH={shlex.quote(str(ROOT))}"]
        command = " ".join([*setting, shlex.join(["vllm", "serve", *self.flags])])
        return Stop(
            f"The server at {url} {cause}. Start it like this, with your own host, port and parallelism, and with "
            f"the same secret in VLLM_API_KEY as the trainer has:\n  {command}"
        )


class Server:
    def __init__(self, url: str, settings: ServerSettings) -> None:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        login, _, address = parts.netloc.rpartition("@")
        self.url = f"{parts.scheme}://{address}{parts.path}".rstrip("/").removesuffix("/v1")
        """Without any credential."""
        self._settings, self._query, self._headers = settings, dict(parse_qsl(parts.query)), {}
        if login:
            self._headers["Authorization"] = f"Basic {base64.b64encode(unquote_to_bytes(login)).decode()}"
        elif key := os.environ.get("VLLM_API_KEY"):
            without_credentials("key", key)
            self._headers["Authorization"] = f"Bearer {key}"
        self.requests: set[asyncio.Task[Any]] = set()
        """The completions that it is working on."""
        self.progress = 0
        """Rises whenever it finishes one, or takes new weights."""

    async def call(self, path: str, body: Any = None, seconds: float = 0) -> Any:
        """A GET, or with a `body` a POST. Each has a connection of its own, so none can have gone stale."""
        import aiohttp

        try:
            options: dict[str, Any] = {"json": body, "params": self._query, "headers": self._headers}
            options["timeout"] = aiohttp.ClientTimeout()  # none of its own
            async with (
                time_limit(seconds),
                aiohttp.request("GET" if body is None else "POST", self.url + path, **options) as response,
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
            raise Fault(
                f"answered {path.partition('?')[0]} with {response.status}: {shorten(text, 300)}", response.status
            )
        try:
            return json.loads(text)
        except ValueError:
            return text

    async def check(self, source: ModelSource, transports: Collection[str], seconds: float) -> dict[str, Any]:
        """Its settings, if they are right."""
        settings = self._settings
        try:
            info = await self.call("/server_info?config_format=json", seconds=seconds)
            config = info["vllm_config"]
            model, lora = config["model_config"], config.get("lora_config") or {}
        except (Fault, LookupError, TypeError) as error:
            if isinstance(error, Fault) and not any(status < 500 for status in error.args[1:]):
                raise
            raise settings.refusal(self.url, "does not show its settings, as vLLM does in development mode") from None
        backend = (config.get("weight_transfer_config") or {}).get("backend")
        replicas = (config.get("parallel_config") or {}).get("data_parallel_size", 1)
        takes_adapters = (info.get("vllm_env") or {}).get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", True)
        other = next(filter(None, (_other_model(str(model.get(key)), source) for key in ("model", "tokenizer"))), "")
        wrong = {
            f"serves another model, {other}": other,
            f"gives {model['logprobs_mode']}, not those at the temperature": model["logprobs_mode"]
            != "processed_logprobs",
            "applies the checkpoint's sampling settings": model["generation_config"] != "vllm"
            or model.get("override_generation_config"),
            f"is quantised ({model['quantization']}), so it needs a bf16 export of the model": model["quantization"],
            f"stops at {model['max_model_len']:,} tokens, short of {settings.length:,}": model["max_model_len"]
            < settings.length,
            f"takes no adapters of rank {settings.lora_rank}": settings.lora_rank
            and not (takes_adapters and lora.get("max_lora_rank", 0) >= settings.lora_rank),
            f"serves fewer than {settings.adapters} adapters at once": settings.lora_rank
            and lora.get("max_loras", settings.adapters) < settings.adapters,
            "has data parallelism, where an adapter reaches one replica": settings.lora_rank and replicas > 1,
            "takes no weights over NCCL": settings.sync == "nccl" and backend not in transports,
        }
        if causes := [cause for cause, applies in wrong.items() if applies]:
            raise settings.refusal(self.url, ", and ".join(causes))
        if settings.sync == backend == "nccl":
            self._check_nccl(info)
        try:
            await self.call("/inference/v1/generate", {}, seconds)
        except Fault as fault:
            if 404 in fault.args:
                raise settings.refusal(self.url, "has no route that takes token ids") from None
        with suppress(Fault):  # --api-key guards only such routes, and the weights must not be zeroed before that shows
            await self.call("/v1/models", seconds=seconds)
        return model | {"backend": backend}

    def _check_nccl(self, info: dict[str, Any]) -> None:
        """NCCL joins no other version of itself. Where the server names its own library, that version is unknown."""
        theirs = re.findall(r"nvidia.nccl\S*==(\d+\.\d+\.\d+)", str((info.get("system_env") or {}).get("pip_packages")))
        if theirs and torch.cuda.is_available() and not (info.get("vllm_env") or {}).get("VLLM_NCCL_SO_PATH"):
            ours = ".".join(map(str, torch.cuda.nccl.version()[:3]))
            require(
                ours in theirs,
                f"The server at {self.url} has NCCL {theirs[0]} and the trainer {ours}, which cannot join one another. "
                "Start it with VLLM_NCCL_SO_PATH set to the trainer's libnccl.so.2, or leave --engine-sync out.",
            )

    async def generate(
        self, prompt: list[int], sampling: dict[str, Any], more: dict[str, Any], seconds: float = 0
    ) -> tuple[list[int], list[float], list[str]]:
        """The ids, their log-probs, and the labels of the weights that wrote them."""
        parameters = sampling | {"logprobs": 0, "ignore_eos": True, "detokenize": False}
        reply = await self.call(
            "/inference/v1/generate", {"token_ids": prompt, "sampling_params": parameters} | more, seconds
        )
        try:
            (choice,) = reply["choices"]
            ids, reason = choice["token_ids"], choice["finish_reason"]
            if reason not in ("stop", "length"):
                raise Fault(f"broke a completion off ({reason})")
            logps = [float(entry["logprob"]) for entry in choice["logprobs"]["content"]]
            labels = [str(span["version"]) for span in choice["weight_versions"]]
        except (LookupError, TypeError, ValueError):
            raise Fault(f"gave a reply that cannot be read: {shorten(repr(reply))}") from None
        stops, limit = set(sampling["stop_token_ids"]), sampling["max_tokens"]
        if not ids or len(ids) > limit or stops.intersection(ids[:-1]) or (ids[-1] not in stops and len(ids) < limit):
            raise Fault(f"ended a completion after {len(ids)} of {limit} tokens, which is not where it was asked to")
        if len(logps) != len(ids) or not all(map(math.isfinite, logps)) or not labels:
            raise Fault("gave tokens without log-probs or without the version of its weights")
        return ids, logps, labels


@functools.cache
def _other_model(name: str, source: ModelSource) -> str:
    """If this machine has that model's config, and it has another shape. The probe catches all the others."""
    from huggingface_hub import try_to_load_from_cache

    try:
        path = Path(name, "config.json") if Path(name).is_dir() else try_to_load_from_cache(name, "config.json")
        theirs = json.loads(Path(str(path)).read_bytes())
    except (OSError, ValueError):
        return ""
    theirs, ours = theirs.get("text_config") or theirs, source.text_config.to_dict()
    differences = (
        f"{name}, whose {key} is {theirs[key]}" for key in _SHAPE if theirs.get(key, ours.get(key)) != ours.get(key)
    )
    return next(differences, "")
