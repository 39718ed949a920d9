"""Run inside a launched script's process before it starts, to watch it or to make something go wrong."""

import contextvars
import datetime
import functools
import importlib
import itertools
import json
import os
import resource
import signal
import sys
import time
import types
from collections import ChainMap
from pathlib import Path

import torch


def _before(target, action):
    """Call `action(*arguments)` before each call of `module:function` or `module:Class.method`."""
    module, _, path = target.partition(":")
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, importlib.import_module(module))
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*arguments, **named):
        action(*arguments)
        return original(*arguments, **named)

    packages = itertools.accumulate(module.split("."), "{}.{}".format)
    for holder in (owner, *map(sys.modules.get, packages)):  # the faces of its packages may have it too
        if getattr(holder, name, None) is original:
            setattr(holder, name, wrapped)


def _at_call(target, number, rank, action):
    calls = itertools.count(1)
    _before(target, lambda *given: next(calls) == number and int(os.environ.get("RANK", 0)) == rank and action(*given))


def _run_dir():
    return next(word.partition("=")[2] for word in sys.argv if word.startswith("--run-dir="))


def record_gradients():
    updates = itertools.count()

    def save(step, model, *_):
        whole = {name: p.grad.full_tensor() for name, p in model.hf.named_parameters() if p.requires_grad}
        if torch.distributed.get_rank() == 0:
            torch.save(whole, f"{_run_dir()}-gradients-{next(updates):03}.pt")

    _before("common.run.guards:check_finite", save)


def record_rollouts():
    """Every batch's responses, each with its prompt, and with flags for its sampled tokens."""
    from common import distributed
    from common.rollouts import Collector

    collect = Collector.collect

    def recording(self, pending):
        rollouts = collect(self, pending)
        own = {at: each for at, each in enumerate(rollouts) if each.owner in (None, distributed.rank())}
        whole = dict(ChainMap(*distributed.gather(own)))
        groups = [
            [
                [([*rollout.prompt, *ids], [0] * len(rollout.prompt) + list(ids.trained)) for ids in episode.responses]
                for episode in rollout.episodes
            ]
            for rollout in map(whole.get, range(len(rollouts)))
        ]
        record = dict(
            step=pending.step, rows=pending.rows, groups=groups, rewards=[r.rewards.tolist() for r in rollouts]
        )
        record["versions"] = sorted({episode.version for rollout in rollouts for episode in rollout.episodes})
        if torch.distributed.get_rank() == 0:
            with open(f"{_run_dir()}-rollouts.jsonl", "a") as file:
                print(json.dumps(record), file=file)
        return rollouts

    Collector.collect = recording


def count_calls(target):
    _before(target, lambda *_: print(f"[called {target}]", flush=True))


def signal_at(target, number, name="SIGKILL", rank=0):
    """In a step, it lets any checkpoint of an earlier step be written first, so that a test knows where it resumes."""
    from common.failure import job

    def send(*_):
        if target.endswith("check_finite"):
            job.finish_saving()
        os.kill(os.getpid(), getattr(signal, name))

    _at_call(target, number, rank, send)


def raise_at(target, number, rank=0):
    def fail(*_):
        raise ValueError("the first cause")

    _at_call(target, number, rank, fail)


def exhaust_memory_at(target, number):
    _at_call(target, number, 0, lambda *_: torch.empty(2**46, dtype=torch.uint8))


def limit_file_size_at(target, number, size):
    """Writes past `size` then fail in the kernel, as on a full disk."""
    _at_call(target, number, 0, lambda *_: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)))


def fill_disk_in(target, number):
    """During that call of `module:function`, writes fail in the kernel."""
    module, _, name = target.partition(":")
    original, calls = getattr(importlib.import_module(module), name), itertools.count(1)

    def limited(*arguments, **named):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (300, limits[1]) if next(calls) == number else limits)
        try:
            return original(*arguments, **named)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    setattr(sys.modules[module], name, limited)


