"""Models by name, from a mirror that answers only what `from_pretrained` needs."""

import base64
import json
import re
import shutil
from collections import Counter
from pathlib import Path

import datasets
import mirror
import pytest
import tiny
import transformers
from launching import launch
from mirror import NAME, Mirror
from tokenizers import Regex, pre_tokenizers

from common.data import Chat
from common.data.readers.sources import find_source
from common.hub import ModelSource
from common.messages import Stop

END = 7  # an end of turn that only generation_config.json names


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    folder = shutil.copytree(llama, tmp_path / "served")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, END]}))
    server = Mirror(folder)
    server.folder, server.hook = folder, ("use_hub", server.url, str(tmp_path / "hf"))
    server.go_offline = lambda: mirror.use(monkeypatch.setattr, *server.hook[1:], offline=True)
    mirror.use(monkeypatch.setattr, *server.hook[1:])
    monkeypatch.setattr("time.sleep", lambda _: None)  # between the library's tries
    yield server
    server.stop()


def assert_whole(source, hub):
    assert END in Chat(source).stop_ids and Chat(source).template == tiny.TEMPLATE
    assert source.fingerprint == ModelSource(str(hub.folder)).fingerprint


@pytest.mark.parametrize("sharded", [False, True])
def test_a_model_loads_without_a_listing_and_then_without_the_mirror(hub, sharded):
    if sharded:
        model = transformers.AutoModelForCausalLM.from_pretrained(hub.folder)
        (hub.folder / "model.safetensors").rename(hub.folder / "unused")
        model.save_pretrained(hub.folder, max_shard_size="40KB")
    assert_whole(source := ModelSource(NAME), hub)
    assert (len(source.weight_files) > 1) == sharded
    assert not [path for path in hub.asked if path.startswith("/api/models")]
    hub.failing[""] = 503
    assert_whole(ModelSource(NAME), hub)
    hub.go_offline()
    assert_whole(ModelSource(NAME), hub)


def test_a_cache_that_transformers_filled_serves_in_an_outage(hub):
    for name in ("config", "generation_config", "tokenizer_config", "tokenizer", "model.safetensors", "chat_template"):
        transformers.utils.cached_file(NAME, next(hub.folder.glob(f"{name}*" if "." in name else f"{name}.*")).name)
    for hub.failing[""] in (503, 404):
        assert_whole(ModelSource(NAME), hub)


@pytest.mark.parametrize("status", [403, 500])
@pytest.mark.parametrize("name", ["generation_config.json", "chat_template.jinja", "model.safetensors"])
def test_a_file_that_could_not_be_fetched_is_not_taken_for_missing(hub, name, status):
    hub.failing[name] = status
    with pytest.raises(Stop, match=f"did not give its {name}.*{status}"):
        assert_whole(ModelSource(NAME), hub)
    hub.failing[""] = 503  # with some of the files in the cache
    with pytest.raises(Stop, match="did not give its.*503"):
        assert_whole(ModelSource(NAME), hub)
    hub.failing.clear()
    assert_whole(ModelSource(NAME), hub)


def test_what_the_hub_lacks_is_said_to_be_lacking(hub):
    (hub.folder / "model.safetensors").unlink()
    with pytest.raises(Stop, match="lacks model.safetensors"):
        print(ModelSource(NAME).weight_files)
    for name in ("some/other", "./no/such/folder"):
        with pytest.raises(Stop, match="is not a folder here"):
            ModelSource(name)


def test_a_revision_is_asked_for_and_all_other_files_come_from_its_commit(hub):
    ModelSource(f"{NAME}@v2")
    asked = {tuple(path.split("/", 5)[4:]) for path in hub.asked if "/resolve/" in path}
    assert {name for revision, name in asked if revision != mirror.COMMIT} == {"config.json"}
    assert ("v2", "config.json") in asked


