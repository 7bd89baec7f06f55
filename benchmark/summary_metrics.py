"""The released path of rlhf_tools/summary_metrics.py."""

import sys

import checkout  # noqa: F401

from rlhf_tools import summary_metrics

sys.modules[__name__] = summary_metrics
