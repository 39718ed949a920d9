"""Finds a model, on disk or on the Hub, and reads everything about it except the weights."""

from common.hub.download import name_and_revision
from common.hub.source import (
    ADAPTER_CONFIG,
    EXPORT_NOTE,
    INDEX,
    LOCAL,
    NOTE_MARK,
    PLACES,
    PROCESSORS,
    ModelSource,
    places_file,
    weight_paths,
)
