// One block takes one slab. hostkernels.go has the same kernels for the CPU, and task.go says what they do.

#include "../codec/decode.cuh"
#include "../codec/encode.cuh"
#include "pages.cuh"

#ifndef SHARED
#define SHARED __attribute__((shared))
#endif

// All take the same parameters, in the order of kernelArguments.
#define KERNEL(name)                                                      \
  extern "C" __global__ void __launch_bounds__(maxWarps * warpThreads, 4) \
      name(const Task *tasks, const u64 *pages, u32 *results, u8 *scratch, u64 *sizes, u64 launch)

namespace codec {

constexpr u32 slabAlignment = 16;
constexpr u32 sizeBits = 24;

CODEC_FUNCTION u32 padded(u32 size) { return (size + slabAlignment - 1) & ~(slabAlignment - 1); }

// Other blocks see an announced word, whole. Nothing else passes between blocks, so they need no fence.
CODEC_FUNCTION void announce(volatile u64 *word, u64 value) { *word = value; }
CODEC_FUNCTION u64 observe(const volatile u64 *word) { return *word; }

KERNEL(scatter) {
  SHARED Slab slab;
  slab.fetch(tasks, pages);
  scatterPages(slab, scratch + slab.offset);
}

KERNEL(decode) {
  SHARED Slab slab;
  SHARED Decoder shared;
  slab.fetch(tasks, pages);
  const u8 *stored = scratch + slab.offset;
  const u32 size = slab.size, storedSize = slab.storedSize;
  bool sound = true;
  if (storedSize == size)
    scatterPages(slab, stored);
  else if (slab.aligned)
    sound = decodeSlab(shared, AlignedPages(slab), size, stored, storedSize);
  else
    sound = decodeSlab(shared, AnyPages{slab}, size, stored, storedSize);
  if (threadIdx.x == 0) results[blockIdx.x] = sound;
}

KERNEL(pack) {
  SHARED Slab slab;
  slab.fetch(tasks, pages);
  packPages(scratch + slab.offset, slab);
}

// placeInRun announces the block's stored size, and returns the room that the earlier blocks of its run take.
// Blocks start in the order of their numbers, and announce before they wait, so the wait ends.
CODEC_FUNCTION u32 placeInRun(u64 *sizes, u64 launch, u32 runFirst, u32 storedSize, u32 (&warpTotals)[maxWarps]) {
  if (threadIdx.x == 0) announce(sizes + blockIdx.x, launch << sizeBits | storedSize);
  __syncthreads();  // or on Pascal the waiting threads of its warp could hold that store back
  u32 before = 0;
#pragma unroll 1
  for (u32 i = runFirst + threadIdx.x; i < blockIdx.x; i += blockDim.x) {
    u64 word;
    do word = observe(sizes + i);
    while (word >> sizeBits != launch);
    before += padded(word % (1 << sizeBits));
  }
  return place(before, warpTotals).blockWords;
}

KERNEL(encode) {
  SHARED Slab slab;
  SHARED Encoder shared;
  slab.fetch(tasks, pages);
  const u32 size = slab.size;
  u32 offset = slab.offset, storedSize = size;
  if (slab.type != bytes) {
    storedSize = slab.aligned ? measureSlab(shared, AlignedPages(slab), size, slab.type, slab.rowElements)
                              : measureSlab(shared, AnyPages{slab}, size, slab.type, slab.rowElements);
    offset = slab.runOffset + placeInRun(sizes, launch, slab.runFirst, storedSize, shared.warpTotals);
    if (threadIdx.x == 0) results[blockIdx.x] = storedSize;
    if (storedSize + threadIdx.x < padded(storedSize)) scratch[offset + storedSize + threadIdx.x] = 0;
  }
  if (storedSize == size)
    packPages(scratch + offset, slab);
  else if (slab.aligned)
    writeSlab(shared, scratch + offset, AlignedPages(slab), size, slab.type, slab.rowElements);
  else
    writeSlab(shared, scratch + offset, AnyPages{slab}, size, slab.type, slab.rowElements);
}

}  // namespace codec
