"""Environments that were written for TRL, for Gymnasium and for TextArena run as they are."""

import os
import threading

import pytest
import torch
from collecting import prompts
from players import call

from common.messages import Stop
from common.rollouts import summaries

ADDING = [call("add", amount=2), "done"]


def rewards(rollouts):
    return [rollout.rewards.tolist() for rollout in rollouts]


def test_a_class_that_connects_and_never_closes_runs_on_a_steps_connections(episodes):
    code = """
        import socket
        made = []

        class Session:
            def __init__(self):
                self.near, self.far = socket.socketpair()
                made.append(self.near)

            def reset(self, **row):
                self.near.send(b"Go.")
                return self.far.recv(9).decode()

            def get_reward(self):
                return 1
    """
    run, held = episodes(code, environment=["MINE:Session"], rows=None, eval_size=7), []
    for step in range(20):
        assert {reward for group in rewards(run.step(step)) for reward in group} == {1}
        held.append((threading.active_count(), len(os.listdir("/dev/fd"))))
    assert len(run.mine.made) == 6 and all(now <= first for now, first in zip(held[-1], held[0], strict=True))
    run.mine.made[0].close()  # as a server that restarts would
    assert rewards(run.step(20)) == [[1] * 3] * 2 and len(run.mine.made) <= 7
    run.collector.close()
    assert {each.fileno() for each in run.mine.made} == {-1}


@pytest.mark.parametrize(
    ("start", "add"),
    [
        ("self.total = 0", "self.total += amount"),
        (
            "self.seen, self.lock = {'all': []}, threading.Lock()",
            "self.seen['all'] += [amount]; self.total = sum(self.seen['all'])",
        ),
        ("self.game = Game(); self.game.lock = threading.Lock()", "self.game.total += 2; self.total = self.game.total"),
        ("self.moves = queue.Queue()", "self.moves.put(1); self.total = amount * self.moves.qsize()"),
        ("self.held = [sqlite3.connect(':memory:')]", "self.held[0].execute('create table t (a)'); self.total = 2"),
        ("self.box = Box(); self.seen = self.box.seen", "self.box.seen += [amount]; self.total = sum(self.seen)"),
        ("pass", "self.total = getattr(self, 'total', 0) + amount"),
        ("self.game = Game()", "self.game.total += amount; self.total = self.game.total"),
        ("self.steps = (n for n in range(1, 99))", "self.total = amount * next(self.steps)"),
        ("self.text = io.StringIO()", "self.text.write('x' * amount); self.total = self.text.tell()"),
        (
            "self.folder = pathlib.Path(tempfile.mkdtemp(dir=pathlib.Path(__file__).parent))",
            "tempfile.mkdtemp(dir=self.folder); self.total = amount * len(list(self.folder.iterdir()))",
        ),
        ("self.db = sqlite3.connect(':memory:')", "self.db.execute('create table t (a)'); self.total = amount"),
    ],
)
def test_state_from_init_is_never_carried_over(episodes, start, add):
    code = f'''
        import io, pathlib, queue, sqlite3, tempfile, threading
        LOG = []

        class Game:
            total = 0

        class Box:
            def __init__(self):
                self.seen = []

            def close(self):
                pass

        class Tally:
            def __init__(self):
                self.log = LOG
                {start}

            def reset(self):
                self.log.append("reset")

            def add(self, amount: int):
                """Add.

                Args:
                    amount: How much.
                """
                {add}

            def get_reward(self):
                return self.total
    '''
    run = episodes(code, ADDING, environment=["MINE:Tally"])
    for step in (1, 2, 3):
        rollouts = run.step(step)
        assert rewards(rollouts) == [[2] * 3] * 2 and not any(e.tool_errors for r in rollouts for e in r.episodes)
    assert len(run.mine.LOG) == 1 + 18


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_close_is_no_tool_and_comes_once_after_the_rewards(episodes, kind):
    code = f"""
        made = []

        class Box:
            def __init__(self):
                self.closed = 0
                made.append(self)

            def reset(self, number=0, **row):
                assert number < 9

            {kind} close(self):
                self.closed += 1

        def f(environments):
            return [each.closed for each in environments]
    """
    rows = [{"prompt": "a", "number": number} for number in (0, 1, 9)]
    run = episodes(code, rows=rows, environment=["MINE:Box"], reward=["MINE:f"])
    assert rewards(run.step()) == [[0] * 3] * 2 and {each.closed for each in run.mine.made} == {1}
    assert "close" not in run.context(run.sampler.requests[0])
    with pytest.raises(Stop, match="reset failed"):
        run.step(rows=[2])
    assert {each.closed for each in run.mine.made} == {1}