def cache_misses(rank, seconds):
    """As an NFS client does that looked for the run directory before it was made."""
    stat, until = os.stat, []

    def stale(path, *given, **named):
        if str(path).startswith(_run_dir()):
            until[:] = until or [time.monotonic() + seconds]
            if time.monotonic() < until[0]:
                raise FileNotFoundError(2, "No such file or directory", path)
        return stat(path, *given, **named)

    if int(os.environ["RANK"]) == rank:
        os.stat = stale


def show_exec():
    os.execve = lambda _, command, __: sys.exit(print(*command))


def allow_zero_gradients():
    importlib.import_module("common.run.watches").WeightWatch.judge = lambda *_, **__: None


def refuse_packs_over(tokens):
    from common import memory
    from common.model import Model

    forward = Model.forward

    def checked(model, pack, *args, **kwargs):
        is_a_check = model.stage == "loaded" or memory.now.phase == "the memory check"  # which make up their packs
        assert is_a_check or pack.tokens <= tokens, pack.tokens
        return forward(model, pack, *args, **kwargs)

    Model.forward = checked


def fixed_completions(shift=0.0):
    """Replace the sampler's draws by completions that depend on the seed alone, with log-probs near the true ones."""
    import oracle

    def write(request):
        ids = oracle.fixed_completion(request.seed, request.limit)
        return ids, oracle.sampler_error(ids, shift)

    _replace_the_draws(write)


def scripted_turns(model, turns):
    """The model follows `players.scripted`, and each call is written down."""
    import players
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)

    def write(request):
        ids = players.scripted(tokenizer, request.prompt, sum(request.seed[3::2]), turns)[: request.limit]
        with open(f"{_run_dir()}-calls.jsonl", "a") as file:
            file.write(json.dumps({"seed": request.seed, "context": request.prompt, "ids": ids}) + "\n")
        return ids, 0

    _replace_the_draws(write)


def _replace_the_draws(write):
    from common.model.packs.packing import Group, Pack, Piece
    from common.rollouts.sampling.builtin.decoding import ContinuousBatch

    def step(self, version):
        if self.checked < 1:  # the check at start-up
            ended = real(self, version)
            self.checked += not self.has_work
            return ended
        sequence = self.waiting.popleft()
        ids, errors = write(sequence.request)
        pack = Pack([Piece(Group(sequence.request.prompt, [ids]), 0, 0)], "shared", torch.device("cpu"))
        sequence.extend(ids, (self._model(pack, self.temperature)[0] + errors).tolist(), version)
        return [sequence]

    real, ContinuousBatch.step, ContinuousBatch.checked = ContinuousBatch.step, step, 0


def slow_updates():
    """An update lasts until every group that has been asked for is scored."""
    from common.rollouts import loop

    submitted = []
    _before("common.rollouts.collector:Collector._run_groups", lambda _, pending, *__: submitted.append(pending))
    _before("common.run.guards:check_finite", lambda *_: [loop.main_thread.serve(each.groups) for each in submitted])


def slow_rank(rank, seconds):
    if int(os.environ["RANK"]) == rank:
        _before("common.rollouts.sampling.builtin.decoding:ContinuousBatch.step", lambda *_: time.sleep(seconds))
        _before("common.rollouts.tasks.task:Task.run", lambda *_: print("[slow start]", flush=True))


def keep_the_prefix_cache():
    """From the second update on."""
    from common.rollouts.sampling.vllm.servers import Server

    call, pauses = Server.call, itertools.count()

    def keeping(self, path, *given, **named):
        keeps = path.startswith("/pause") and next(pauses)
        return call(self, path.replace("true", "false") if keeps else path, *given, **named)

    Server.call = keeping


def broadcast_by_gloo():
    """For servers on CPUs, which have a weight-transfer backend of that name."""
    from common.rollouts.sampling.vllm.broadcast import TRANSPORTS

    class Gloo:
        def __init__(self):
            self.meeting = {"store_file": f"{_run_dir()}-gloo-{time.time_ns()}"}

        def join(self, size):
            store = torch.distributed.FileStore(self.meeting["store_file"], size)
            self.group = torch.distributed.ProcessGroupGloo(store, 0, size, datetime.timedelta(seconds=60))

        def send(self, tensor):
            self.group.broadcast(tensor.cpu(), 0).wait()

        def close(self):
            self.group = None

    TRANSPORTS["gloo"] = Gloo


