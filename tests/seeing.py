"""Tiny vision-language models of every family, pictures for them, and plain transformers' view of both."""

import io
import json
import random
from pathlib import Path

import numpy as np
import PIL.Image
import tiny
import torch
import transformers
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

VOCAB = 352
TEXT = tiny.BASE | dict(vocab_size=VOCAB, pad_token_id=0)
TOWER = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2)
QWEN_TOWER = dict(depth=2, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=32, patch_size=4)
QWEN_ROPE = dict(rope_type="default", rope_theta=100.0, mrope_section=[2, 1, 1])
QWEN_TOKENS = dict(
    image_token="<|image_pad|>", vision_start_token="<|vision_start|>", vision_end_token="<|vision_end|>"
)
QWEN_PIXELS = dict(image_processor_type="Qwen2VLImageProcessor", patch_size=4, min_pixels=256, max_pixels=1600)
QWEN = dict(tokens=QWEN_TOKENS, writes="<|vision_start|><|image_pad|><|vision_end|>", pixels=QWEN_PIXELS)
SQUARE = dict(height=16, width=16)

FAMILIES = {
    "Qwen2.5-VL": QWEN
    | dict(
        kind="qwen2_5_vl",
        text=dict(rope_parameters=QWEN_ROPE),
        tower=QWEN_TOWER | dict(window_size=16, fullatt_block_indexes=[1]),
    ),
    "Qwen3-VL": QWEN
    | dict(
        kind="qwen3_vl",
        text=dict(head_dim=8, rope_parameters=QWEN_ROPE),
        tower=QWEN_TOWER | dict(num_position_embeddings=16, deepstack_visual_indexes=[0]),
    ),
    "Qwen3.5": QWEN
    | dict(
        kind="qwen3_5",
        text=tiny.LINEAR | dict(rope_parameters=QWEN_ROPE | dict(partial_rotary_factor=0.5)),
        tower=QWEN_TOWER | dict(num_position_embeddings=16),
    ),
    "Gemma 3": dict(
        kind="gemma3",
        text=dict(head_dim=8, **tiny.ALTERNATING),
        tower=TOWER | dict(image_size=16, patch_size=2),
        config=dict(mm_tokens_per_image=16),  # more than the window
        tokens=dict(image_token="<image_soft_token>", boi_token="<start_of_image>", eoi_token="<end_of_image>"),
        writes="<start_of_image>",
        pixels=dict(image_processor_type="Gemma3ImageProcessor", size=SQUARE),
        processor=dict(image_seq_length=16),
    ),
    "Gemma 4": dict(
        kind="gemma4",
        text=dict(head_dim=8, global_head_dim=16, use_bidirectional_attention="vision", **tiny.ALTERNATING)
        | dict(vocab_size_per_layer_input=VOCAB, hidden_size_per_layer_input=8),
        tower=TOWER
        | dict(num_key_value_heads=2, head_dim=8, patch_size=2, pooling_kernel_size=2, position_embedding_size=256),
        tokens=dict(image_token="<|image|>", boi_token="<|image>", eoi_token="<image|>")
        | dict(audio_token="<|audio|>", boa_token="<|audio>", eoa_token="<audio|>"),
        writes="<|image|>",
        pixels=dict(
            image_processor_type="Gemma4ImageProcessor", patch_size=2, pooling_kernel_size=2, max_soft_tokens=70
        ),
    ),
    "SmolVLM": dict(
        kind="idefics3",
        text=dict(model_type="llama"),
        tower=TOWER | dict(image_size=16, patch_size=4),
        config=dict(scale_factor=2, pad_token_id=0),
        tokens=dict(image_token="<image>", fake_image_token="<fake_token_around_image>", end="<end_of_utterance>"),
        writes="<image>",
        pixels=dict(  # which makes tiles of a picture, with text between them
            image_processor_type="Idefics3ImageProcessor",
            size=dict(longest_edge=32),
            max_image_size=dict(longest_edge=16),
        ),
        processor=dict(image_seq_len=4),
    ),
    "LLaVA": dict(
        kind="llava",
        text=dict(model_type="llama"),
        tower=TOWER | dict(model_type="clip_vision_model", image_size=16, patch_size=4),
        tokens=dict(image_token="<image>"),
        writes="<image>",
        pixels=dict(image_processor_type="CLIPImageProcessor", size=dict(shortest_edge=16), crop_size=SQUARE),
        processor=dict(patch_size=4, num_additional_image_tokens=1, vision_feature_select_strategy="default"),
    ),
}


def with_parts(template, image, content="m.content"):
    """A template of text, made to write `image` for each image part."""
    parts = "{% for p in C %}{% if p.type == 'image' %}IMAGE{% else %}{{ p.text }}{% endif %}{% endfor %}"
    either = "{% if C is string %}{{ C }}{% else %}" + parts + "{% endif %}"
    assert "{{ " + content + " }}" in template
    return template.replace("{{ " + content + " }}", either.replace("C", content).replace("IMAGE", image))


