"""Images in data: every way to write them gives the same ids, and every fault names its row before weights load."""

import base64
import json
import os
import struct
import zlib

import datasets
import numpy as np
import PIL.Image
import pytest
import seeing
import tiny
from hypothesis import given
from hypothesis import strategies as st
from seeing import picture, png

from common.data import Chat, load_data, show_examples
from common.data.groups import shared_length_of_arrays, trained_flags
from common.data.images import store
from common.data.images.stand_ins import STAND_IN, images_in, stand_ins, with_placeholders
from common.data.readers.files import Row
from common.files.images import UnreadableImage, decode
from common.hub import ModelSource
from common.messages import Stop

CAT = png(picture(0))
URL = "data:image/png;base64," + base64.b64encode(CAT).decode()
TEXT, SLOT = dict(type="text", text="the cat"), dict(type="image")


def chat(*content):
    return [dict(role="user", content=list(content)), dict(role="assistant", content="good")]


def alpaca(prompt="<image>the cat", **more):
    return dict(prompt=prompt, response="good", **more)


@pytest.fixture
def read(seer, tmp_path):
    (tmp_path / "cat.png").write_bytes(CAT)
    (tmp_path / "dog.png").write_bytes(png(picture(1, (24, 48))))

    def read(rows, model=None, image_args="{}", template="auto", **options):
        read.chat = Chat(ModelSource(model or seer("Qwen3-VL"), image_args=image_args), template)
        path = tiny.write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else str(rows)
        defaults = dict(eval_size=0, max_length=400, columns=[], responses=1, every_turn=True)
        return load_data(read.chat, path, None, **defaults | options)

    return read


def ids_of(data, row=0):
    (group,) = data.train.groups([row])
    return group.prompt + group.responses[0]


def test_every_shape_gives_the_same_ids(read, tmp_path):
    shapes = [
        alpaca(images=["cat.png"]),
        alpaca(image="cat.png"),
        alpaca("the cat", images=["cat.png"]),
        alpaca(images='["cat.png"]'),
        alpaca(images=[dict(bytes=None, path=str(tmp_path / "cat.png"))]),
        alpaca(images=[dict(image=f"file://{tmp_path}/cat.png")]),
        alpaca(image=base64.b64encode(CAT).decode()),
        dict(messages=chat(SLOT | dict(text=None, index=0), TEXT | dict(index=None)), images=["cat.png"]),
        dict(messages=chat(TEXT), image=URL),
        dict(messages=chat(dict(type="image_url", image_url=dict(url=URL, detail="low")), TEXT)),
        dict(messages=chat(dict(type="input_image", image_url=URL), TEXT)),
        dict(messages=chat(SLOT | dict(path="cat.png"), TEXT)),
        dict(messages=chat(SLOT | dict(url="cat.png"), TEXT)),
        dict(messages=chat(SLOT | dict(source=dict(type="base64", data=URL.partition(",")[2])), TEXT)),
        dict(messages=[dict(role="user", content="the cat", images=["cat.png"]), chat()[1]]),
        dict(conversations=[{"from": "human", "value": "<image>the cat"}, {"from": "gpt", "value": "good"}], image=URL),
    ]
    data = read(shapes)
    assert not data.report["train"]["unused_columns"] and data.report["train"]["images"]["count"] == len(shapes)
    expected = ids_of(data)
    assert [ids_of(data, row) for row in range(len(shapes))] == [expected] * len(shapes)
    assert [store.find(image.digest).content for image in images_in(expected)] == [CAT]

    features = datasets.Features(
        prompt=datasets.Value("string"), response=datasets.Value("string"), images=datasets.List(datasets.Image())
    )
    table = datasets.Dataset.from_list([alpaca(images=[dict(bytes=CAT, path="gone.png")])], features)
    table.to_parquet(tmp_path / "rows.parquet")
    assert ids_of(read(tmp_path / "rows.parquet")) == expected
    (tmp_path / "rows.csv").write_text("Prompt,Response,Photo\r\n<image>the cat,good, cat.png\r\n")
    assert ids_of(read(tmp_path / "rows.csv", columns=["images=photo"])) == expected