@pytest.mark.parametrize("slow", ["__init__", "close", "later step"])
def test_a_run_that_stops_closes_what_it_was_still_making_or_closing(episodes, slow):
    code = f"""
        import itertools, threading, time
        made, numbers, is_busy, is_checked = [], itertools.count(), threading.Event(), False

        def take_time():
            is_busy.set()
            for _ in range(30):
                time.sleep(0.01)

        class Box:
            def __init__(self):
                self.closed = 0
                made.append(self)
                if is_checked and {slow != "close"} and next(numbers) >= 4:
                    take_time()

            def reset(self, number=0, **row):
                if number and is_busy.wait(60):
                    raise ValueError

            def get_reward(self):
                return 1

            def close(self):
                if is_checked and {slow == "close"}:
                    take_time()
                self.closed += 1
    """
    run = episodes(code, environment=["MINE:Box"], max_staleness=2 if slow == "later step" else 0)
    run.mine.is_checked = True
    with pytest.raises(Stop, match="reset failed"):
        run.collector.collect_step(1)
    assert len(run.mine.made) > 6 and {each.closed for each in run.mine.made} == {1}


@pytest.mark.parametrize(
    "draw",
    [
        "random.randrange(10**9)",
        "randrange(10**9)",
        "random.Random().randrange(10**9)",
        "numpy.random.randint(10**9)",
        "numpy.random.default_rng().integers(10**9)",
        "torch.randint(10**9, ()).item()",
    ],
)
@pytest.mark.parametrize("where", ["__init__", "reset", "async reset"])
def test_a_groups_episodes_get_one_task_wherever_it_is_drawn(episodes, draw, where):
    code = f"""
        import random, time, numpy, torch
        from random import randrange

        def draw():
            return [time.sleep(random.SystemRandom().random() / 300) or {draw} for _ in range(3)]

        class Task:
            def __init__(self):
                self.number = {"draw()" if where == "__init__" else None}

            {"async " * ("async" in where)}def reset(self, **row):
                return str(self.number or draw())

            def get_reward(self):
                return {draw}
    """
    first, again = (episodes(code, environment=["MINE:Task"]) for _ in range(2))
    groups = first.step(1) + first.step(2)
    assert [len(set(group)) for group in prompts(groups)] == [1] * 4
    assert len({text.partition("[")[2] for group in prompts(groups) for text in group}) == 4
    assert len({*sum(rewards(groups), [])}) == 12  # after the first reply, each draws its own
    repeated = again.step(2)
    assert (prompts(repeated), rewards(repeated)) == (prompts(groups[2:]), rewards(groups[2:]))


@pytest.mark.parametrize(
    "generator", ["random.Random(0)", "numpy.random.default_rng(0)", "numpy.random.RandomState(0)"]
)
def test_a_generator_that_init_seeds_gives_each_group_its_own_task(episodes, generator):
    code = f"""
        import random, numpy
        class Task:
            def __init__(self): self.held = dict(rng={generator})
            reset, get_reward = lambda self: str(self.held["rng"].random()), lambda self: 0
    """
    run = episodes(code, rows=None, environment=["MINE:Task"])
    groups = prompts(run.step(1) + run.step(2))
    assert [len(set(group)) for group in groups] == [1] * 4 and len({group[0] for group in groups}) == 4


def test_tasks_that_an_instance_counts_through_are_refused(episodes):
    code = """
        class Task:
            def __init__(self): self.tasks = ["a", "the", "cat"]
            reset, get_reward = lambda self: self.tasks.pop(), lambda self: 0
    """
    with pytest.raises(Stop, match="every episode would get the first"):
        episodes(code, rows=None, environment=["MINE:Task"])


