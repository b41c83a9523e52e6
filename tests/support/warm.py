"""What the pool's parent process imports once, so that the ranks forked from it start in milliseconds."""

import fastnlp_ds.driver  # noqa: F401, I001  first, so that it can silence the imports below

import deepspeed.runtime.superoffload.superoffload_stage3  # noqa: F401
import peft  # noqa: F401
import pytest  # noqa: F401
import torch.utils.cpp_extension  # noqa: F401
import torchmetrics  # noqa: F401
from transformers import BertForSequenceClassification, GPT2LMHeadModel  # noqa: F401
