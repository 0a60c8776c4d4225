// Pages that are picked by index. A test also compiles this file for the host.

#include "../../../internal/gpu/tile.cuh"

// A Side is a table of pages' addresses, and indices into it of 4 or 8 bytes each. With 0 bytes, the indices count up.
struct Side {
  u8 *const *pages;
  u32 pageCount;
  const void *indices;
  u32 indexBytes;

  __device__ u8 *page(u32 place) const {
    const u64 index = indexBytes == 0 ? place : indexBytes == 4 ? static_cast<const u32 *>(indices)[place] : static_cast<const u64 *>(indices)[place];
    return index < pageCount ? pages[index] : nullptr;
  }
};

// A warp copies one tile of a page. It checks its indices again, since their owner could have changed them.
extern "C" __global__ void copyPages(u8 *const *toPages, u32 toCount, const void *toIndices, u32 toIndexBytes,
                                     u8 *const *fromPages, u32 fromCount, const void *fromIndices, u32 fromIndexBytes,
                                     u32 count, u64 pageBytes, u32 tileBytes, u32 tilesInPage) {
  const u32 place = warpNumber() / tilesInPage;
  if (place >= count) return;
  u8 *to = Side{toPages, toCount, toIndices, toIndexBytes}.page(place);
  const u8 *from = Side{fromPages, fromCount, fromIndices, fromIndexBytes}.page(place);
  const u64 at = u64(warpNumber() % tilesInPage) * tileBytes, left = pageBytes - at;
  if (to && from) copyTile(to + at, from + at, left < tileBytes ? left : tileBytes);
}

// checkIndices sets *wrong to 1 more than the place of an index that is out of range, if there is any.
extern "C" __global__ void checkIndices(const u64 *indices, u32 count, u32 pageCount, u32 *wrong) {
  const u32 place = blockIdx.x * blockDim.x + threadIdx.x;
  if (place < count && indices[place] >= pageCount) *wrong = place + 1;
}
