"""The released path of rlhf_tools/run_records.py."""

import sys

import checkout  # noqa: F401

from rlhf_tools import run_records

sys.modules[__name__] = run_records
