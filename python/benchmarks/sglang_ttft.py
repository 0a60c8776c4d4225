"""Compares Telpher in a real SGLang with HiCache, with no cache, and with a device that has room for everything.

The engines have SGLang's default attention and graphs. If the device has room, they start together and take turns.
A lone hit has to give the answer of a hit in the engine's own radix cache, to the last bit of its log-probability.
The engine with no cache has no radix cache either, and is timed only on misses.
"""

import contest

if __name__ == "__main__":
    parser = contest.parser_of(__doc__)
    parser.add_argument("--page-size", type=int, help="in tokens, for every engine; the default is SGLang's")
    contest.main(parser, "sglang_contender", "HiCache", contest.NO_CACHE)