def test_a_game_whose_reset_needs_a_column(episodes):
    code = """
        class Game:
            def reset(self, number, seed=None): return f" {number}", {}
            def step(self, action): return "", 1, True, False, {}
    """
    assert prompts(episodes(code, environment=["MINE:Game"]).step()) == [["a 0"] * 3, ["the 1"] * 3]


def test_tasks_that_differ_all_the_same_are_reported(episodes, capsys):
    code = "import uuid\nclass Task:\n    reset, get_reward = lambda self: uuid.uuid4().hex, lambda self: 0"
    episodes(code, environment=["MINE:Task"]).step()
    assert capsys.readouterr().err.count("began with different prompts") == 1


GAMES = '''
    import random, numpy

    class Game:
        def __init__(self, turns=3):
            self.turns = turns

        def reset(self, seed=None):
            random.seed(seed)
            self.turn = 0
            return f"task {seed}", {"suffix": "Move."}

        def step(self, action):
            """A turn."""
            self.turn += 1
            reward = {"a": 0.5, "the": -1}[action]
            info = {"turn": numpy.int64(self.turn), (1, 2): self}
            return f"turn {self.turn}", numpy.float32(reward), self.turn == self.turns or reward < 0, False, info

    class Arena:
        def reset(self, num_players, seed=None):
            self.history = [f"{num_players} player"]

        def get_observation(self):
            return 0, " ".join(self.history)

        def step(self, action):
            self.history.append(action)
            return len(self.history) == 3, {}

        def close(self):
            return {0: 0.75}, {0: {"reason": "won"}}

    class ForTRL:
        def reset(self, **row):
            return f" {sorted(row)}"

        def step(self):
            """Steps."""

        def get_reward(self):
            return 4
'''


def test_a_game_needs_no_data_and_keeps_each_calls_reward(episodes):
    run = episodes(GAMES, rows=None, eval_size=3, environment=["MINE:Game"], environment_args='{"turns": 2}')
    rollouts = run.step()
    episode, seed = rollouts[0].episodes[0], prompts(rollouts)[0][0].split()[1]
    assert rewards(rollouts) == [[1] * 3] * 2 and len(episode.responses) == 1
    assert [(each.reward, each.info["turn"], list(each.tokens)) for each in episode.calls] == [
        (0.5, turn, [*run.chat.ids("a"), 1]) for turn in (1, 2)
    ]
    assert run.chat.decode([*rollouts[0].prompt, *episode.responses[0]], special=True).endswith(
        f"user\ntask {seed}\nMove.</s><|turn|>assistant\na</s><|turn|>user\nturn 1</s><|turn|>assistant\na</s>"
    )
    assert [each["reward"] for each in rollouts[0].lines[0]["calls"]] == [0.5, 0.5]

    def seeds(run, *steps):
        return {int(text.split()[1]) for step in steps for group in prompts(run.step(step)) for text in group}

    other = episodes(GAMES, rows=None, eval_size=3, environment=["MINE:Game"], seed=1)
    assert seeds(run, 0) == seeds(other, 0) == {0, 1, 2}
    assert len(trained := seeds(run, 1, 2, 3) | seeds(other, 1)) == 8 and min(trained) >= 2**20


def test_a_game_that_is_cut_short_or_trips_is_lost(episodes):
    """The first plays on, the second loses, the third rambles, and the fourth makes a move that `step` cannot read."""
    moves = ["a", "the", "cat " * 99, "dog"]
    limits = dict(group_size=4, max_turns=2, max_new_tokens=20)
    run = episodes(GAMES, lambda request: moves[request.seed[3]], environment=["MINE:Game"], **limits)
    (rollout,) = run.step(rows=[0])
    assert rollout.rewards.tolist() == [-2, -1, -2, -2]
    assert rollout.passes(-9).tolist() == [False, True, False, False]


