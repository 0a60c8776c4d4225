"""What the scheduler remembers of a request, and which of its blocks make up each chunk."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .. import NO_KEY, Chunk, Tier
from .finder import Finder, Found, Hit
from .geometry import Geometry
from .hints import NO_HINTS, Hints
from .keys import Chain
from .limits import Limits
from .shorts import Piece, Shorts
from .ways import Way

# Returns the ids of a group's blocks at some positions of a request, or None unless it has them all.
Tables = Callable[[int, range], Sequence[int] | None]


class Source(NamedTuple):
    """A chunk, with its place in a request."""

    chunk: Chunk
    number: int
    progress: "Progress"
    # A decode engine will ask for it.
    is_handed: bool = False

    @property
    def request(self) -> Any:
        """Is the engine's own, or what stands for it."""
        return self.progress.request


class Outcome(NamedTuple):
    """What a request found when it was first admitted."""

    # So many of its tokens were in some cache, and so many came from Telpher.
    cached: int = 0
    loaded: int = 0
    # Why no more did, unless less than a chunk was left.
    miss: str = ""


@dataclass(eq=False)
class Progress:
    request: Any
    chain: Chain
    geometry: Geometry
    limits: Limits
    shorts: Shorts
    # How many of the prompt's tokens are final once it has been computed.
    prompt_end: int
    # Another engine will decode it, or has prefilled it.
    is_prefill: bool
    is_decode: bool
    hints: Hints = field(default_factory=lambda: NO_HINTS)
    found: Found | None = None
    # What the latest offer was made of, with any short chunk.
    offered: Found | None = None
    # The latest lookup's offer, until the engine admits the request.
    hit: Hit | None = None
    way: Way = Way.BEFORE
    # When that load should end.
    arrival: float = 0
    loaded: range = range(0)
    # A second try at a load that failed could go on for ever.
    may_load: bool = True
    # The chunks before this one have been stored, or passed over.
    next_chunk: int = 0
    # The ends of the short chunks that the cache has, or is getting.
    short_ends: set[int] = field(default_factory=set)
    # Since its last admission: a step has computed some of it; the prompt's short chunks have been dealt with;
    # and these groups have had the block zeroed in which the prompt ends.
    has_run: bool = False
    has_ended_prompt: bool = False
    zeroed: set[int] = field(default_factory=set)
    # So many tokens are stored for a decode engine, and so many came by a prefill engine's ticket.
    handed_end: int = 0
    received_end: int = 0
    # A chunk that the decode engine needs could not be stored, so it must not wait.
    has_gap: bool = False
    was_admitted: bool = False
    outcome: Outcome = field(default=Outcome())
    # Once it has finished, these are run after each of its stores.
    errands: list[Callable[[], None]] = field(default_factory=list)

    def begin(self, hit: Hit, found: Found, offered: Found, short_ends: set[int]) -> None:
        """Takes an offer, each time that the engine is about to admit the request, after a preemption too."""
        self.hit, self.found, self.offered = hit, found, offered
        self.short_ends = short_ends if self.may_load else set()
        self.next_chunk, self.has_run, self.has_ended_prompt, self.zeroed = 0, False, False, set()
        self.way, self.loaded, self.received_end = Way.BEFORE, range(0), 0

    def distrust(self) -> None:
        """Is for after a failed load: all that was found is stored again once it has been recomputed."""
        self.may_load, self.found, self.short_ends, self.received_end = False, None, set(), 0

    def to_load(self, hit: Hit, tables: Tables, finder: Finder) -> list[Source]:
        """Returns nothing if the engine has not given every needed token a block."""
        sources = []
        for group, shape in enumerate(self.geometry.groups):
            low = finder.first_token(group, hit.start, hit.end) // shape.block_tokens
            end = -(-hit.end // shape.block_tokens)
            for piece in self._pieces(group, low // shape.chunk_blocks, hit.stored or hit.end, bool(hit.stored)):
                if (high := min(end, piece.positions.stop)) > low:
                    if low < piece.positions.start or (blocks := tables(group, range(low, high))) is None:
                        return []
                    sources.append(self._source(piece, blocks, low - piece.positions.start))
                    low = high
        return sources

    def _pieces(self, group: int, first_chunk: int, end: int, may_be_short: bool) -> Iterator[Piece]:
        size = self.geometry.chunk_tokens
        for number in range(first_chunk, end // size if may_be_short else -(-end // size)):
            yield self._whole(group, number)
        if may_be_short:
            yield from (piece for piece in self.shorts.pieces(self.chain, end) if piece.group == group)

    def chunks_until(self, end: int) -> list[Chunk]:
        """Names what an engine that has nothing loads for a hit of so many tokens."""
        size = self.geometry.chunk_tokens
        groups = range(len(self.geometry.groups)) if end else ()
        pieces = (self._pieces(group, self.shorts.first_read(group, end) // size, end, True) for group in groups)
        return [Chunk(piece.key, (), group=piece.group) for some in pieces for piece in some]

    def to_store(self, end_chunk: int, tables: Tables) -> Iterator[Source]:
        """Yields the attention groups' new chunks before end_chunk. A block that left its window is gone."""
        for number in range(self.next_chunk, end_chunk):
            for group, shape in enumerate(self.geometry.groups):
                if not shape.is_state and not self._is_cached(group, number):
                    if (blocks := tables(group, shape.kept(number))) is not None:
                        yield self._source(self._whole(group, number), blocks, is_handed=self._hands(group, number))
                    elif self._hands(group, number):
                        self.has_gap = True

    def short_to_store(self, end: int, tables: Tables, is_handed: bool) -> list[Source] | None:
        """Returns None if the short chunk that ends there cannot be had, and nothing if there is no need."""
        if end in self.short_ends or not end % self.geometry.chunk_tokens:
            return []
        stale = {group for group, _ in self.shorts.open_blocks(end) if self.shorts.moves_whole_blocks(group)}
        if not self.shorts.are_possible or stale - self.zeroed:
            return None
        sources = []
        for piece in self.shorts.pieces(self.chain, end):
            if (blocks := tables(piece.group, piece.positions)) is None:
                return None
            sources.append(self._source(piece, blocks, is_handed=is_handed))
        self.short_ends.add(end)
        return sources

    def _hands(self, group: int, number: int) -> bool:
        size = self.geometry.chunk_tokens
        first = self.shorts.first_read(group, self.prompt_end) // size
        return self.is_prefill and first <= number < self.prompt_end // size

    def state_to_store(self, group: int, block: int, tokens: int) -> Source | None:
        """Takes the block that has a recurrent group's state after so many tokens."""
        count, rest = divmod(tokens, self.geometry.chunk_tokens)
        if rest or not 0 < count <= len(self.chain.keys) or self._is_cached(group, count - 1):
            return None
        if is_handed := self.is_prefill and tokens < self.request.num_prompt_tokens:
            self.handed_end = max(self.handed_end, tokens)
        return self._source(self._whole(group, count - 1), [block], is_handed=is_handed)

    def _is_cached(self, group: int, number: int) -> bool:
        """What only other hosts have, and was recomputed for being too slow to load, is worth having here."""
        if (number + 1) * self.geometry.chunk_tokens <= self.received_end:
            return True
        # A load may have failed for another host's share, which no lookup here shows.
        tier = self.found.tier(group, number) if self.found and self.may_load else Tier.NONE
        return tier != Tier.NONE and (tier <= Tier.DISK or number * self.geometry.chunk_tokens < self.loaded.stop)

    def _whole(self, group: int, number: int) -> Piece:
        shape = self.geometry.groups[group]
        # A window or a state is of use without the one before it.
        parent = self.chain.keys[number - 1] if number and shape.is_full else NO_KEY
        return Piece(group, self.chain.keys[number], parent, shape.kept(number), 0)

    def _source(self, piece: Piece, blocks: Sequence[int], first_block: int = 0, is_handed: bool = False) -> Source:
        chunk = Chunk(piece.key, blocks, piece.parent, piece.group, first_block, piece.rows)
        number = piece.positions.start // self.geometry.groups[piece.group].chunk_blocks
        return Source(chunk, number, self, is_handed)
