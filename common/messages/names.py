"""Reads the names that users give their flags, fields and columns."""

import re


def words_of(name: str) -> str:
    """In lower case with spaces between, so that apiKey, API_KEY and --api-key are all "api key"."""
    return " ".join(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))
