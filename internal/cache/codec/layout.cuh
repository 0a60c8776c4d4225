// The mirror of layout.go.
#pragma once

#include "block.cuh"

namespace codec {

// Type is the Go type Type.
enum Type : u32 { bytes, bfloat16, float16, float8E4M3, float8E5M2 };

constexpr u32 headerBytes = 8;
constexpr u32 wordBytes = 4;
constexpr u32 groupElements = 8;
constexpr u32 tileStrands = warpThreads;
constexpr u32 strandGroups = 32;
constexpr u32 tileGroups = tileStrands * strandGroups;
constexpr u32 maxCodedBytes = 1 << 30;
constexpr u32 maxChannels = 1024;
constexpr u32 minKnownRows = 16;
constexpr u32 minGuessedRows = 64;

// A warp's strands pass through shared memory, so that global memory sees whole lines.
// This is 4 bits for each element of a tile. A tile that needs more goes directly.
constexpr u32 stagedWords = tileGroups * groupElements * 4 / 32;

struct Strand {
  u32 firstGroup, groups;
  CODEC_FUNCTION u32 group(u32 i) const { return firstGroup + i * tileStrands; }
};

// A ChannelCursor follows a strand through the bases without dividing.
struct ChannelCursor {
  u32 at, step, end;

  CODEC_FUNCTION u32 next() {
    const u32 now = at;
    at += step;
    if (at >= end) at -= end;
    return now;
  }
};

template <Type type>
struct Layout {
  static constexpr bool wide = type == bfloat16 || type == float16;
  static constexpr u32 elementBytes = wide ? 2 : 1;
  static constexpr u32 groupBytes = elementBytes * groupElements;
  static constexpr u32 spareBits = type == bfloat16 ? 0 : type == float8E4M3 ? 4 : 3;

  u32 groups, rowGroups, strandCount;
  u32 lows, spares, tail, strands, words;

  CODEC_FUNCTION Layout(u32 size, u32 channels) {
    groups = size / groupBytes;
    rowGroups = channels / groupElements;
    strandCount = groups / tileGroups * tileStrands + least(groups % tileGroups, tileStrands);
    lows = headerBytes + channels;
    spares = lows + groups * (groupBytes - groupElements);
    tail = spares + groups * spareBits;
    strands = tail + size % groupBytes;
    words = (strands + strandCount + wordBytes - 1) & ~(wordBytes - 1);
  }

  // strand has no groups for an index past the last.
  CODEC_FUNCTION Strand strand(u32 index) const {
    const u32 first = index / tileStrands * tileGroups + index % tileStrands;
    return {first, index < strandCount ? least((groups - first + tileStrands - 1) / tileStrands, strandGroups) : 0};
  }

  // channelsOf counts in groups.
  CODEC_FUNCTION ChannelCursor channelsOf(Strand s) const {
    return {s.firstGroup % rowGroups, tileStrands % rowGroups, rowGroups};
  }
};

CODEC_FUNCTION bool validChannels(u32 channels) {
  return channels > 0 && channels <= maxChannels && channels % groupElements == 0;
}

CODEC_FUNCTION u32 chooseChannels(u32 elements, u32 rowElements) {
  if (validChannels(rowElements) && elements >= minKnownRows * rowElements) return rowElements;
  u32 channels = maxChannels;
  while (channels > groupElements && elements < minGuessedRows * channels) channels /= 2;
  return channels;
}

}  // namespace codec
