"""Compares Telpher in a real vLLM with vLLM's own offload, and with a device that has room for everything.

The engines have vLLM's default compilation and graphs. If the device has room, they start together and take turns.
A lone hit has to give the answer of a hit in the engine's own prefix cache, to the last bit of its log-probability.
"""

import contest

if __name__ == "__main__":
    contest.main(contest.parser_of(__doc__), "vllm_contender", "vLLM's own offload")
