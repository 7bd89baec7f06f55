"""The released path of rlhf_tools/convert_labels.py."""

import sys

import checkout  # noqa: F401

from rlhf_tools import convert_labels

if __name__ == "__main__":
    convert_labels.main()
else:
    sys.modules[__name__] = convert_labels
