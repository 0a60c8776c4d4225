// Runs pages.cuh on the host. Its threads do not meet, so they run one after another.

#define __device__
#define __global__
static thread_local struct {
  unsigned x;
} threadIdx, blockIdx, blockDim;

#include "../pages.cuh"

// The arguments come as one word each.
extern "C" void runBlock(u32 block, u32 threads, const u64 *a, u32 count) {
  blockIdx.x = block, blockDim.x = threads;
  for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) {
    if (count == 4) checkIndices((const u64 *)a[0], a[1], a[2], (u32 *)a[3]);
    else copyPages((u8 **)a[0], a[1], (void *)a[2], a[3], (u8 **)a[4], a[5], (void *)a[6], a[7], a[8], a[9], a[10], a[11]);
  }
}
