"""The released path of rlhf_tools/verdict.py."""

import sys

import checkout  # noqa: F401

from rlhf_tools import verdict

sys.modules[__name__] = verdict
