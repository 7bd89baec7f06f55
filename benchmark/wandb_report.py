"""The released path of rlhf_tools/wandb_report.py."""

import sys

import checkout  # noqa: F401

from rlhf_tools import wandb_report

sys.modules[__name__] = wandb_report
