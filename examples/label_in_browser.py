"""The labelling page, which is rlhf_tools/label_in_browser.py.

accelerate launch train_policy_sentiment.py --labeler examples/label_in_browser.py:ask --num-labels 200
"""

import sys

from rlhf_tools import label_in_browser

ask = label_in_browser.ask
sys.modules[__name__] = label_in_browser
