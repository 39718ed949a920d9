"""What is checked and set up on a node before a job starts, and the doctor."""

import contextlib
import ctypes
import os
import socket
import tempfile
import types
from pathlib import Path

import pytest
import torch
from launching import launch

from common import distributed
from common.distributed import machine
from common.messages import Stop


def driver(monkeypatch, status, version, build):
    def tell(pointer):
        pointer._obj.value = version

    monkeypatch.setattr(
        ctypes, "CDLL", lambda _: types.SimpleNamespace(cuInit=lambda _: status, cuDriverGetVersion=tell)
    )
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", build)


@pytest.mark.parametrize(
    ("status", "version", "phrase"),
    [
        (
            0,
            12040,
            r"only CUDA 12.4, .* needs CUDA 13.0. Install a CUDA 12 build of torch \(its version ends in \+cu126",
        ),
        (0, 11080, "only CUDA 11.8, .* Update the driver"),
        (803, 13000, "status is 803"),
    ],
)
def test_gpus_that_torch_cannot_use_stop_the_job(monkeypatch, status, version, phrase):
    driver(monkeypatch, status, version, "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: False)
    with pytest.raises(Stop, match=phrase):
        distributed.start()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    machine.check_driver()


@pytest.mark.parametrize(("status", "build", "warns"), [(100, "13.0", False), (100, None, False), (0, None, True)])
def test_hidden_gpus_and_a_build_for_cpus_do_not(monkeypatch, capsys, status, build, warns):
    driver(monkeypatch, status, 12040, build)
    machine.check_driver()
    assert ("install a CUDA 12 build" in capsys.readouterr().out) == warns


@pytest.mark.parametrize(
    ("own", "first", "named", "phrase"),
    [
        ("127.0.1.1", "192.0.2.1", "", "would hang.*This one has: eth0, ib0"),
        (None, "192.0.2.1", "", "would hang"),
        ("192.0.2.2", "192.0.2.1", "lo", "would hang"),
        ("192.0.2.2", "192.0.2.1", "ib0,eth9", "names eth9"),
        ("127.0.1.1", "192.0.2.1", "ib0", None),
        ("192.0.2.2", "192.0.2.1", "", None),
        ("127.0.1.1", "127.0.0.1", "", None),  # two agents on one machine
    ],
)
def test_gloo_needs_an_interface_that_other_nodes_reach(monkeypatch, own, first, named, phrase):
    def resolve(name, _):
        if not (address := {"first": first}.get(name, own)):
            raise socket.gaierror
        return [(0, 0, 0, "", (address, 0))]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(socket, "if_nameindex", lambda: list(enumerate(["lo", "eth0", "ib0"])))
    for name, value in dict(
        WORLD_SIZE="16", LOCAL_WORLD_SIZE="8", MASTER_ADDR="first", GLOO_SOCKET_IFNAME=named
    ).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(Stop, match=phrase) if phrase else contextlib.nullcontext():
        machine.check_interface()


def test_tritons_cache_is_this_nodes_and_this_users(monkeypatch, tmp_path):
    def chosen(**environment):
        monkeypatch.setattr(os, "environ", environment)
        machine.keep_triton_local()
        return Path(os.environ["TRITON_CACHE_DIR"])

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    usual = chosen()
    assert chosen() == usual and usual.parent == tmp_path and socket.gethostname() in usual.name
    assert usual.stat().st_mode & 0o077 == 0 and chosen(TRITON_CACHE_DIR="mine") == Path("mine")
    monkeypatch.setattr(os, "getuid", lambda: 54321)  # so the folder of that name belongs to someone else
    assert "54321" not in chosen().name


def test_an_optimizer_on_the_host_gets_its_share_of_the_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(96))
    monkeypatch.setattr(torch, "set_num_threads", (asked := []).append)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    machine.share_out_cores()
    assert asked == [12]


@pytest.mark.slow
def test_the_doctor_passes_on_two_ranks_and_leaves_nothing(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    output = launch("sweeps.doctor", ranks=2, model="random:qwen3-tiny", scratch=scratch).succeeded().output
    for phrase in (
        f"torch {torch.__version__[:4]}",
        "ok     all-to-all",
        "ok     c rope",
        "ok     grpo.py",
        "tokens/s",
    ):
        assert phrase in output, output
    assert "checks passed" in output and "warning" not in output and not list(scratch.iterdir()), output


@pytest.mark.slow
def test_the_doctor_fails_for_a_wrong_kernel(tmp_path):
    hooks = [("plant", "common.kernels.cpu:swiglu_backward", "given[0].mul_(2)")]
    result = launch("sweeps.doctor", hooks=hooks, model="random:qwen3-tiny", scratch=tmp_path)
    assert result.codes == [1] and "ok     c swiglu_forward" in result.output, result.output
    assert "FAILED c swiglu_backward" in result.output and "FAILED dpo.py on qwen3-tiny" in result.output