def leave_out(name):
    """The export lacks this tensor."""
    from common.model.weights import gather, write

    as_stored = gather.as_stored

    def without(*given):
        stored = as_stored(*given)
        shapes = {key: shape for key, shape in stored.shapes.items() if name not in key}
        return stored._replace(shapes=shapes, chunks=(chunk for chunk in stored.chunks if name not in chunk[0]))

    gather.as_stored = write.as_stored = without


def trace_all_layers():
    importlib.import_module("sweeps.fit.tracer").shortened = lambda source: [(source, 1.0)]


def device_memory(size):
    importlib.import_module("common.memory").device_bytes = lambda: size


def profile_tensor_memory(path):
    """Write the peak of live tensor memory, as the allocator reports it to torch's profiler.

    The profiler misses what gloo's threads free. So a block also counts as freed once its addresses are reused.
    """
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True)
    profiler.start()

    def allocations(events):
        for event in events:
            if event.tag.name == "Allocation":
                yield event.start_time_ns, event.extra_fields.ptr, event.extra_fields.alloc_size
            yield from allocations(event.children)

    def stop(*_):
        profiler.stop()
        live, peak = {}, 0
        for _, start, size in sorted(allocations(profiler.profiler.kineto_results.experimental_event_tree())):
            live.pop(start, None)
            if size > 0:
                live = {at: held for at, held in live.items() if at + held <= start or at >= start + size}
                live[start] = size
                peak = max(peak, sum(live.values()))
        if torch.distributed.get_rank() == 0:
            Path(path).write_text(str(peak))

    _before("common.run:Run.finish", stop)


def forget_the_builds():
    from common.kernels.cpu import native

    native.library.cache_clear()
    native.keep_freed_pages.cache_clear()


def no_pauses():
    importlib.import_module("common.rollouts.rewards.functions").RETRY_DELAYS = (0, 0)


def wait_at(target, number, path):
    """Make the file `path`, and go on once it is gone."""

    def wait(*_):
        Path(path).touch()
        while Path(path).exists():
            time.sleep(0.02)

    _at_call(target, number, 0, wait)


def close_the_pipe():
    read, write = os.pipe()
    os.close(read)
    for descriptor in (1, 2):
        os.dup2(write, descriptor)


def fake_cuda(*options):
    importlib.import_module("fake_cuda").install(f"{_run_dir()}-cuda", *options)


def plant(target, fault):
    """Run `fault`, an expression in the call's arguments, before each call."""
    _before(target, lambda *given: eval(fault, {"torch": torch, "given": given}))


