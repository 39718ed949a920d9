"""Reads a YAML or JSON file that holds flags, or that defines a sweep."""

import math
from pathlib import Path
from typing import Any

from common.files.text import open_text
from common.messages import Stop, require

NULLS = ("null", "Null", "NULL", "~", "")
_MAX_CHARACTERS = 1_000_000
_MAX_VALUES = 100_000
_MAX_DEPTH = 32


def read_settings(path: Path) -> Any:
    """Read a YAML or JSON file. Every value but null stays the text that was typed: 1e-6, 007, no and 4:00:00 too."""
    import yaml

    with open_text(path) as file:
        text = file.read(_MAX_CHARACTERS + 1)
    require(len(text) <= _MAX_CHARACTERS, f"{path} has over {_MAX_CHARACTERS:,} characters. Shorten it.")
    if path.suffix == ".json":
        text = text.expandtabs(1)  # JSON is valid YAML once it has no tabs
    try:
        return yaml.load(text, _loader_class(path))
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path} line {mark.line + 1}" if mark else path
        raise Stop(f"{where}: not valid YAML ({getattr(error, 'problem', error)}). Correct it.") from None


def _loader_class(path: Path) -> Any:
    """A YAML loader that keeps values as text, refuses a repeated key, and limits depth and size."""
    import yaml

    class Loader(yaml.BaseLoader):
        def __init__(self, text: str) -> None:
            super().__init__(text)
            self._depth = 0
            self._sizes: dict[int, int] = {}  # by a node's id: its number of values, with its aliases written out

        def compose_node(self, parent: Any, index: Any) -> Any:
            where = f"{path} line {self.peek_event().start_mark.line + 1}"
            is_alias = self.check_event(yaml.AliasEvent)
            self._depth += 1
            require(self._depth <= _MAX_DEPTH, f"{where}: it is nested over {_MAX_DEPTH} deep. Flatten it.")
            node = super().compose_node(parent, index)
            self._depth -= 1
            if not is_alias:
                self._sizes[id(node)] = 1 + sum(self._sizes[id(child)] for child in self._children(node))
            size = self._sizes.get(id(node), math.inf)  # an alias inside its own anchor has no size yet
            require(
                size <= _MAX_VALUES,
                f"{where}: with its aliases written out, it has over {_MAX_VALUES:,} values. Remove some.",
            )
            return node

        @staticmethod
        def _children(node: Any) -> list[Any]:
            if isinstance(node, yaml.ScalarNode):
                return []
            if isinstance(node, yaml.MappingNode):
                return [child for key_and_value in node.value for child in key_and_value]
            return node.value

        def construct_scalar(self, node: Any) -> Any:
            is_unquoted = node.style is None
            return None if is_unquoted and node.value in NULLS else node.value

        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            seen = set()
            for key, _ in node.value:
                name = str(key.value).lstrip("-").replace("-", "_")  # --max-steps and max_steps are one key
                require(name not in seen, f"{path} line {key.start_mark.line + 1}: {name} is given twice. Keep one.")
                seen.add(name)
            return super().construct_mapping(node, deep)

    return Loader
