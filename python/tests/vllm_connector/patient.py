"""The connector without its deadlines. As its module path, this reaches every process of a real vLLM."""

import patience

from telpher.vllm import TelpherConnector

__all__ = ["TelpherConnector"]

patience.set_deadlines(*patience.VLLM)
