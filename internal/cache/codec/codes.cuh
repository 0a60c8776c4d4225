// The mirror of codes.go.
#pragma once

#include "block.cuh"

namespace codec {

constexpr u32 peekBits = 8;
constexpr u32 escapeBits = peekBits + 8;
constexpr u32 escape = (1 << peekBits) - 1;
constexpr u32 strandCodeShift = 7;
constexpr u32 maxStrandWords = 1 << strandCodeShift;

struct Symbol {
  int delta;
  u32 bits;
};

constexpr Symbol narrowSymbols[] = {{1, 2}, {0, 2}, {2, 2}, {-1, 3}, {-2, 4}, {3, 5}, {-3, 6}, {-4, 7}, {-5, 8}};
constexpr Symbol broadSymbols[] = {{1, 2}, {0, 2},  {2, 3},  {-1, 3}, {3, 4}, {-2, 4}, {4, 5}, {-3, 5},
                                   {5, 6}, {-4, 6}, {-5, 7}, {-6, 7}, {6, 8}, {-7, 8}, {-8, 8}};

// The two codes' entries lie side by side, so that they do not compete for a bank of shared memory.
struct Codes {
  u32 byDelta[256][2];           // the word, and from bit 16 its length
  u16 byPeek[1 << peekBits][2];  // the length, and from bit 8 the delta

  template <u32 count>
  constexpr void add(u32 choice, const Symbol (&symbols)[count]) {
    for (u32 delta = 0; delta < 256; delta++) byDelta[delta][choice] = escapeBits << 16 | delta << peekBits | escape;
    byPeek[escape][choice] = escapeBits;
    u32 next = 0;
    for (const Symbol &s : symbols) {
      u32 word = 0;
      for (u32 i = 0; i < peekBits; i++) word |= (next >> i & 1) << (peekBits - 1 - i);
      next += 1 << (peekBits - s.bits);
      byDelta[u8(s.delta)][choice] = s.bits << 16 | word;
      for (u32 peek = word; peek <= escape; peek += 1 << s.bits) byPeek[peek][choice] = u8(s.delta) << 8 | s.bits;
    }
  }

  constexpr Codes() : byDelta{}, byPeek{} {
    add(0, narrowSymbols);
    add(1, broadSymbols);
  }
};

// Not const, which would put it in constant memory, where threads that read different entries take turns.
__device__ Codes codes;

}  // namespace codec