@pytest.mark.parametrize("name", seeing.FAMILIES)
def test_ids_are_the_processors_and_a_server_expands_them_back(read, seer, tmp_path, name):
    rows = [alpaca("the\n<image><image>\ncat <image>", images=["cat.png", "dog.png", "cat.png"])]
    ids = ids_of(read(rows, seer(name)))
    eyes = seeing.Eyes(seer(name))
    (row,) = eyes.rows(rows, tmp_path)
    turns = [dict(role="user", content=row["prompt"]), chat()[1]]
    assert with_placeholders(ids, read.chat.source.image_token_id) == eyes.apply_chat_template(turns)["input_ids"]
    first, second, third = (image.digest for image in images_in(ids))
    assert first == third != second
    written = seeing.FAMILIES[name]["writes"]
    text = f"<s><|turn|>user\n{rows[0]['prompt'].replace('<image>', written)}</s><|turn|>assistant\ngood</s>"
    assert read.chat.images.unexpanded(ids) == read.chat.ids(text)


def bomb():
    """A header of 100 million pixels."""
    header = b"IHDR" + struct.pack(">IIBBBBB", 10_000, 10_000, 8, 2, 0, 0, 0)
    return CAT[:12] + header + struct.pack(">I", zlib.crc32(header)) + CAT[33:]


@pytest.mark.parametrize(
    ("row", "phrase"),
    [
        (alpaca(images=["gone.png"]), "gone.png does not exist"),
        (alpaca(images=["short.png"]), "short.png is damaged or cut short"),
        (alpaca(images=["rows.jsonl"]), "not a whole file of one of these kinds"),
        (alpaca(images=["bomb.png"]), "10,000 x 10,000, over 89,000,000 pixels"),
        (alpaca(images=["deep.png"]), "more than 8 bits"),
        (alpaca(images=["thin.png"]), "cannot take an image of 900 x 2"),
        (alpaca(images=["https://example.org/cat.png"]), "none is ever fetched"),
        (alpaca(images=["cat.png", "dog.png"]), '1 place(s) for an image (<image>, or a part of the type "image")'),
        (alpaca("<image> <image>", images=["cat.png"]), 'but "images" has 1'),
        (alpaca(images=[]), "the row has no image"),
        (alpaca("a", image="cat"), "the row has no image"),
        (dict(prompt="a", response="<image>", images=["cat.png"]), "need a user's turn"),
        (dict(messages=chat(SLOT, TEXT)), 'but "images" has 0'),
        (alpaca("<|image_pad|> a", images=["cat.png"]), "has <|image_pad|> beside its images"),
        (alpaca(images=["cat.png"], rejected_images=["dog.png"]), '"rejected_images" holds an image'),
        (alpaca(images=["cat.png"], objects=dict(ref=["cat"])), 'boxes of "objects"'),
        (alpaca(img="cat.png"), "--columns images=img"),
        (alpaca(images=["cat.png"], videos=["a.mp4"]), '"videos" holds'),
        (dict(text="a cat", image="cat.png"), "plain text cannot have images"),
        (alpaca(f"<image:{'0' * 28}>"), "but not the image itself"),
        (dict(messages=[chat(TEXT)[0], dict(role="assistant", content=[SLOT | dict(path="cat.png")])]), "only write"),
    ],
)
def test_a_fault_names_its_row(read, tmp_path, row, phrase):
    (tmp_path / "short.png").write_bytes(CAT[:-200])
    (tmp_path / "bomb.png").write_bytes(bomb())
    PIL.Image.fromarray(np.full((8, 8), 999, np.uint16)).save(tmp_path / "deep.png")
    picture(0, (900, 2)).save(tmp_path / "thin.png")
    with pytest.raises(Stop, match="rows.jsonl line 2: ") as error:
        read([alpaca(images=["cat.png"]), row])
    assert phrase in str(error.value)


