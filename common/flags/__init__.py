"""A script's flags: the sections that all scripts share, parsing, checks, and how a run stores them."""

from common.flags.annotations import Default, Free, Sources
from common.flags.checks import check_ranges
from common.flags.config_file import overridden
from common.flags.inert import Inert
from common.flags.parsing import parse
from common.flags.sections import DataFlags, EpisodeFlags, MemoryFlags, RunFlags, SamplingFlags
from common.flags.stored import as_config
