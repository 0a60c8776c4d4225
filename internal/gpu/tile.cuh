// One warp copies one tile, at any size and alignment, and touches no byte outside it.

using u8 = unsigned char;
using u32 = unsigned int;
using u64 = unsigned long long;
using Vector = u32 __attribute__((vector_size(16)));

constexpr u32 warpThreads = 32;
constexpr u32 loadsInFlight = 4;  // for each thread, to cover the memory's latency

struct AlignedSource {
  const Vector *vectors;
  __device__ Vector operator[](u32 i) const { return vectors[i]; }
};

// ShiftedSource starts `bits` into an aligned word.
struct ShiftedSource {
  const u32 *words;
  u32 bits;
  __device__ u32 join(u32 low, u32 high) const { return (u64(high) << 32 | low) >> bits; }
  __device__ Vector operator[](u32 i) const {
    const u32 *w = words + 4 * i;
    u32 a = w[0], b = w[1], c = w[2], d = w[3], e = w[4];
    return Vector{join(a, b), join(b, c), join(c, d), join(d, e)};
  }
};

template <class Source>
__device__ static void copyVectors(Vector *dst, Source src, u32 count, u32 lane) {
#pragma unroll 1
  for (u32 first = lane; first < count; first += loadsInFlight * warpThreads) {
    Vector held[loadsInFlight];
#pragma unroll
    for (u32 k = 0, i = first; k < loadsInFlight; k++, i += warpThreads)
      if (i < count) held[k] = src[i];
#pragma unroll
    for (u32 k = 0, i = first; k < loadsInFlight; k++, i += warpThreads)
      if (i < count) dst[i] = held[k];
  }
}

// copyTile writes aligned vectors, and the few bytes around them one to a thread.
__device__ __attribute__((always_inline)) inline void copyTile(u8 *dst, const u8 *src, u32 size) {
  const u32 lane = threadIdx.x % warpThreads;
  const bool aligned = (u64(dst) - u64(src)) % sizeof(Vector) == 0;
  // A shifted source is read up to a word beyond each end of the vectors.
  const u32 margin = aligned ? 0 : sizeof(u32);
  const u32 head = margin + -(u64(dst) + margin) % sizeof(Vector);
  const u32 count = size > head + margin ? (size - head - margin) / sizeof(Vector) : 0;
  const u32 tail = head + count * sizeof(Vector);

  if (lane < head && lane < size) dst[lane] = src[lane];
  if (tail + lane < size) dst[tail + lane] = src[tail + lane];

  Vector *to = reinterpret_cast<Vector *>(dst + head);
  const u8 *from = src + head;
  if (aligned) {
    copyVectors(to, AlignedSource{reinterpret_cast<const Vector *>(from)}, count, lane);
  } else {
    const u32 shift = u64(from) % sizeof(u32);
    copyVectors(to, ShiftedSource{reinterpret_cast<const u32 *>(from - shift), 8 * shift}, count, lane);
  }
}

__device__ inline u32 warpNumber() { return (blockIdx.x * blockDim.x + threadIdx.x) / warpThreads; }