def test_textarena_shows_the_whole_game_each_turn_and_pays_at_the_end(episodes):
    run = episodes(GAMES, rows=None, environment=["MINE:Arena"])
    first, second = run.step(rows=[0])[0].episodes[0].calls
    assert (first.reward, second.reward, second.info) == (None, 0.75, {"reason": "won"})
    assert run.context(run.sampler.requests[-1]) == "<s><|turn|>user\n1 player a</s><|turn|>assistant\n"


def test_a_row_picks_its_environment_and_sees_only_its_tools(episodes):
    specs = ["short=MINE:Game", "long=MINE:Game", "MINE:ForTRL"]
    rows = [{"prompt": "the", "environment": name} for name in ("short", "long", "ForTRL")]
    given = dict(environment=specs, environment_args='{"short": {"turns": 1}}', batch_size=3)
    run = episodes(GAMES, rows=rows, **given)
    rollouts = run.step()
    assert rewards(rollouts) == [[0.5] * 3, [1.5] * 3, [4] * 3]
    assert {request.seed[2] for request in run.sampler.requests if "<s>step " in run.context(request)} == {2}
    metrics = summaries.together_and_apart(rollouts, summaries.of_groups, "train")
    assert [metrics[f"train/{name}/task_reward"] for name in ("short", "long", "ForTRL")] == [0.5, 1.5, 4]
    assert [rollout.lines[0]["environment"] for rollout in rollouts] == ["short", "long", "ForTRL"]
    assert rewards(episodes(GAMES, rows=None, **given).step()) == rewards(rollouts)  # without data, they take turns
    with pytest.raises(Stop, match="""line 4: "environment" is 'Game'. Write one of: short, long, ForTRL"""):
        episodes(GAMES, rows=[*rows, {"prompt": "a", "environment": "Game"}], **given)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (dict(environment=["MINE:Game"], environment_args="{turns: 1}"), "--environment-args is not JSON"),
        (dict(environment=["MINE:Game"], environment_args='{"size": 1}'), "making it failed.*argument 'size'"),
        (dict(environment_args='{"size": 1}', reward=["math"]), "does nothing without --environment"),
        (dict(environment=["MINE:Game", "MINE:Game"]), "Two environments are called Game"),
        (dict(environment=["MINE:Game", "MINE:Arena"]), 'line 1: "environment" is missing'),
        (dict(environment=["MINE:Game"], tools=["tests/players.py:add"]), "Leave --tools out"),
        (dict(environment=["tests/players.py:Counter"], rows=None), 'reset takes "number".*Pass --data'),
    ],
)
def test_a_wrong_set_up(episodes, flags, message):
    with pytest.raises(Stop, match=message):
        episodes(GAMES, **flags)


def test_calls_keep_their_order_where_histories_branch(episodes):
    code = """
        from players import post, user

        def agent(base_url):
            first = post(base_url, [user("z")])
            post(base_url, [user("a")])
            post(base_url, [user("z"), first, user("more")])
            return [1, None, 4]
    """
    replies = iter(["the cat", "a", "good dog sat"])
    run = episodes(code, lambda _: next(replies), agent="MINE:agent")
    (rollout,) = run.collector.collect(run.collector.submit(run.data.train, [0], 1, 1))
    (episode,) = rollout.episodes
    assert [run.chat.decode(list(each.tokens)) for each in episode.calls] == ["the cat", "a", "good dog sat"]
    assert [each.reward for each in episode.calls] == [1, None, 4] and rollout.rewards.tolist() == [5]
    in_order = torch.tensor([token for each in episode.calls for token in each.tokens])
    trained = [[token for token, flag in zip(ids, ids.trained, strict=True) if flag] for ids in episode.responses]
    assert [own.tolist() for own in episode.by_response(in_order)] == trained and len(trained) == 2
    assert torch.equal(episode.in_order(episode.by_response(in_order)), in_order)


def test_a_rewards_extra_column_never_passes_for_the_flag_of_a_failed_episode(episodes):
    code = """
        def reward(completions, log_extra, **_):
            log_extra("failed", ["mine"] * len(completions))
            return [1] * len(completions)
    """
    line = episodes(code, reward=["MINE:reward"]).step()[0].lines[0]
    assert line["extra/failed"] == "mine" and "failed" not in line
