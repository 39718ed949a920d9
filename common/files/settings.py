"""Reads a file of flags or a sweep."""

import math
from itertools import chain
from pathlib import Path
from typing import Any

from common.files.text import open_text
from common.messages import Stop, require

NULLS = ("null", "Null", "NULL", "~", "")
_SETTINGS_CHARACTERS, _SETTINGS_VALUES, _SETTINGS_DEPTH = 1_000_000, 100_000, 32


def read_settings(path: Path) -> Any:
    """In YAML or JSON. Values stay as they were typed: 1e-6, 007, no and 4:00:00 too."""
    import yaml

    class AsTyped(yaml.BaseLoader):
        depth = 0
        sizes: dict[int, int] = {}  # of each node, with its aliases written out

        def compose_node(self, parent: Any, index: Any) -> Any:
            where = f"{path} line {self.peek_event().start_mark.line + 1}"
            is_alias, self.depth = self.check_event(yaml.AliasEvent), self.depth + 1
            require(self.depth <= _SETTINGS_DEPTH, f"{where}: it is nested over {_SETTINGS_DEPTH} deep. Flatten it.")
            node, self.depth = super().compose_node(parent, index), self.depth - 1
            assert node
            if not is_alias:
                inner = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
                inner = () if isinstance(node, yaml.ScalarNode) else inner
                self.sizes[id(node)] = 1 + sum(self.sizes[id(each)] for each in inner)
            require(
                self.sizes.get(id(node), math.inf) <= _SETTINGS_VALUES,
                f"{where}: with its aliases written out, it has over {_SETTINGS_VALUES:,} values. Remove some.",
            )
            return node

        def construct_scalar(self, node: Any) -> Any:
            return None if node.style is None and node.value in NULLS else node.value

        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            seen = set()
            for key, _ in node.value:
                name = str(key.value).lstrip("-").replace("-", "_")
                require(name not in seen, f"{path} line {key.start_mark.line + 1}: {name} is given twice. Keep one.")
                seen.add(name)
            return super().construct_mapping(node, deep)

    with open_text(path) as file:
        text = file.read(_SETTINGS_CHARACTERS + 1)
    require(len(text) <= _SETTINGS_CHARACTERS, f"{path} has over {_SETTINGS_CHARACTERS:,} characters. Shorten it.")
    try:
        return yaml.load(
            text.expandtabs(1) if path.suffix == ".json" else text, AsTyped
        )  # YAML takes JSON without tabs
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path} line {mark.line + 1}" if mark else path
        raise Stop(f"{where}: not valid YAML ({getattr(error, 'problem', error)}). Correct it.") from None
