"""The layout of --help: a script's own flags first, then a box for each section that its `Args` inherits."""

import copy
import dataclasses
import inspect
import typing
from collections.abc import Collection
from typing import Annotated, Any

import tyro

from common.flags import inert
from common.flags.sections import Section


def in_boxes(schema: type) -> type:
    """A stand-in for the flat dataclass `schema`, for tyro to print. tyro draws a box for each nested dataclass."""
    sections = [base for base in schema.__mro__[1:] if Section in base.__bases__]
    script_flags = _flag_names(schema)
    for section in sections:
        script_flags -= _flag_names(section)
    script_flags |= set(inspect.get_annotations(schema))  # a script may declare a section's flag again, to change it

    boxes = [_box(section, _flag_names(section) - script_flags) for section in sections]
    return dataclasses.make_dataclass(schema.__name__, boxes, bases=(_showing(schema, script_flags),), kw_only=True)


def _flag_names(schema: type) -> set[str]:
    return set(typing.get_type_hints(schema))


def _box(section: type, shown: Collection[str]) -> tuple[str, Any]:
    """The name and type of a dataclass field that tyro prints as the box of one section."""
    title = section.__name__.removesuffix("Flags").lower()
    nested = _showing(section, shown)
    return f"{title}_", Annotated[tyro.conf.OmitArgPrefixes[nested], tyro.conf.arg(name=title)]  # type: ignore[valid-type, misc]


def _showing(schema: type, shown: Collection[str]) -> type:
    """A subclass that shows only the flags in `shown`. A default of None or [] is left to the flag's help text."""
    types = typing.get_type_hints(schema)
    defaults = inert.defaults(schema)
    fields: list[Any] = []
    for field in dataclasses.fields(schema):
        flag_type = types[field.name]
        if field.name not in shown:
            flag_type = tyro.conf.Suppress[flag_type]  # type: ignore[valid-type, misc]
        elif field.name in defaults and defaults[field.name] in (None, []):
            flag_type = Annotated[flag_type, tyro.conf.arg(help_behavior_hint="")]
        fields.append((field.name, flag_type, copy.copy(field)))
    return dataclasses.make_dataclass(schema.__name__, fields, bases=(schema,), namespace={"__doc__": schema.__doc__})
