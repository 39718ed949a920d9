"""The sections of flags that scripts inherit."""

import dataclasses
import importlib
import re

import pytest

from common.flags import parse
from common.messages import Stop


@pytest.mark.parametrize("script", ["sft", "reward", "dpo", "grpo", "distill"])
def test_help_has_the_scripts_flags_first_and_each_flag_and_default_once(script, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    schema = importlib.import_module(script).Args
    with pytest.raises(SystemExit):
        parse(schema, ["--help"])
    page = re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out)
    page = re.sub(r"[─╭╮╰╯│]", " ", page)  # where the terminal can show boxes
    titles = re.findall(r"^ +([a-z ]*options) *$", page, re.MULTILINE)
    sampled = ["episode options", "sampling options"] if script in ("grpo", "distill") else []
    assert titles == ["options", "run options", "data options", "memory options", *sampled]
    assert page.index(" --lr FLOAT") < page.index("run options") < page.index(" --run-dir {")

    entries = re.split(r"\n {1,2}(?=--\w)", page)[1:]
    shown = sorted(re.match(r"--([\w-]+)", entry)[1].replace("-", "_") for entry in entries)
    assert shown == sorted(field.name for field in dataclasses.fields(schema))
    assert not [entry for entry in entries if entry.lower().count("default:") > 1]


@pytest.mark.parametrize("flag", ["save_every", "eval_size", "pack_tokens", "max_turns", "max_staleness", "lr"])
def test_every_section_checks_its_flags(flag):
    with pytest.raises(Stop, match=f"--{flag.replace('_', '-')} is -1"):
        importlib.import_module("grpo").Args("model", **{flag: -1})
