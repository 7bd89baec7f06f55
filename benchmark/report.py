"""The released path of rlhf_tools/report.py."""

import sys

import checkout  # noqa: F401

from rlhf_tools import report

if __name__ == "__main__":
    report.main()
else:
    sys.modules[__name__] = report
