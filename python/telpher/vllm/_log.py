from vllm.logger import init_logger

from ..connector import log

# vLLM gives a handler only to loggers under its own name.
logger = log.logger.parent = init_logger("vllm.telpher")
