"""The released path of rlhf_tools/export_policy.py."""

import sys

import checkout  # noqa: F401

from rlhf_tools import export_policy

if __name__ == "__main__":
    export_policy.main()
else:
    sys.modules[__name__] = export_policy
