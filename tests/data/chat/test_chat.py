"""Real chat templates, as TRL ships them, on a tiny tokenizer that has their control tokens."""

import importlib.util
import json
import re
from datetime import date
from pathlib import Path

import pytest
import tiny
from test_data import assistant, user
from transformers import LlamaConfig

from common.data.chat.chat import Chat
from common.data.formats.shapes import to_example
from common.data.formats.turns import Unusable
from common.hub import ModelSource
from common.messages import Stop

END_OF_TURN = {
    "llama3_2": "<|eot_id|>",
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "qwen3_5_think": "<|im_end|>",
    "gemma": "<end_of_turn>",
    "gemma3": "<end_of_turn>",
    "gptoss": "<|return|>",
    "phi3": "<|end|>",
    "deepseek_r1_distill": "<｜end▁of▁sentence｜>",
}


@pytest.fixture
def chat(tmp_path):
    def make(name, flag="auto", **arguments):
        template, special = None, []
        if name:
            trl = importlib.util.find_spec("trl") or pytest.skip("needs TRL's templates")
            template = (Path(trl.origin).parent / f"chat_templates/{name}.jinja").read_text()
            special = sorted(set(re.findall(r"<[|｜][\w▁]+[|｜]>|<\w+_of_turn>", template)))
        tiny.tokenizer(template, special).save_pretrained(tmp_path)
        LlamaConfig(eos_token_id=1).save_pretrained(tmp_path)
        return Chat(ModelSource(str(tmp_path)), flag, json.dumps(arguments))

    return make


@pytest.mark.parametrize("name", END_OF_TURN)
def test_one_bos_nothing_lost_and_the_end_of_turn_is_trained(chat, name):
    chat = chat(name)
    prompt, responses = [user("the cat"), assistant("sat"), user("and then")], ["\n\n  indented café", "Paris"]
    encoded = chat.encode(prompt, responses)
    end = chat.tokenizer.convert_tokens_to_ids(END_OF_TURN[name])
    for text, ids in zip(responses, encoded.responses, strict=True):
        expected = chat.tokenizer.apply_chat_template([*prompt, assistant(text)], tokenize=False)
        for pattern in ("%d %b %Y", "%Y-%m-%d"):
            expected = expected.replace(date.today().strftime(pattern), date(2025, 1, 1).strftime(pattern))
        assert chat.decode(encoded.prompt + ids, special=True) == expected
        assert (encoded.prompt + ids).count(0) == expected.count("<s>") <= 1
        assert text.strip() in chat.decode(ids) and "and then" not in chat.decode(ids) and end in ids
    assert end in chat.stop_ids
    assert ("2025" in chat.decode(encoded.prompt)) == (name in ("llama3_2", "gptoss"))


def test_template_arguments_reach_the_template_and_typos_do_not_pass(chat):
    for thinking in (True, False):
        qwen = chat("qwen3", enable_thinking=thinking)
        assert qwen.decode(qwen.encode("a", []).prompt).endswith("</think>\n\n") != thinking
    with pytest.raises(Stop, match="never reads"):
        chat("qwen3", enable_thinkng=False)


@pytest.mark.parametrize("name", ["llama3_2", "qwen2_5", "qwen3", "gptoss"])
def test_system_turns_tools_and_tool_calls_reach_the_template(chat, name):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    call = {"type": "function", "function": {"name": "weather", "arguments": '{"city": "Paris"}'}}
    row = {
        "input": {
            "messages": [{"role": "system", "content": "be brief"}, user("rain?")],
            "tools": [
                {
                    "type": "function",
                    "function": {"name": "weather", "description": "Looks outside", "parameters": schema},
                }
            ],
        },
        "preferred_output": [{"role": "assistant", "content": None, "tool_calls": [call]}],
        "non_preferred_output": [assistant("no")],
    }
    chat, example = chat(name), to_example(row, 2, {})
    encoded = chat.encode(example.prompt, example.responses, example.tools)
    assert "be brief" in chat.decode(encoded.prompt) and "Looks outside" in chat.decode(encoded.prompt)
    assert '{"city": "Paris"}' in chat.decode(encoded.responses[0])


def test_a_row_that_the_template_refuses_is_dropped_with_its_reason(chat):
    with pytest.raises(Unusable, match="must alternate"):
        chat("gemma").encode([user("a"), user("b")], ["c"])


@pytest.mark.parametrize(("name", "flag"), [(None, "auto"), ("qwen2_5", "none")])
def test_raw_text_keeps_bos_gains_eos_and_survives_a_merge_at_the_seam(chat, name, flag):
    chat = chat(name, flag)
    prompt, responses, _ = chat.encode("the answer ", ["Paris", "7"])
    assert [prompt + ids for ids in responses] == [
        chat.tokenizer(f"the answer {text}</s>")["input_ids"] for text in ("Paris", "7")
    ]
    transcript = "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:"
    example = to_example({"chosen": f"{transcript} yes", "rejected": f"{transcript} no"}, 2, {})
    prompt, responses, _ = chat.encode(example.prompt, example.responses)
    assert (chat.decode(prompt), chat.decode(responses[0], special=True)) == (transcript, " yes</s>")


def test_a_template_file_is_used_and_exported_as_written(flags, tmp_path):
    from launching import launch

    template = "{{ strftime_now('%Y') }}" + tiny.TEMPLATE
    (tmp_path / "mine.jinja").write_text(template)
    result = launch("dpo.py", **flags("dpo.py", chat_template=tmp_path / "mine.jinja", max_steps=1)).succeeded()
    assert "'2025<s>" in result.output and (result.dir / "model/chat_template.jinja").read_text() == template
