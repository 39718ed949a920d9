"""What a flag's type or default can say about it, beyond how it is parsed."""

from typing import Annotated, TypeVar

T = TypeVar("T")

Free = Annotated[T, "free"]
"""The type of a flag that leaves the objective alone, and so may change when a run resumes: `eval_every: Free[int]`."""

Sources = Annotated[list[str], "sources"]
"""The type of --data and --environment. A run stores one value as a string and none as null."""


class Default(int):
    """A default that `isinstance` tells from the same number typed by a user: `max_new_tokens: int = Default(512)`."""
