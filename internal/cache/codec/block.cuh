// What the threads of a block do together. testdata/emulator.h stands in for the builtins.
#pragma once

#define CODEC_FUNCTION __device__ __attribute__((always_inline)) inline

namespace codec {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using Vector = u64 __attribute__((vector_size(16)));

constexpr u32 warpThreads = 32;
constexpr u32 maxWarps = 8;

CODEC_FUNCTION u32 least(u32 a, u32 b) { return a < b ? a : b; }
CODEC_FUNCTION u32 lane() { return threadIdx.x % warpThreads; }
CODEC_FUNCTION u32 warp() { return threadIdx.x / warpThreads; }
CODEC_FUNCTION u32 warps() { return blockDim.x / warpThreads; }
CODEC_FUNCTION void syncWarp() { __nvvm_bar_warp_sync(~0u); }

// A Place is where a thread's words lie among those of its warp and its block.
struct Place {
  u32 inWarp, warpStart, warpWords, blockWords;
};

// place lays the threads' words end to end. The whole block calls it.
CODEC_FUNCTION Place place(u32 words, u32 (&warpTotals)[maxWarps]) {
  u32 end = words;
#pragma unroll
  for (u32 distance = 1; distance < warpThreads; distance *= 2) {
    const u32 before = __nvvm_shfl_sync_up_i32(~0u, end, distance, 0);
    if (lane() >= distance) end += before;
  }
  __syncthreads();  // the last call's totals have been read
  if (lane() == warpThreads - 1) warpTotals[warp()] = end;
  __syncthreads();
  Place p{end - words, 0, warpTotals[warp()], 0};
#pragma unroll 1
  for (u32 w = 0; w < warps(); w++) {
    if (w == warp()) p.warpStart = p.blockWords;
    p.blockWords += warpTotals[w];
  }
  return p;
}

// forLoaded calls use(i, load(i)) for each i below count, with several loads under way to cover their latency.
template <u32 loadsInFlight, class Load, class Use>
CODEC_FUNCTION void forLoaded(u32 first, u32 count, u32 step, Load load, Use use) {
#pragma unroll 1
  for (; first < count; first += loadsInFlight * step) {
    decltype(load(0)) held[loadsInFlight] = {};
#pragma unroll
    for (u32 k = 0, i = first; k < loadsInFlight; k++, i += step)
      if (i < count) held[k] = load(i);
#pragma unroll
    for (u32 k = 0, i = first; k < loadsInFlight; k++, i += step)
      if (i < count) use(i, held[k]);
  }
}

CODEC_FUNCTION void copyWordsByWarp(u32 *dst, const u32 *src, u32 count) {
  forLoaded<8>(lane(), count, warpThreads, [&](u32 i) { return src[i]; }, [&](u32 i, u32 word) { dst[i] = word; });
}

}  // namespace codec
