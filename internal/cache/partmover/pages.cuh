// How a block finds its slab's plain bytes, which lie in pages.
#pragma once

#include "../../gpu/tile.cuh"
#include "../codec/plain.cuh"

namespace codec {

constexpr u32 maxPages = 256;
constexpr u32 tileBytes = 8 << 10;

// Task is the Go type task.
struct alignas(16) Task {
  u64 firstPage;
  u32 pagesAt, pageBytes, rowBytes, rowGap;
  u32 size, storedSize, offset, runFirst, runOffset;
  u16 rowElements;
  u8 type, aligned;
};
static_assert(sizeof(Task) == 48);

// A Slab is a block's copy of its task, in shared memory: the host's is across the bus.
struct Slab : Task {
  u64 pages[maxPages];

  // The whole block calls fetch.
  CODEC_FUNCTION void fetch(const Task *tasks, const u64 *allPages) {
    if (threadIdx.x < sizeof(Task) / sizeof(u32))
      reinterpret_cast<u32 *>(this)[threadIdx.x] = reinterpret_cast<const u32 *>(tasks + blockIdx.x)[threadIdx.x];
    __syncthreads();
    for (u32 i = threadIdx.x; i * pageBytes < size; i += blockDim.x) pages[i] = i == 0 ? firstPage : allPages[pagesAt + i];
    __syncthreads();
  }

  // at returns the address of a byte of the slab, or 0 if its page is not wanted.
  CODEC_FUNCTION u64 at(u32 offset) const {
    const u64 page = pages[offset / pageBytes];
    const u32 inPage = offset % pageBytes;
    return page == 0 ? 0 : page + inPage + inPage / rowBytes * rowGap;
  }
};

// inGlobal tells the compiler that an address is not of shared memory.
template <class T>
CODEC_FUNCTION T *inGlobal(u64 address) {
#ifdef __CUDA_ARCH__
  return (T *)reinterpret_cast<__attribute__((address_space(1))) T *>(address);
#else
  return reinterpret_cast<T *>(address);
#endif
}

// AlignedPages is an accessor as in plain.cuh, for a slab whose task is aligned. It divides by multiplying,
// which is exact because offsets and divisors are multiples of 8 whose product is under 2^35.
struct AlignedPages {
  static constexpr u32 loadsInFlight = 4;
  const u64 *pages;
  u32 pageBytes, perPage, perRow, rowGap;

  CODEC_FUNCTION explicit AlignedPages(const Slab &s)
      : pages(s.pages), pageBytes(s.pageBytes), perPage(~0u / s.pageBytes + 1), perRow(~0u / s.rowBytes + 1), rowGap(s.rowGap) {}

  CODEC_FUNCTION static u32 quotient(u32 x, u32 reciprocal) { return u64(x) * reciprocal >> 32; }

  CODEC_FUNCTION u32 inPage(u32 offset) const {
    offset -= quotient(offset, perPage) * pageBytes;
    return offset + quotient(offset, perRow) * rowGap;
  }
  template <class T>
  CODEC_FUNCTION T load(u32 offset) const {
    return *inGlobal<const T>(pages[quotient(offset, perPage)] + inPage(offset));
  }
  template <class T>
  CODEC_FUNCTION void store(u32 offset, T value) const {
    if (const u64 page = pages[quotient(offset, perPage)]) *inGlobal<T>(page + inPage(offset)) = value;
  }
};

// AnyPages is the accessor for every other slab. It moves bytes one by one.
struct AnyPages {
  static constexpr u32 loadsInFlight = 1;
  const Slab &slab;

  template <class T>
  CODEC_FUNCTION T load(u32 offset) const {
    u64 low = 0, high = 0;
#pragma unroll 1
    for (u32 i = sizeof(T); i-- > 0;) high = high << 8 | low >> 56, low = low << 8 | *inGlobal<const u8>(slab.at(offset + i));
    if constexpr (sizeof(T) == sizeof(Vector))
      return T{low, high};
    else
      return low;
  }
  template <class T>
  CODEC_FUNCTION void store(u32 offset, T value) const {
    u64 low, high = 0;
    if constexpr (sizeof(T) == sizeof(Vector))
      low = value[0], high = value[1];
    else
      low = value;
#pragma unroll 1
    for (u32 i = 0; i < sizeof(T); i++, low = low >> 8 | high << 56, high >>= 8)
      if (const u64 address = slab.at(offset + i)) *inGlobal<u8>(address) = low;
  }
};

// forTiles shares a slab's wanted bytes out among the warps, and calls copy(in its page, offset in the slab, size) for each tile.
template <class Copy>
CODEC_FUNCTION void forTiles(const Slab &slab, Copy copy) {
  const u32 rowTiles = (slab.rowBytes + tileBytes - 1) / tileBytes, tiles = slab.size / slab.rowBytes * rowTiles;
#pragma unroll 1
  for (u32 tile = warp(); tile < tiles; tile += warps()) {
    const u32 inRow = tile % rowTiles * tileBytes, offset = tile / rowTiles * slab.rowBytes + inRow;
    if (const u64 address = slab.at(offset)) copy(inGlobal<u8>(address), offset, least(slab.rowBytes - inRow, tileBytes));
  }
}

CODEC_FUNCTION void packPages(u8 *to, const Slab &slab) {
  forTiles(slab, [&](const u8 *page, u32 offset, u32 size) { copyTile(to + offset, page, size); });
}

CODEC_FUNCTION void scatterPages(const Slab &slab, const u8 *from) {
  forTiles(slab, [&](u8 *page, u32 offset, u32 size) { copyTile(page, from + offset, size); });
}

}  // namespace codec
