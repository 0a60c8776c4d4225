"""Telpher's KV connector for vLLM. docs/vllm.md is the manual."""

from ._connector import TelpherConnector

__all__ = ["TelpherConnector"]
