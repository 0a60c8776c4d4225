#include "pages.cuh"

// Tile is the Go type Tile.
struct Tile {
  u8 *local, *remote;
  u64 size;
};

extern "C" __global__ void copyTiles(const Tile *tiles, u32 count, u32 toLocal) {
  if (warpNumber() >= count) return;
  const Tile tile = tiles[warpNumber()];
  copyTile(toLocal ? tile.local : tile.remote, toLocal ? tile.remote : tile.local, tile.size);
}

// copyOne is one warp. Once its bytes are visible to all, it tells the host, which thus need not wait for the launch's end.
extern "C" __global__ void copyOne(u8 *to, const u8 *from, u32 size, volatile u64 *finished, u64 number) {
  copyTile(to, from, size);
  asm volatile("membar.sys;" ::: "memory");
  __syncthreads();
  if (threadIdx.x == 0) *finished = number;
}

// The scope is the system, because the host and other GPUs may use the word too.
extern "C" __global__ void update(u64 *word, u32 swap, u64 compare, u64 value, u64 *old) {
  u64 was;
  if (swap) {
    asm volatile("atom.sys.cas.b64 %0, [%1], %2, %3;" : "=l"(was) : "l"(word), "l"(compare), "l"(value) : "memory");
  } else {
    asm volatile("atom.sys.add.u64 %0, [%1], %2;" : "=l"(was) : "l"(word), "l"(value) : "memory");
  }
  *old = was;
}

// Sum is the Go type sumRecord.
struct Sum {
  u64 *word, delta;
};

extern "C" __global__ void addSums(const Sum *sums, u32 count) {
  const u32 i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) asm volatile("red.sys.add.u64 [%0], %1;" ::"l"(sums[i].word), "l"(sums[i].delta) : "memory");
}
