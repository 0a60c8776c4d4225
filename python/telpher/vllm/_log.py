from vllm.logger import init_logger

# vLLM gives a handler only to loggers under its own name.
logger = init_logger("vllm.telpher")
