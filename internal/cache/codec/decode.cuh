// One block decodes one slab, and refuses those that decode.go refuses. A thread takes a strand, and a warp a tile.
#pragma once

#include "codes.cuh"
#include "group.cuh"

namespace codec {

// Decoder is a block's shared memory.
struct Decoder {
  u16 byPeek[1 << peekBits][2];
  u32 warpTotals[maxWarps];
  u32 staged[maxWarps][stagedWords];
};

// A Reader reads only its strand's words: past the last, it reads that one again.
struct Reader {
  const Decoder &shared;
  const u32 *words;
  u32 last, choice, bit;

  CODEC_FUNCTION u32 take(u32 &window) {
    const u32 found = shared.byPeek[window & escape][choice], length = found & 0xff;
    const u32 delta = u8((length == escapeBits ? window : found) >> 8);
    window >>= length;
    bit += length;
    return delta;
  }

  CODEC_FUNCTION u64 readGroup() {
    u64 deltas = 0;
#pragma unroll
    for (u32 k = 0; k < groupElements; k += 2) {
      // 32 bits hold two codes, even two escapes.
      u32 window = (words[least(bit / 32, last)] | u64(words[least(bit / 32 + 1, last)]) << 32) >> bit % 32;
      deltas |= u64(take(window)) << 8 * k;
      deltas |= u64(take(window)) << 8 * (k + 1);
    }
    return deltas;
  }
};

template <Type type, class Plain>
CODEC_FUNCTION void joinStrand(const Layout<type> &l, Plain plain, const u8 *coded, Strand s, Reader &reader) {
  ChannelCursor channels = l.channelsOf(s);
#pragma unroll 1
  for (u32 i = 0; i < s.groups; i++) {
    // These loads are under way while the codes are read.
    const u64 bases = reinterpret_cast<const u64 *>(coded + headerBytes)[channels.next()];
    Group g = getKept(l, coded, s.group(i));
    g.tops |= (addBytes(reader.readGroup(), bases) & exponentMask<type>) << l.spareBits;
    storeGroup<type>(plain, s.group(i), g);
  }
}

// expand reports whether this thread found nothing wrong.
template <Type type, class Plain>
CODEC_FUNCTION bool expand(Decoder &shared, Plain plain, u32 size, const u8 *coded, u32 codedSize, u32 channels) {
  const Layout<type> l(size, channels);
  if (l.words > codedSize) return false;
  copyFew(plain, l.groups * l.groupBytes, Aligned{const_cast<u8 *>(coded)}, l.tail, l.strands - l.tail);

  bool sound = true;
  u32 end = l.words;
  for (u32 first = 0; first < l.strandCount; first += blockDim.x) {
    const u32 index = first + threadIdx.x;
    const Strand s = l.strand(index);
    const u32 entry = s.groups > 0 ? coded[l.strands + index] : 0;
    const u32 count = s.groups > 0 ? entry % maxStrandWords + 1 : 0;
    const Place p = place(count, shared.warpTotals);
    if (end + p.blockWords * wordBytes > codedSize) return false;

    const u32 *words = reinterpret_cast<const u32 *>(coded + end) + p.warpStart;
    if (p.warpWords <= stagedWords) {
      copyWordsByWarp(shared.staged[warp()], words, p.warpWords);
      words = shared.staged[warp()];
    }
    syncWarp();
    Reader reader{shared, words + p.inWarp, count - 1, entry >> strandCodeShift, 0};
    joinStrand(l, plain, coded, s, reader);
    sound &= (reader.bit + 31) / 32 == count;
    end += p.blockWords * wordBytes;
  }
  return sound && end == codedSize;
}

// decodeSlab is Decode. Every thread of a block of 1 to maxWarps whole warps calls it with the same
// arguments, and learns whether the slab was sound. stored starts at a multiple of 16.
template <class Plain>
CODEC_FUNCTION bool decodeSlab(Decoder &shared, Plain plain, u32 size, const u8 *stored, u32 storedSize) {
  if (storedSize == size) {
    copySlab(plain, Aligned{const_cast<u8 *>(stored)}, size);
    return true;
  }
  if (storedSize < headerBytes || storedSize > size || size > maxCodedBytes) return false;
  const u64 header = *reinterpret_cast<const u64 *>(stored);
  const u32 channels = u16(header >> 16);
  if (!validChannels(channels) || header >> 32 != size) return false;

  // The barriers in place come between this and the first look-up.
  for (u32 peek = threadIdx.x; peek <= escape; peek += blockDim.x)
    for (u32 choice = 0; choice < 2; choice++) shared.byPeek[peek][choice] = codes.byPeek[peek][choice];
  bool sound = false;
  switch (u16(header)) {
    case bfloat16: sound = expand<bfloat16>(shared, plain, size, stored, storedSize, channels); break;
    case float16: sound = expand<float16>(shared, plain, size, stored, storedSize, channels); break;
    case float8E4M3: sound = expand<float8E4M3>(shared, plain, size, stored, storedSize, channels); break;
    case float8E5M2: sound = expand<float8E5M2>(shared, plain, size, stored, storedSize, channels); break;
  }
  return __nvvm_bar0_and(sound);
}

}  // namespace codec
