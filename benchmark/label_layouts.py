"""The released path of rlhf_tools/label_layouts.py."""

import sys

import checkout  # noqa: F401

from rlhf_tools import label_layouts

sys.modules[__name__] = label_layouts
