"""Images from tools, environments and agents, in rewards, and through the tools of sweeps/."""

import json
import re
import textwrap

import players
import pytest
import seeing
import tiny
import torch
from collecting import Episodes
from launching import launch
from seeing import picture, png

from common.data.images import store
from common.data.images.stand_ins import images_in
from common.hub import ModelSource
from common.messages import Stop

CODE = '''
import json, urllib.request
from seeing import picture
seen = []

def look(seed: int) -> list:
    """Look.

    Args:
        seed: Where.
    """
    faulty = {9: {"type": "image", "image": "0.png"}, -1: picture(0).crop((0, 0, 0, 0))}
    return [faulty.get(seed) or picture(seed), "cat <image:" + "0" * 28 + ">"]

class Game:
    def reset(self, seed=None, options=None):
        self.moves = 0
        return [picture(0), "go"], {}

    def step(self, action):
        self.moves += 1
        return picture(self.moves), 1.0, self.moves == 3, False, {}

def agent(base_url, prompt, images):
    assert images[0].size == (40, 24)
    for _ in range(2):
        request = urllib.request.Request(base_url + "/chat/completions", json.dumps({"messages": prompt}).encode())
        reply = json.load(urllib.request.urlopen(request))["choices"][0]["message"]
        prompt = [*prompt, reply, {"role": "user", "content": prompt[0]["content"]}]

def blind(completions, **_):
    return [0] * len(completions)

def sizes(completions, images, completion_ids, **_):
    seen.extend([image.size for image in episode] for episode in images)
    assert max(map(max, completion_ids)) < 999
    return [len(str(completion)) % 3 for completion in completions]
'''


@pytest.fixture
def model(seer):
    return seer("Qwen3-VL", template=players.TEMPLATE, max_position_embeddings=2600)


def play(model, folder, say, rows=({"prompt": "a"},), **flags):
    return Episodes(model, folder, CODE, say, rows, dict(reward=["MINE:sizes"], batch_size=1) | flags)


def pictures_in(episode):
    (response,) = episode.responses  # each call continues the one before
    placed = images_in(response)
    assert not any(response.trained[index] for image in placed for index in image.indices)
    return [store.find(image.digest).pixels().tobytes() for image in placed]


def test_a_tools_image_is_shown_and_a_bad_one_is_a_tool_error(model, tmp_path):
    calls = "".join(players.call("look", seed=seed) for seed in (1, 9, -1))
    episodes = play(model, tmp_path, [calls, "good"], tools=["MINE:look"], max_new_tokens=500, max_length=900)
    (rollout,) = episodes.step()
    assert pictures_in(rollout.episodes[0]) == [picture(1).tobytes()] and rollout.episodes[0].tool_errors == 2
    assert "only data files may give" in episodes.context(episodes.sampler.requests[-1])
    assert episodes.mine.seen == [[(40, 24)]] * 3


def test_a_tools_image_stops_a_model_of_text(family, tmp_path):
    llama = family("Llama", template=players.TEMPLATE, max_position_embeddings=2600)
    episodes = play(
        llama,
        tmp_path,
        [players.call("look", seed=1)],
        tools=["MINE:look"],
        reward=["MINE:blind"],
    )
    with pytest.raises(Stop, match="the tool look returned an image, but .* reads only text"):
        episodes.step()


def test_an_environments_observations_are_images(model, tmp_path):
    episodes = play(model, tmp_path, ["the"], environment="MINE:Game")
    (rollout,) = episodes.step()
    assert len(images_in(rollout.prompt)) == 1
    assert pictures_in(rollout.episodes[0]) == [picture(seed).tobytes() for seed in (1, 2)]
    assert episodes.mine.seen == [[(40, 24)] * 3] * 3


def test_an_agent_gets_and_sends_data_urls(model, tmp_path):
    (tmp_path / "0.png").write_bytes(png(picture(0)))
    episodes = play(model, tmp_path, ["the"], [dict(prompt="a", images=["0.png"])], agent="MINE:agent")
    (rollout,) = episodes.step()
    assert not rollout.failure and list(rollout.prompt) == episodes.data.train.groups([0])[0].prompt
    assert pictures_in(rollout.episodes[0]) == [picture(0).tobytes()]


