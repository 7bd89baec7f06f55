"""The released path of rlhf_tools/sweep.py."""

import sys

import checkout  # noqa: F401

from rlhf_tools import sweep

if __name__ == "__main__":
    sweep.main()
else:
    sys.modules[__name__] = sweep