def test_a_file_that_was_missing_once_is_asked_for_again(hub, tmp_path):
    hub.once["generation_config.json"] = 404
    assert END not in Chat(ModelSource(NAME)).stop_ids
    assert not list((tmp_path / "hf").rglob(".no_exist"))
    assert_whole(ModelSource(NAME), hub)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_rate_limit_is_waited_out(hub, name):
    hub.once[name] = 429
    assert_whole(ModelSource(NAME), hub)
    assert not hub.once


def test_a_model_without_optional_files_loads_from_the_cache_when_the_mirror_is_gone(hub):
    (hub.folder / "generation_config.json").unlink()
    fingerprint = ModelSource(NAME).fingerprint
    hub.stop()
    assert ModelSource(NAME).fingerprint == fingerprint


@pytest.mark.parametrize("offline", [False, True])
@pytest.mark.parametrize("configs", [["default"], ["main", "other"]])
def test_a_cached_data_set_is_read_without_the_hub(hub, tmp_path, monkeypatch, offline, configs):
    cache, rows = tmp_path / "datasets", tiny.write_rows(tmp_path / "rows.jsonl", tiny.pairs(3))
    for config in configs:  # where `load_dataset` leaves a data set from the Hub
        builder = datasets.load_dataset_builder("json", config, data_files=rows, cache_dir=str(tmp_path / config))
        builder.dataset_name = builder.info.dataset_name = "rows"
        builder.download_and_prepare(str(cache / "some___rows" / config / "0.0.0" / mirror.COMMIT))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", cache)
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", hub.url)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", offline)
    hub.failing[""] = 503
    source = find_source("some/rows", "train", 2)
    assert [row.values for row in source.rows((), Counter())] == tiny.pairs(3)
    assert configs[0] in source.files[0].parts


@pytest.mark.parametrize("name", [NAME, "some/other"])
def test_one_rank_on_each_node_talks_to_the_hub(flags, hub, name):
    hooks = [hub.hook, ("hub_on_two_nodes", flags("dpo.py")["data"])]
    result = launch("dpo.py", ranks=4, hooks=hooks, **flags("dpo.py", model=name, data="some/data", dry_run=True))
    if name == NAME:
        asked = re.findall(r"\[(.) asks for (\w+)]", result.succeeded().output)
        assert len(asked) == len(set(asked)) and set(asked) >= {(n, what) for n in "01" for what in ("data", "model")}
    else:
        result.failed_with("the Hub did not give its config.json")


@pytest.mark.slow
def test_a_mistral_splits_text_by_the_pattern_that_it_was_trained_with(tmp_path):
    folder = Path(tiny.save_model(tmp_path, "Mistral"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"transformers_version": "4.50.0"}))
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([f"<{number}>" for number in range(100_000)])  # smaller vocabularies are left alone
    wrong = pre_tokenizers.Split(Regex(r"(?i:'s|'t)|\p{L}+|."), "isolated")
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [wrong, pre_tokenizers.ByteLevel(False, False, False)]
    )
    tokenizer.save_pretrained(folder)
    split = ModelSource(str(folder)).tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str
    assert [piece for piece, _ in split("'The'")] == ["'The", "'"]


def test_a_mistral_with_tekken_json_trains(flags, tmp_path):
    pytest.importorskip("mistral_common")
    folder = Path(tiny.save_model(tmp_path / "mistral", "Mistral"))
    vocab = [{"rank": n, "token_bytes": base64.b64encode(bytes([n])).decode(), "token_str": None} for n in range(256)]
    config = dict(pattern=r"\S+|\s+", num_vocab_tokens=256, default_vocab_size=300, default_num_special_tokens=44)
    (folder / "tekken.json").write_text(json.dumps({"config": config | {"version": "v3"}, "vocab": vocab}))
    assert type(transformers.AutoTokenizer.from_pretrained(folder)).__name__ == "MistralCommonBackend"
    assert (launch("dpo.py", **flags("dpo.py", model=folder)).succeeded().dir / "model/chat_template.jinja").is_file()
