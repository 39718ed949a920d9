"""A vision-language model's processor, with the settings of --image-args."""

import copy
import inspect
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common.files import read_json, write_json
from common.hub.layout import PROCESSORS
from common.messages import Stop, first_line, json_object, require

_PROCESSOR_CONFIG = "processor_config.json"
_IMAGE_PROCESSOR_CONFIG = "preprocessor_config.json"  # where its settings are, unless they are inside the other file


class ReadsNoImages(Stop):
    """The model cannot take any image, as opposed to one image in particular."""


def parse_image_args(text: str) -> dict[str, Any]:
    return json_object("--image-args", text, example='{"max_pixels": 200704}')


def load_processor(name: str, config: Any, file: Callable[[str], Path], arguments: dict[str, Any]) -> Any:
    """The processor of the model `name`, whose files `file` finds. It has no part for video or for sound."""
    from transformers import AutoImageProcessor, AutoTokenizer
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

    if config.get_text_config() is config or type(config) not in PROCESSOR_MAPPING:
        raise ReadsNoImages(f"{name} reads only text. Choose a vision-language model, or leave the images out.")
    folders = [file(path).parent for path in (_PROCESSOR_CONFIG, _IMAGE_PROCESSOR_CONFIG) if file(path).is_file()]
    if not folders:
        raise ReadsNoImages(f"{name} has no {_IMAGE_PROCESSOR_CONFIG}. Save its processor into the model's folder.")
    try:
        processor_class = PROCESSOR_MAPPING[type(config)]
        parts = dict.fromkeys(processor_class.get_attributes())
        parts["image_processor"] = AutoImageProcessor.from_pretrained(  # which may change what it is given
            folders[0], trust_remote_code=False, **copy.deepcopy(arguments)
        )
        parts["tokenizer"] = AutoTokenizer.from_pretrained(  # a second one, because processors add tokens to theirs
            file("tokenizer_config.json").parent, config=config, trust_remote_code=False
        )
        settings = processor_class.get_processor_dict(folders[0])[0] | arguments
        settings = {key: settings[key] for key in _settings_of(processor_class) if key in settings}
        processor = _allowing_missing_parts(processor_class)(**parts, **settings)
    except Exception as error:
        raise ReadsNoImages(
            f"transformers cannot make the processor of {name} ({first_line(error)}). Check any --image-args."
        ) from None
    _require_arguments_in_effect(name, processor, arguments)
    return processor


def _allowing_missing_parts(processor_class: Any) -> Any:
    """A video processor cannot be made without torchvision, and transformers would refuse None in its place."""
    return type(processor_class.__name__, (processor_class,), {"check_argument_for_proper_class": lambda *_: None})


def _settings_of(processor_class: Any) -> list[str]:
    """The names of the processor's settings, as opposed to those of its image processor."""
    not_settings = {*processor_class.get_attributes(), "chat_template", "kwargs"}
    return [name for name in inspect.signature(processor_class).parameters if name not in not_settings]


def _image_settings_of(processor: Any) -> list[str]:
    return list(processor.image_processor.valid_kwargs.__annotations__)


def _require_arguments_in_effect(name: str, processor: Any, arguments: dict[str, Any]) -> None:
    """transformers passes over a key that it does not know, and lets a stored `max_pixels` win over `size`."""
    known = sorted({*_settings_of(type(processor)), *_image_settings_of(processor)})
    for key in arguments:
        require(key in known, f"--image-args sets {key!r}, which {name} never reads. Choose from: {', '.join(known)}.")
    for key, fixed_value in getattr(processor, "images_kwargs", {}).items():  # which win over any config
        require(
            arguments.get(key, fixed_value) == fixed_value,
            f"--image-args sets {key!r}, but the processor of {name} sets that to {fixed_value} itself. Leave it out.",
        )
    wanted_size = arguments.get("size")
    if isinstance(wanted_size, dict):
        size = dict(processor.image_processor.size)
        require(
            wanted_size.items() <= size.items(),
            f"--image-args sets 'size', but {name} goes by {size} all the same. Set min_pixels and max_pixels instead.",
        )


def write_processor(file: Callable[[str], Path], folder: Path) -> None:
    """Copy the processor's configs, which `file` finds, into an export."""
    for name in PROCESSORS:
        if file(name).is_file():
            shutil.copyfile(file(name), folder / name)


def write_image_args(processor: Any, arguments: dict[str, Any], folder: Path) -> None:
    """Put --image-args into an export's configs, so that whoever serves the model sees images as training did."""
    path = folder / _PROCESSOR_CONFIG
    config = read_json(path) if path.is_file() else {}
    config |= {key: value for key, value in arguments.items() if key in _settings_of(type(processor))}
    image_settings = {key: value for key, value in arguments.items() if key in _image_settings_of(processor)}
    if "image_processor" in config:
        config["image_processor"] |= image_settings
    if config:
        write_json(path, config)
    path = folder / _IMAGE_PROCESSOR_CONFIG
    if path.is_file():
        write_json(path, read_json(path) | image_settings)
