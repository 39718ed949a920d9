"""No question that is evaluated is trained, and no default throws the data away."""

import pytest
import tiny
from test_data import assistant, user

from common.data import Chat, load_data
from common.hub import ModelSource
from common.messages import Stop


def system(text):
    return {"role": "system", "content": text}


def question(number):
    return f"What is under tree {number}?"


VARIANTS = {
    "personas": lambda n, v: [system(f"Be {v}."), user(question(n)), assistant(f"a{v}")],
    "a system turn or none": lambda n, v: [*[system("Be kind.")][:v], user(question(n)), assistant("a")],
    "spacing": lambda n, v: [user(" " * v + question(n).replace(" ", " " * (v + 1)) + "\n" * v), assistant(f"a{v}")],
    "other follow-ups": lambda n, v: [user(question(n)), assistant(f"a{v}"), user(f"And {v}?"), assistant("b")],
}


def numbers(rows):
    return {int(text.split("tree")[1].split("?")[0]) for text in map(str, map(rows.prompt, range(len(rows))))}


@pytest.mark.parametrize(("variant", "responses"), [*((name, 1) for name in VARIANTS), ("personas", 0), ("spacing", 0)])
def test_a_question_is_on_one_side_in_all_its_variants(load, tmp_path, variant, responses):
    def rows(questions, variants):
        return [{"messages": VARIANTS[variant](n, v)} for n in questions for v in variants]

    options = dict(responses=responses, every_turn=responses == 1)
    held_out = load(rows(range(60), range(10)), eval_size=50, **options)
    assert len(held_out.eval) == 50 and not numbers(held_out.eval) & numbers(held_out.train)
    given = load(
        rows(range(60), [1, 2]), eval_data=tiny.write_rows(tmp_path / "eval", rows(range(55, 70), [0])), **options
    )
    assert len(given.eval) == 15 and numbers(given.train) == set(range(55))
    assert given.report["train"]["dropped"] == {"also in the evaluation data": 10}


def test_a_question_that_stands_in_the_system_turn_is_held_out_by_that(load):
    rows = [
        {"messages": [system(question(n) + "\n" * v), user("Answer."), assistant("a")]}
        for n in range(40)
        for v in (0, 1)
    ]
    data = load(rows, eval_size=10, responses=1, every_turn=True)
    assert len(data.eval) == 10 and not numbers(data.eval) & numbers(data.train)


def test_evaluation_data_that_would_take_most_training_rows_stops_the_run(load, tmp_path):
    rows = [{"prompt": question(n % 2), "chosen": f"a{n}", "rejected": "b"} for n in range(19)]
    with pytest.raises(Stop, match="10 of the 19 rows of --data ask a question that --eval-data asks too"):
        load(rows, eval_data=tiny.write_rows(tmp_path / "eval", [rows[0] | {"chosen": "c"}]))


@pytest.fixture
def read(family, tmp_path):
    def load(lengths, eval_lengths=(), context=20_000, max_length=None, **options):
        chat = Chat(ModelSource(family("Llama", max_position_embeddings=context)))
        paths = [
            tiny.write_rows(
                tmp_path / name, [{"prompt": f"{name} {n}", "response": " cat" * size} for n, size in enumerate(sizes)]
            )
            for name, sizes in (("rows", lengths), ("other", eval_lengths))
        ]
        return load_data(
            chat, paths[0], paths[1] if eval_lengths else None, 0, max_length, [], **dict(responses=1) | options
        )

    return load


@pytest.mark.parametrize(
    ("given", "max_length", "kept"),
    [
        (dict(lengths=[10] * 6 + [6000] * 4), 6144, 10),
        (dict(lengths=[3000] * 200 + [5000]), 4096, 200),  # hardly any tokens are lost
        (dict(lengths=[10] * 4, eval_lengths=[10] * 300 + [9000]), 9216, 4),
        (dict(lengths=[10] * 6 + [4500, 9000], context=5000), 5000, 7),
        (dict(lengths=[10] * 6 + [6000] * 4, max_length=4096), 4096, 6),
        (dict(lengths=[10] * 4, responses=0, reserve=8000), 8192, 4),
    ],
)
def test_the_default_length_follows_the_data(read, given, max_length, kept):
    data = read(**given)
    assert (data.max_length, len(data.train), len(data.eval)) == (max_length, kept, len(given.get("eval_lengths", ())))
