// Pack and scatter copy tiles between spans and scratch.

#include "../../../internal/gpu/tile.cuh"

// Tile is the Go type tile.
struct alignas(16) Tile {
  u8 *page;
  u32 offset, size;
};

extern "C" __global__ void pack(const Tile *tiles, u32 count, u8 *scratch) {
  if (warpNumber() >= count) return;
  const Tile tile = tiles[warpNumber()];
  copyTile(scratch + tile.offset, tile.page, tile.size);
}

extern "C" __global__ void scatter(const Tile *tiles, u32 count, const u8 *scratch) {
  if (warpNumber() >= count) return;
  const Tile tile = tiles[warpNumber()];
  copyTile(tile.page, scratch + tile.offset, tile.size);
}