def save_model(folder, name, seed=0, template=tiny.TEMPLATE, **text_changes):
    family = FAMILIES[name]
    core = tiny.tokenizer().backend_tokenizer
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="<s>", extra_special_tokens=family["tokens"]
    )
    tokenizer.chat_template = with_parts(template, family["writes"])
    ids = {f"{key}_id": tokenizer.convert_tokens_to_ids(token) for key, token in family["tokens"].items()}
    settings = dict(text_config=TEXT | family["text"] | text_changes, vision_config=family["tower"])
    settings = json.loads(json.dumps(settings | family.get("config", {})))
    config = transformers.AutoConfig.for_model(family["kind"], **settings)
    for key, value in ids.items():
        setattr(config, key, value)
    torch.manual_seed(seed)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if key.endswith("A_log"):
                parameter.fill_(-3)
            parameter.add_(torch.randn_like(parameter) * 0.1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    processor_class = dict(processor_class=PROCESSOR_MAPPING[type(config)].__name__)
    Path(folder, "preprocessor_config.json").write_text(json.dumps(family["pixels"] | processor_class))
    Path(folder, "processor_config.json").write_text(json.dumps(family.get("processor", {}) | processor_class))
    return str(folder)


def picture(seed, size=(40, 24)):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8))


def png(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def write_rows(folder):
    """The same text under two pictures, two pictures in a turn, one picture under two texts, and a row without any."""
    for seed, size in enumerate([(40, 24), (40, 24), (24, 48)]):
        picture(seed, size).save(folder / f"{seed}.png")
    generator = random.Random(0)
    opening = tiny.sentence(generator, 6, 6)
    prompts = [
        (f"{opening}\n<image> the cat", ["0.png"]),
        (f"{opening}\n<image> the cat", ["1.png"]),
        ("<image><image>\na dog", ["2.png", "0.png"]),
        (f"{opening}\n<image> the mat", ["0.png"]),
        (f"{opening} and then", []),
    ]
    rows = [
        row | dict(prompt=prompt, images=images, flat=False)
        for row, (prompt, images) in zip(tiny.pairs(len(prompts)), prompts, strict=True)
    ]
    return tiny.write_rows(folder / "pictures.jsonl", rows), rows


class Prompt(str):
    images = ()


class Eyes:
    """Stands for the tokenizer in oracle.py. The models that it watches get the pixels of the last prompt it read."""

    def __init__(self, model):
        folder = Path(model)
        kind = PROCESSOR_MAPPING[type(transformers.AutoConfig.from_pretrained(folder))]
        parts = dict.fromkeys(kind.get_attributes())  # a video processor would need torchvision
        parts["image_processor"] = transformers.AutoImageProcessor.from_pretrained(folder)
        parts["tokenizer"] = transformers.AutoTokenizer.from_pretrained(folder)
        settings = json.loads((folder / "processor_config.json").read_text())
        del settings["processor_class"]
        self.processor = type("Lenient", (kind,), dict(check_argument_for_proper_class=lambda *_: 0))(
            **parts, **settings
        )
        self.inputs = {}

    @staticmethod
    def rows(rows, folder):
        """The rows, with prompts that hold their images."""
        for row in rows:
            prompt = Prompt(row["prompt"])
            prompt.images = [PIL.Image.open(folder / name) for name in row["images"]]
            yield row | dict(prompt=prompt)

    def apply_chat_template(self, turns, add_generation_prompt=False):
        question, *answers = turns
        first, *later = question["content"].split("<image>")
        parts = [dict(type="text", text=first)]
        for text in later:
            parts += [dict(type="image"), dict(type="text", text=text)]
        text = self.processor.tokenizer.apply_chat_template(
            [dict(role="user", content=parts), *answers], add_generation_prompt=add_generation_prompt, tokenize=False
        )
        return self.read(text, question["content"].images)

    def read(self, text, images):
        images = [list(images)] if images else None
        self.inputs = dict(self.processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt"))
        del self.inputs["attention_mask"]
        return {"input_ids": self.inputs.pop("input_ids")[0].tolist()}

    def watch(self, model):
        """Freeze the model's tower, and give its forward pass `pixel_values`."""

        def add_pixels(_, arguments, named):
            ids = arguments[0] if arguments else named["input_ids"]
            types = (ids == model.config.image_token_id).long()
            inputs = {key: types if key.endswith("type_ids") else value for key, value in self.inputs.items()}
            return arguments, named | inputs

        model.base_model.requires_grad_(False)
        model.get_decoder().requires_grad_(True)
        model.base_model.register_forward_pre_hook(add_pixels, with_kwargs=True)
        return model
