"""A strict stand-in for `vllm serve`, on plain transformers. It refuses what vLLM would accept and ignore.

`python standin.py MODEL --port N` serves. Each of its `faults` is a way in which a real server has gone wrong.
"""

import copy
import json
import os
import sys
import threading
from collections import Counter
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl

import oracle
import torch
import torch.distributed as dist
from safetensors.torch import load_file

BLOCK = 32
SAMPLING = {"max_tokens", "temperature", "seed", "logprobs", "stop_token_ids", "ignore_eos", "detokenize"}


class Standin:
    def __init__(self, folder, port=0, faults=(), **settings):
        self.folder, self.faults, self.settings, self.seen = str(folder), set(faults), settings, []
        self.counts, self.lock, self.running, self.before = Counter(), threading.Lock(), threading.Event(), {}
        self.port, self.key = port, os.environ["VLLM_API_KEY"]
        self.start()

    def start(self):
        self.model, self.version, self.adapters, self.cached, self.group = (
            oracle.load(self.folder),
            "default",
            {},
            {},
            None,
        )
        self.running.set()
        standin = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self, body=None):
                path = self.path.partition("?")[0]
                if self.headers["Authorization"] != f"Bearer {standin.key}":
                    return self.send_error(401)
                standin.counts[path] += 1
                standin.before.get((path, standin.counts[path]), str)()
                try:
                    route = getattr(standin, path.rpartition("/")[2], None) if path not in standin.faults else None
                    status, reply = (200, route(**body or {})) if route else (404, "Not Found")
                except (TypeError, AssertionError, LookupError, RuntimeError) as error:
                    status, reply = 400 if isinstance(error, TypeError) else 500, repr(error)
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

            def do_POST(self):
                query = dict(parse_qsl(self.path.partition("?")[2]))
                self.do_GET(query | json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 256

            def handle_error(self, *_):
                pass

        self.http = Server(("127.0.0.1", self.port), Handler)
        self.port = self.http.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self.http.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        self.http.shutdown()
        self.http.server_close()

    def restart(self):
        self.stop()
        self.start()

    def health(self):
        return ""

    def server_info(self):
        model = dict(model=self.folder, dtype="torch.float32", max_model_len=1024, quantization=None)
        model |= dict(logprobs_mode="processed_logprobs", generation_config="vllm") | self.settings
        rest = dict(lora_config={"max_lora_rank": 16, "max_loras": 4}, weight_transfer_config={"backend": "gloo"})
        return {"vllm_config": {"model_config": model} | rest}

    def generate(self, token_ids, sampling_params, cache_salt=None, model=None):
        assert (
            sampling_params.keys() - {"top_p"} == SAMPLING
            and sampling_params["ignore_eos"]
            and 0 <= sampling_params["seed"] < 2**63
        )
        generator, ids, logps, versions = torch.Generator().manual_seed(sampling_params["seed"]), [], [], []
        limit, stops, reason = sampling_params["max_tokens"], sampling_params["stop_token_ids"], "length"
        self.seen += [token_ids] * bool(stops)
        if stops and ("shortens" in self.faults or ("aborts" in self.faults and len(self.seen) == 3)):
            limit, reason = 1, "abort" if "aborts" in self.faults else "length"
        while len(ids) < limit and not set(ids) & set(stops):
            self.running.wait()
            with self.lock, torch.no_grad():
                if not self.running.is_set():
                    continue
                now = self.adapters[model] if model else self.model
                key = cache_salt, model, tuple(token_ids[:BLOCK])
                if len(token_ids) > BLOCK and key not in self.cached:
                    self.cached[key] = now(torch.tensor([key[2]]), use_cache=True).past_key_values
                past = copy.deepcopy(self.cached[key]) if len(token_ids) > BLOCK else None
                logits = now(torch.tensor([(token_ids + ids)[BLOCK * bool(past) :]]), past_key_values=past).logits[
                    0, -1
                ]
                tempered = (logits / (sampling_params["temperature"] or 1e-6)).log_softmax(-1)
                likelier = (tempered[:, None] < tempered).float() @ tempered.exp() if "top_p" in sampling_params else 0
                tempered = tempered.masked_fill(
                    torch.as_tensor(likelier >= sampling_params.get("top_p", 1)), -torch.inf
                )
                ids.append(int(torch.multinomial(tempered.exp(), 1, generator=generator)))
                logps.append(
                    {"logprob": float((logits.log_softmax(-1) if "raw" in self.faults else tempered)[ids[-1]])}
                )
                versions.append({"version": self.version, "start": len(ids) - 1, "end": len(ids)})
        reason = "stop" if ids[-1] in stops and reason != "abort" else reason
        return {
            "choices": [
                dict(token_ids=ids, logprobs={"content": logps}, finish_reason=reason, weight_versions=versions)
            ]
        }

    def pause(self, mode, clear_cache):
        assert mode == "keep"
        with self.lock:
            self.running.clear()
            if clear_cache == "true":
                self.cached.clear()

    def resume(self):
        self.running.set()

    def weight_checker(self, action):
        assert action == "reset"
        self._load({name: 0 * value for name, value in self.model.state_dict().items()}, everything=True)

    def collective_rpc(self, method, kwargs):
        assert method == "reload_weights"
        for path in Path(kwargs["weights_path"]).glob("*.safetensors"):
            self._load(load_file(path))
        self.versions_on_disk = len(list(Path(kwargs["weights_path"]).parent.iterdir()))

    def _load(self, tensors, everything=False):
        assert not self.running.is_set()
        dropped = "missing tensor" in self.faults and not everything
        self.model.load_state_dict(
            {n: t for n, t in tensors.items() if not (dropped and "1.mlp.up" in n)}, strict=False
        )

    def update_weight_version(self, new_version):
        self.version = new_version

    def weight_info(self):
        return {"weight_version": self.version}

    def load_lora_adapter(self, lora_name, lora_path):
        from peft import PeftModel

        assert lora_name not in self.adapters
        self.adapters[lora_name] = PeftModel.from_pretrained(copy.deepcopy(self.model), lora_path).eval()

    def unload_lora_adapter(self, lora_name):
        del self.adapters[lora_name]

    def get_world_size(self):
        return {"world_size": 1}

    def init_weight_transfer_engine(self, init_info):
        store, place = dist.FileStore(init_info["store_file"], init_info["world_size"]), init_info["rank_offset"]
        self.group = dist.ProcessGroupGloo(store, place, init_info["world_size"], timedelta(seconds=60))

    def start_weight_update(self):
        assert not hasattr(self, "received"), "a weight update is already active"
        self.received = {}

    def update_weights(self, update_info):
        for name, dtype, shape in zip(*(update_info[key] for key in ("names", "dtype_names", "shapes")), strict=True):
            self.received[name] = torch.empty(shape, dtype=getattr(torch, dtype))
            self.group.broadcast(self.received[name], 0).wait()

    def finish_weight_update(self):
        self._load(vars(self).pop("received"))


if __name__ == "__main__":
    assert sys.argv[sys.argv.index("--host") + 1] == "127.0.0.1" and "processed_logprobs" in sys.argv
    assert sys.argv.count("sweeps.guard.RequireKey") == 1 and len(os.environ["VLLM_API_KEY"]) == 48
    Standin(sys.argv[1], int(sys.argv[sys.argv.index("--port") + 1]))
    threading.Event().wait()
