"""Finds a model, on disk or on the Hub, and reads everything about it except the weights."""

from common.hub.layout import ADAPTER_CONFIG, EXPORT_NOTE, INDEX, LOCAL, PLACES, PROCESSORS, places_file, weight_paths
from common.hub.naming import export_of, is_checkpoint, locate, run_of
from common.hub.processor import ReadsNoImages, parse_image_args, write_image_args, write_processor
from common.hub.repository import name_and_revision
from common.hub.source import ModelSource