def hub_on_two_nodes(rows):
    """Each download says which node asks. The data set's is a stand-in."""
    from common.data.readers import sources

    node = os.environ["GROUP_RANK"] = str(int(os.environ["RANK"]) // 2)

    def tell(what):
        os.write(1, f"[{node} asks for {what}]\n".encode())

    _before("common.hub.repository:Repository._locate", lambda *_: tell("model"))
    sources._from_the_hub = lambda *_: tell("data") or [rows]


def use_hub(url, cache, offline=False):
    """As its environment variables would, had they been set before the library was imported."""
    import mirror

    mirror.use(setattr, url, cache, offline)


def doctor_on_fake_cuda(folder):
    """With a pack and a matmul that a CPU gets through."""
    importlib.import_module("fake_cuda").install(f"{folder}/seen", (9, 0), (2, 3, 4))
    cost = importlib.import_module("common.model.packs.cost")
    cost.PACK_TOKENS["cuda"] = cost.MOST_TOKENS = 400
    importlib.import_module("sweeps.bench.flops").matmul_peak = lambda _: 1e12


def record_versions():
    """For each episode, every version of the weights that wrote one of its tokens."""
    from common.rollouts.sampling import Engine
    from common.rollouts.sampling.draws import Sequence

    def note(episode, versions):
        with open(f"{_run_dir()}-versions.jsonl", "a") as file:
            file.write(json.dumps({"episode": episode, "versions": list(versions)}) + "\n")

    async def sample(self, request, real=Engine.sample):
        episode.set(request.episode)
        return await real(self, request)

    async def completion(self, *given, real=Engine._completion):
        result = await real(self, *given)
        note(episode.get(), [self._version(label) for label in result[2] if label.startswith(self._run)])
        return result

    episode = contextvars.ContextVar("episode")
    Engine.sample, Engine._completion = sample, completion
    _before(
        f"{Sequence.__module__}:Sequence.extend",
        lambda self, _, __, version: self.request.episode and not self.stop and note(self.request.episode, [version]),
    )


def no_room():
    importlib.import_module("common.memory").room_above_the_peak = lambda: 0


def keep_busy(stream):
    getattr(importlib.import_module("common.distributed.utilisation"), stream)().has_work = True


def share_out_every_export():
    importlib.import_module("common.model.weights.write")._MIN_BYTES_PER_WRITER = 1


def say_bytes_written():
    def say(stored, tensor, *_):
        os.write(1, f"[rank {os.environ['RANK']} writes {tensor.nbytes} to {stored.path.name}]\n".encode())

    _before("common.model.weights.tensorfile:Stored.write", say)


def say_tokens_sent():
    """Whenever a rank pickles sampled tokens."""
    from common.rollouts.episodes import Sampled

    def reduce(self, protocol, real=Sampled.__reduce_ex__):
        os.write(1, f"[sends {len(self)}]\n".encode())
        return real(self, protocol)

    Sampled.__reduce_ex__ = reduce


def say_timeouts():
    def say(mesh, *_):
        for group in mesh.get_all_groups():
            print(f"[waits {group._get_backend(torch.device('cpu')).options._timeout.total_seconds():g} s]", flush=True)

    _before("common.model.parallel.parallel:even_cut", lambda _, mesh: say(mesh))


def exit_at(target):
    def leave(*_):
        print(f"[reached {target}]", flush=True)
        os._exit(0)

    _before(target, leave)


def train_no_token_rows():
    importlib.import_module("common.data").Chat.untrained_ids = []


def raise_in_the_critics_check():
    from common import memory

    def fail(model, *_):
        if model.kind == "score" and memory.now.phase == "the memory check":
            raise ValueError("the critic ran during the memory check")

    _before("common.model:Model._states", fail)


def fla_that_raises():
    """As if flash-linear-attention had been installed when transformers imported the model."""
    from transformers.integrations import hub_kernels
    from transformers.models.qwen3_5 import modeling_qwen3_5

    def chunk_gated_delta_rule(*_, **__):
        raise ValueError("transformers called flash-linear-attention")

    for name in ("fla", "fla.ops.gated_delta_rule"):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].chunk_gated_delta_rule = chunk_gated_delta_rule
    hub_kernels._PACKAGE_SUPPORTED_DEVICES.pop("fla", None)
    importlib.reload(modeling_qwen3_5)


def never_stop():
    importlib.import_module("common.data").Chat.stop_ids = frozenset({10**6})


def one_way_to_take_norms():
    """torch has one routine for the host's tensors and another for the fake device's, which round differently."""
    torch.nn.utils.get_total_norm = lambda tensors: (
        torch.stack([tensor.double().norm() for tensor in tensors]).norm().float()
    )


def report_second_copies():
    """Prints how many frozen weights FSDP gathers, and how many the sampler holds in memory of its own."""
    from torch.distributed.tensor import DTensor

    from common.rollouts.sampling.builtin import sampler

    copy_weights = sampler.copy_weights

    def reporting(policy, model, include_frozen):
        frozen = {name: weight for name, weight in policy.named_parameters() if not weight.requires_grad}
        assert frozen
        sharded = sum(isinstance(weight, DTensor) for weight in frozen.values())
        copied = sum(model.get_parameter(name).data_ptr() != weight.data_ptr() for name, weight in frozen.items())
        print(f"frozen weights: {sharded} sharded, {copied} copied")
        return copy_weights(policy, model, include_frozen)

    sampler.copy_weights = reporting
