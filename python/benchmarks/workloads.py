"""What contest.py asks of each engine. A round of a workload gives one figure for each of its rows.

Round 0 only warms up, and fills the cache.
"""

import asyncio
import itertools
import random
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

# The last request's store must not count against the next.
_REST_SECONDS = 0.5
_DOCUMENTS, _ANSWER_TOKENS, _DECODERS, _MISSES = 24, 16, 8, 4

Figures = dict[str, float]


@dataclass(frozen=True)
class Reply:
    # When the request was sent, and then when each piece of its answer came.
    times: list[float]
    first_token: tuple[int, float]
    cached_tokens: int

    def seconds_to_first_token(self) -> float:
        return self.times[1] - self.times[0]


class Engine(Protocol):
    async def ask(self, prompt: list[int], answer_tokens: int = 1, may_store: bool = True) -> Reply: ...

    async def empty_device(self) -> None:
        """Leaves it as if every prompt had been evicted from the device."""


def tokens(count: int, *seed: object) -> list[int]:
    return random.Random(repr(seed)).choices(range(1000, 30000), k=count)


def p95(values: list[float]) -> float:
    return statistics.quantiles(values, n=20, method="inclusive")[-1]


@dataclass
class Workloads:
    engine: Engine
    # The length of a long prompt. The other lengths follow it.
    length: int
    offloads: bool
    # An engine that caches nothing has only the rows of misses.
    caches: bool = True
    # What went wrong. The run goes on, since its other figures still say something.
    faults: list[str] = field(default_factory=list)

    async def first_token(self, round_number: int) -> Figures:
        prefix = tokens(self.length, "prefix", round_number)
        await asyncio.sleep(_REST_SECONDS)
        miss = await self.engine.ask(prefix + tokens(8, "miss"))
        if miss.cached_tokens:
            self.faults.append(f"a new prompt hit {miss.cached_tokens} tokens")
        figures = {"a miss, ms": 1e3 * miss.seconds_to_first_token()}
        if not self.caches:
            return figures
        prompts = {new: prefix + tokens(new, "question", new) for new in (8, self.length // 32, self.length // 8)}
        # Another engine may have tuned its kernels differently, so each is held to its own prefix cache.
        wanted = await self._ask_own_cache(prompts) if self.offloads else {}
        for new, prompt in prompts.items():
            await asyncio.sleep(_REST_SECONDS)
            if self.offloads:
                await self.engine.empty_device()
                # Every engine has to be asked from rest, or the offloads would have the warmer start.
                await asyncio.sleep(_REST_SECONDS / 2)
            hit = await self.engine.ask(prompt)
            if hit.cached_tokens != self.length:
                self.faults.append(f"a prompt hit {hit.cached_tokens} tokens, and not {self.length}")
            if self.offloads and hit.first_token != wanted[new]:
                self.faults.append(f"a hit with {new} new tokens gave {hit.first_token}, and not {wanted[new]}")
            figures[f"a hit and {new} new tokens, ms"] = 1e3 * hit.seconds_to_first_token()
        return figures

    async def _ask_own_cache(self, prompts: dict[int, list[int]]) -> dict[int, tuple[int, float]]:
        """Is for while the device has the prefix as it was computed."""
        replies = {new: await self.engine.ask(prompt, may_store=False) for new, prompt in prompts.items()}
        if any(reply.cached_tokens != self.length for reply in replies.values()):
            self.faults.append("the device has no room for a prompt")
        answers = {new: reply.first_token for new, reply in replies.items()}
        if len(set(answers.values())) != len(answers):
            self.faults.append("the answers do not depend on the prompts, so they check nothing")
        return answers

    async def crowd(self, round_number: int) -> Figures:
        """Users ask about the documents in turn, and ask again at once. Together these overflow an offload's device."""
        if not self.caches:
            return {}
        documents = [tokens(self.length // 2, "document", number) for number in range(_DOCUMENTS)]
        figures = {}
        for users in (1, 4, 8) if round_number else (8,):
            questions = (tokens(self.length // 64, round_number, users, number) for number in itertools.count())
            prompts = iter([document + next(questions) for document in documents * 2])
            began = time.perf_counter()
            replies = list(itertools.chain(*await asyncio.gather(*(self._ask_each(prompts) for _ in range(users)))))
            figures[f"{users} asking: requests a second"] = len(replies) / (time.perf_counter() - began)
            figures[f"{users} asking: first token's p95, ms"] = 1e3 * p95([r.seconds_to_first_token() for r in replies])
            if round_number and (misses := sum(reply.cached_tokens < self.length // 2 for reply in replies)):
                self.faults.append(f"{misses} of the requests of {users} users missed some of their document")
        return figures

    async def _ask_each(self, prompts: Iterator[list[int]]) -> list[Reply]:
        return [await self.engine.ask(prompt, _ANSWER_TOKENS) for prompt in prompts]

    async def mixed(self, round_number: int) -> Figures:
        """Users decode while long prompts miss, and are stored."""
        replies: list[Reply] = []
        done = asyncio.Event()

        async def decode(user: int) -> None:
            while not done.is_set():
                replies.append(await self.engine.ask(tokens(8, "decoder", user), self.length // 64))

        decoders = asyncio.gather(*map(decode, range(_DECODERS)))
        began, misses = time.perf_counter(), []
        for number in range(_MISSES if round_number else 1):
            misses.append(await self.engine.ask(tokens(self.length, "mixed", round_number, number)))
            await asyncio.sleep(_REST_SECONDS)
        ended = time.perf_counter()
        done.set()
        await decoders
        gaps = [pair for reply in replies for pair in itertools.pairwise(reply.times[1:]) if pair[1] <= ended]
        # A prefill holds every engine's decoders up alike. What an offload adds comes after its first token.
        prefills = [(miss.times[0], miss.times[1] + 0.002) for miss in misses]
        quiet = [end - start for start, end in gaps if not any(start < b and a < end for a, b in prefills)]
        return {
            "decoded tokens a second": len(gaps) / (ended - began),
            "longest wait for a token between prefills, ms": 1e3 * max(quiet),
            "a miss beside the decoders, ms": 1e3 * statistics.median(m.seconds_to_first_token() for m in misses),
        }