def test_a_model_of_text_refuses_an_image_but_not_its_name(read, llama):
    with pytest.raises(Stop, match="line 1: .* reads only text"):
        read([alpaca(images=["cat.png"])], llama)
    assert (
        len(read([alpaca("an <image> tag", image="python:3.11"), alpaca("a")], llama, columns=["ignore=image"]).train)
        == 2
    )
    with pytest.raises(Stop, match="reads only text"):
        ModelSource(llama, image_args='{"max_pixels": 999}')


def test_a_hub_data_set_names_only_its_own_files(tmp_path):
    row = Row(str(tmp_path / "data/train.arrow"), "row", 1, {}, hub_folder=tmp_path / "hub")
    assert row.locate(str(tmp_path / "hub/a.png")) == tmp_path / "hub/a.png"
    for outside in ("../cat.png", str(tmp_path / "cat.png"), "~/cat.png"):
        with pytest.raises(UnreadableImage, match="not among the files that came with its data set"):
            row.locate(outside)


def test_nulls_are_no_image_and_a_column_inside_another_leaves_that_alone(read):
    rows = [alpaca(images=["cat.png"]), alpaca("a", images=[None]), alpaca("b", image=dict(bytes=None, path=None))]
    assert read(rows).report["train"]["images"]["rows"] == 1
    extra = dict(pictures=["cat.png"], gold="4")
    data = read([alpaca(extra=extra)], columns=["images=extra.pictures"])
    assert data.train.columns(0)["extra"] == extra and len(images_in(ids_of(data))) == 1


def test_image_args_act_or_are_refused(read, seer):
    with pytest.raises(Stop, match="sets that to False itself"):
        ModelSource(seer("Gemma 3"), image_args='{"do_pan_and_scan": true}')
    rows = [alpaca(images=["cat.png"])]
    tokens = [len(images_in(ids_of(read(rows, image_args=args)))[0].indices) for args in ("{}", '{"max_pixels": 600}')]
    assert tokens == [15, 6]
    for args, phrase in [
        ('{"max_pixel": 600}', "never reads. Choose from: .*max_pixels"),
        ('{"size": {"longest_edge": 600, "shortest_edge": 256}}', "Set min_pixels and max_pixels"),
        ('{"max_pixels": 64, "min_pixels": 64}', "fewer than 4 tokens"),
        ("max_pixels=600", "not a JSON object"),
    ]:
        with pytest.raises(Stop, match=phrase):
            read(rows, image_args=args)


def test_long_rows_are_counted_and_examples_show_their_images(read, capsys):
    rows = [alpaca(images=["cat.png"]), alpaca("a"), alpaca("<image>" * 3, images=["cat.png"] * 3)]
    data = read(rows, max_length=50)
    assert data.report["train"]["dropped"] == {"too long with its images, whose size --image-args sets": 1}
    show_examples(read.chat, data.train, 1)
    assert "40 x 24 pixels, 15 tokens" in capsys.readouterr().out


