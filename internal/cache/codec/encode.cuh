// One block encodes one slab, to the bytes that encode.go gives. A thread takes a strand, and a warp a tile.
#pragma once

#include "codes.cuh"
#include "group.cuh"

namespace codec {

constexpr u32 sampledRows = 64;
// A larger slab is left raw, because a block keeps all of a slab's strands' prices.
constexpr u32 maxEncodedBytes = 1 << 20;

// Encoder is a block's shared memory.
struct Encoder {
  u32 byDelta[256][2];
  u32 costs[256];  // a delta's length in both codes, so that one sum prices a strand in both
  u64 bases[maxChannels / groupElements];
  u32 warpTotals[maxWarps];
  u8 entries[maxEncodedBytes / groupElements / strandGroups];  // each strand's, as it is stored
  union {
    u32 samples[groupElements][maxChannels / groupElements];  // a channel's sum, and from bit 16 its count
    u32 staged[maxWarps][stagedWords];
  };
};

CODEC_FUNCTION void loadCodes(Encoder &shared) {
  for (u32 delta = threadIdx.x; delta < 256; delta += blockDim.x) {
    const u32 narrow = codes.byDelta[delta][0], broad = codes.byDelta[delta][1];
    shared.byDelta[delta][0] = narrow;
    shared.byDelta[delta][1] = broad;
    shared.costs[delta] = narrow >> 16 | broad >> 16 << 16;
  }
}

// The sums are of integers, so the order in which threads add to them does not change the bytes.
template <Type type, class Plain>
CODEC_FUNCTION void chooseBases(Encoder &shared, const Layout<type> &l, Plain plain) {
  for (u32 column = threadIdx.x; column < l.rowGroups; column += blockDim.x)
    for (u32 k = 0; k < groupElements; k++) shared.samples[k][column] = 0;
  __syncthreads();
  const u32 rows = l.groups / l.rowGroups, step = rows / sampledRows | 1;
  forLoaded<Plain::loadsInFlight>(
      threadIdx.x, (rows + step - 1) / step * l.rowGroups, blockDim.x,
      [&](u32 i) { return loadElements<type>(plain, i / l.rowGroups * step * l.rowGroups + i % l.rowGroups); },
      [&](u32 i, auto elements) {
        const u64 found = exponents<type>(split(elements));
#pragma unroll
        for (u32 k = 0; k < groupElements; k++)
          if (const u32 e = byteOf(found, k))
            __atomic_fetch_add(&shared.samples[k][i % l.rowGroups], 1 << 16 | e, __ATOMIC_RELAXED);
      });
  __syncthreads();
  for (u32 column = threadIdx.x; column < l.rowGroups; column += blockDim.x) {
    u64 bases = 0;
    for (u32 k = 0; k < groupElements; k++)
      if (const u32 sample = shared.samples[k][column]) bases |= u64((sample & 0xffff) / (sample >> 16)) << 8 * k;
    shared.bases[column] = bases;
  }
  __syncthreads();
}

// forGroups calls use(number, group, deltas) for each group of a strand.
template <Type type, class Plain, class Use>
CODEC_FUNCTION void forGroups(const Encoder &shared, const Layout<type> &l, Plain plain, Strand s, Use use) {
  ChannelCursor channels = l.channelsOf(s);
  forLoaded<Plain::loadsInFlight>(
      0, s.groups, 1, [&](u32 i) { return loadElements<type>(plain, s.group(i)); },
      [&](u32 i, auto elements) {
        const Group g = split(elements);
        use(s.group(i), g, subtractBytes(exponents<type>(g), shared.bases[channels.next()]));
      });
}

struct Price {
  u32 choice, words;
};

template <Type type, class Plain>
CODEC_FUNCTION Price cheaperCode(const Encoder &shared, const Layout<type> &l, Plain plain, Strand s) {
  u32 both = 0;
  forGroups(shared, l, plain, s, [&](u32, Group, u64 deltas) {
#pragma unroll
    for (u32 k = 0; k < groupElements; k++) both += shared.costs[byteOf(deltas, k)];
  });
  const u32 narrow = both & 0xffff, broad = both >> 16;
  return {broad < narrow, (least(narrow, broad) + 31) / 32};
}

template <Type type, class Plain>
CODEC_FUNCTION void writeStrand(const Encoder &shared, const Layout<type> &l, u8 *coded, Plain plain, Strand s,
                                Price price, u32 *words) {
  u64 held = 0;
  u32 heldBits = 0, at = 0;
  forGroups(shared, l, plain, s, [&](u32 number, Group g, u64 deltas) {
    putKept(l, coded, number, g);
#pragma unroll
    for (u32 k = 0; k < groupElements; k += 2) {
      const u32 a = shared.byDelta[byteOf(deltas, k)][price.choice];
      const u32 b = shared.byDelta[byteOf(deltas, k + 1)][price.choice];
      held |= u64((a & 0xffff) | (b & 0xffff) << (a >> 16)) << heldBits;
      heldBits += (a >> 16) + (b >> 16);
      if (heldBits >= 32) {
        // The pages are read twice. If they changed in between, the slab is wrong, but no other is.
        if (at < price.words) words[at++] = held;
        held >>= 32;
        heldBits -= 32;
      }
    }
  });
  if (at < price.words) words[at] = held;
}

template <Type type>
CODEC_FUNCTION Layout<type> chooseLayout(u32 size, u32 rowElements) {
  return Layout<type>(size, chooseChannels(size / Layout<type>::elementBytes, rowElements));
}

template <Type type, class Plain>
CODEC_FUNCTION u32 measure(Encoder &shared, Plain plain, u32 size, u32 rowElements) {
  const Layout<type> l = chooseLayout<type>(size, rowElements);
  if (l.words >= size) return size;
  loadCodes(shared);
  chooseBases(shared, l, plain);
  u32 words = 0;
  for (u32 index = threadIdx.x; index < l.strandCount; index += blockDim.x) {
    const Price price = cheaperCode(shared, l, plain, l.strand(index));
    shared.entries[index] = price.choice << strandCodeShift | (price.words - 1);
    words += price.words;
  }
  return least(l.words + place(words, shared.warpTotals).blockWords * wordBytes, size);
}

template <Type type, class Plain>
CODEC_FUNCTION void write(Encoder &shared, u8 *coded, Plain plain, u32 size, u32 rowElements) {
  const Layout<type> l = chooseLayout<type>(size, rowElements);
  if (threadIdx.x == 0) *reinterpret_cast<u64 *>(coded) = type | l.rowGroups * groupElements << 16 | u64(size) << 32;
  for (u32 column = threadIdx.x; column < l.rowGroups; column += blockDim.x)
    reinterpret_cast<u64 *>(coded + headerBytes)[column] = shared.bases[column];
  copyFew(Aligned{coded}, l.tail, plain, l.groups * l.groupBytes, l.strands - l.tail);
  if (const u32 pad = l.strands + l.strandCount + threadIdx.x; pad < l.words) coded[pad] = 0;

  u32 end = l.words;
  for (u32 first = 0; first < l.strandCount; first += blockDim.x) {
    const u32 index = first + threadIdx.x;
    const Strand s = l.strand(index);
    Price price{};
    if (s.groups > 0) {
      const u32 entry = coded[l.strands + index] = shared.entries[index];
      price = {entry >> strandCodeShift, entry % maxStrandWords + 1};
    }
    const Place p = place(price.words, shared.warpTotals);
    u32 *words = reinterpret_cast<u32 *>(coded + end) + p.warpStart, *staged = shared.staged[warp()];
    const bool stages = p.warpWords <= stagedWords;
    writeStrand(shared, l, coded, plain, s, price, (stages ? staged : words) + p.inWarp);
    syncWarp();
    if (stages) copyWordsByWarp(words, staged, p.warpWords);
    end += p.blockWords * wordBytes;
  }
}

// Encode is in two steps, so that a slab can be placed once its size is known. Every
// thread of a block of 1 to maxWarps whole warps calls each with the same arguments.
//
// measureSlab returns the stored size. If that is size, the slab is raw, and only has to be copied.
template <class Plain>
CODEC_FUNCTION u32 measureSlab(Encoder &shared, Plain plain, u32 size, u32 type, u32 rowElements) {
  switch (size <= maxEncodedBytes ? type : bytes) {
    case bfloat16: return measure<bfloat16>(shared, plain, size, rowElements);
    case float16: return measure<float16>(shared, plain, size, rowElements);
    case float8E4M3: return measure<float8E4M3>(shared, plain, size, rowElements);
    case float8E5M2: return measure<float8E5M2>(shared, plain, size, rowElements);
  }
  return size;
}

// writeSlab follows a measureSlab that found the slab to shrink, and writes that many bytes. stored starts at a multiple of 16.
template <class Plain>
CODEC_FUNCTION void writeSlab(Encoder &shared, u8 *stored, Plain plain, u32 size, u32 type, u32 rowElements) {
  switch (type) {
    case bfloat16: return write<bfloat16>(shared, stored, plain, size, rowElements);
    case float16: return write<float16>(shared, stored, plain, size, rowElements);
    case float8E4M3: return write<float8E4M3>(shared, stored, plain, size, rowElements);
    case float8E5M2: return write<float8E5M2>(shared, stored, plain, size, rowElements);
  }
}

}  // namespace codec
