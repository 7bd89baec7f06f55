"""The released path of rlhf_tools/evaluate.py."""

import sys

import checkout  # noqa: F401

from rlhf_tools import evaluate

if __name__ == "__main__":
    evaluate.main()
else:
    sys.modules[__name__] = evaluate