def test_a_changed_or_moved_image_is_read_again(read, tmp_path):
    rows, original = [alpaca(images=["cat.png"])], png(picture(99))  # which no other test's cache has
    (tmp_path / "cat.png").write_bytes(original)
    first = read(rows)
    before = os.stat(tmp_path / "cat.png")
    (tmp_path / "cat.png").write_bytes(png(picture(5)))
    os.utime(tmp_path / "cat.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(Stop, match="cat.png has changed since the run began"):
        store.find(images_in(ids_of(first))[0].digest)
    second = read(rows)
    assert second.train.fingerprint != first.train.fingerprint

    (tmp_path / "other").mkdir()
    (tmp_path / "other/cat.png").write_bytes(original)
    moved = read(tmp_path / tiny.write_rows(tmp_path / "other/rows.jsonl", rows))
    assert moved.train.fingerprint == first.train.fingerprint
    assert store.find(images_in(ids_of(moved))[0].digest).content == original  # although the first cache is still open


def test_one_text_under_different_pictures_is_held_out_by_picture(read, tmp_path):
    for seed in range(8):
        picture(seed).save(tmp_path / f"{seed}.png")
    data = read([alpaca(images=[f"{seed % 8}.png"]) for seed in range(16)], eval_size=4)
    trained, held = ({rows.prompt(row) for row in range(len(rows))} for rows in (data.train, data.eval))
    assert (len(trained), len(held)) == (6, 2) and not trained & held


def test_pixels_are_upright_and_on_white():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(decode(png(picture(0), exif=exif)), picture(0).rotate(-90, expand=True))
    assert decode(png(PIL.Image.new("RGBA", (2, 2), (9, 9, 9, 0)))).getpixel((0, 0)) == (255, 255, 255)
    assert decode(png(PIL.Image.new("P", (2, 2), 0), "GIF", transparency=0)).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("shows_them", [True, False])
@pytest.mark.parametrize(
    "part", [dict(type="image_url", image_url=URL), SLOT | dict(url=URL), SLOT | dict(path="cat.png")]
)
def test_a_tools_image_is_seen_and_not_trained(read, tmp_path, shows_them, part):
    import players

    template = seeing.with_parts(players.TEMPLATE, "{% if SHOWS or m.role == 'user' %}<|image_pad|>{% endif %}")
    (tmp_path / "t.jinja").write_text(template.replace("SHOWS", str(shows_them).lower()))
    call = dict(role="assistant", content="", tool_calls=[dict(function=dict(name="look", arguments={}))])
    result = dict(role="tool", content=[TEXT, part])
    question, answer = chat(TEXT)
    data = read([dict(messages=[question, call, result, answer])], template=str(tmp_path / "t.jinja"))
    (response,) = data.train.groups([0])[0].responses
    (image,) = images_in(response)
    assert not any(trained_flags(response)[index] for index in image.indices)
    before_image = read.chat.decode(response[: image.indices[0]], special=True)
    assert before_image.endswith("tool\nthe cat" if shows_them else "tool\nthe cat</s><|turn|>user\n")


def test_a_template_may_take_only_parts_or_lie_beside_the_processor(read, seer, tmp_path):
    rows = [alpaca(images=["cat.png"]), alpaca("a")]
    expected = [ids_of(read(rows), row) for row in (0, 1)]
    with_images = read.chat.template
    (tmp_path / "t.jinja").write_text(with_images.replace("{% if m.content is string %}{{ m.content }}", "{% if 0 %}"))
    assert [ids_of(read(rows, template=str(tmp_path / "t.jinja")), row) for row in (0, 1)] == expected

    folder = seeing.save_model(tmp_path / "model", "Qwen3-VL")
    (tmp_path / "model/chat_template.jinja").write_text(tiny.TEMPLATE)
    with pytest.raises(Stop, match=r"line 1: the chat template writes <\|image_pad\|> 0 time"):
        read(rows, folder)
    (tmp_path / "model/chat_template.json").write_text(json.dumps(dict(chat_template=with_images)))
    assert [ids_of(read(rows, folder), row) for row in (0, 1)] == expected


DIGESTS = st.text("0f", min_size=28, max_size=28)


@given(st.lists(st.tuples(DIGESTS, st.integers(4, 9), st.integers(0, 2)), max_size=4))
def test_stand_ins_fit_int32_and_give_their_images_back(images):
    ids = [token for digest, count, gap in images for token in stand_ins(digest, count) + [7] * gap]
    found = images_in(np.array([7, *ids], np.int32))
    assert [(image.digest, len(image.indices)) for image in found] == [image[:2] for image in images]


def test_images_whose_digests_begin_alike_share_no_token():
    first, second = (np.array([5, *stand_ins("0" * 27 + last, 6)]) for last in "01")
    assert first[1] == second[1] > STAND_IN and shared_length_of_arrays(first, second) == 1