def test_a_blind_reward_model_or_teacher_is_refused_before_weights_load(flags, seer, tmp_path):
    data, _ = seeing.write_rows(tmp_path)
    blind = tiny.save_model(tmp_path / "blind")
    config = json.loads((tmp_path / "blind/config.json").read_text())
    config |= dict(architectures=["LlamaForSequenceClassification"], id2label={"0": "score"})
    (tmp_path / "blind/config.json").write_text(json.dumps(config))
    options = flags("grpo.py", model=seer("LLaVA"), reward=[f"model:{blind}"]) | dict(data=data)
    launch("grpo.py", **options).failed_with("would not see the images")

    teacher = seeing.save_model(tmp_path / "teacher", "SmolVLM")
    (tmp_path / "teacher/processor_config.json").write_text('{"image_seq_len": 9}')
    options = flags("distill.py", model=seer("SmolVLM")) | dict(data=data, teacher=teacher)
    launch("distill.py", **options).failed_with("writes an image as 45 tokens, and the student as 20")


@pytest.mark.slow
def test_a_tools_images_reach_the_rank_that_trains_them(flags, model, tmp_path):
    (tmp_path / "mine.py").write_text(textwrap.dedent(CODE))
    options = flags("grpo.py", model=model, batch_size=1, max_steps=1, max_new_tokens=350)
    options |= dict(tools=[f"{tmp_path}/mine.py:look"])
    turns = [players.call("look", seed=1) + players.call("look", seed=2), "SAMPLE"]
    hooks = [("record_gradients",), ("scripted_turns", model, turns)]
    hooks += [("count_calls", "common.model.selfcheck.check:check_images")]
    one, three = (
        launch("grpo.py", ranks=ranks, hooks=hooks, **options | dict(run_dir=tmp_path / str(ranks))).succeeded()
        for ranks in (1, 3)
    )
    assert one.series("train/grad_norm")[0] > 0 and one.output.count("check_images]") == 1
    torch.testing.assert_close(three.gradients, one.gradients, rtol=1e-3, atol=1e-5)
    assert len(list((three.dir / "images").glob("*.jpg"))) == 2


@pytest.mark.slow
def test_images_go_through_export_generate_score_select_report_and_fit(flags, seer, tmp_path):
    _, rows = seeing.write_rows(tmp_path)
    url = store.Image.of(png(picture(7))).data_url()
    rows.append(rows[0] | dict(prompt=[dict(role="user", content=[dict(type="image_url", image_url=url)])], images=[]))
    data = tiny.write_rows(tmp_path / "all.jsonl", rows)
    options = flags("grpo.py", model=seer("SmolVLM"), max_steps=1, batch_size=6, logged_groups=6, lora_rank=2)
    options |= dict(data=data, image_args='{"do_image_splitting": false, "image_seq_len": 4}')
    run = launch("grpo.py", **options).succeeded()
    for export in ("model", "adapter"):
        assert not ModelSource(str(run.dir / export)).processor.image_processor.do_image_splitting

    samples, scores, pairs = (tmp_path / name for name in ("a/samples.jsonl", "b/c/scores.jsonl", "d/pairs.jsonl"))
    launch("sweeps.generate", model=run.dir, data=data, out=samples, samples=3, max_new_tokens=400).succeeded()
    (tmp_path / "mine.py").write_text(
        "def reward(completions, images, **_):\n    return [len(completions[0]) / 1e4 + len(images[0])]\n"
    )
    launch("sweeps.score", reward=[f"{tmp_path}/mine.py:reward"], data=samples, out=scores).succeeded()
    lines = [json.loads(line) for line in scores.read_text().splitlines()]
    assert [int(line["score"]) for line in lines[::3]] == [1, 1, 2, 1, 0, 1]
    assert (scores.parent / lines[-1]["images"][0]).read_bytes() == png(picture(7))
    assert len({line["row_hash"] for line in lines}) == 6

    tiny.write_rows(
        scores, [line | dict(truncated=False, completion=f"a{at}", score=at) for at, line in enumerate(lines)]
    )
    launch("sweeps.select", data=scores, out=pairs, keep="pairs").succeeded()
    dry_run = launch("dpo.py", model=run.dir, data=pairs, eval_size=0, dry_run=True).succeeded()
    assert "6 images in 5 rows" in dry_run.output and "4 tokens" in dry_run.output

    for source in ([run.dir], ["--samples", scores]):
        launch("sweeps.report", *source, out=tmp_path).succeeded()
        page = (tmp_path / "report.html").read_text()
        assert 'src="data:image/jpeg;base64,/9j/' in page and not re.search("&lt;image", page)
        (tmp_path / "report.html").unlink()
    estimate = launch("sweeps.fit", "dpo.py", devices=1, model=run.dir, data=pairs, eval_size=0).succeeded()
    assert "vision tower" in estimate.output
