"""Reads the names that users give their flags, fields and columns."""

import re


def words_of(name: str) -> str:
    """A name as lower-case words with spaces between, so that apiKey, API_KEY and --api-key are all "api key"."""
    split_at_capitals = re.sub("(?<=[a-z])(?=[A-Z])", " ", name)
    return " ".join(re.findall("[a-z]+", split_at_capitals.lower()))
