"""The released path of rlhf_tools/intervals.py."""

import sys

import checkout  # noqa: F401

from rlhf_tools import intervals

sys.modules[__name__] = intervals
