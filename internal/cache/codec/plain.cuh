// The codec reaches a slab's plain bytes only through load and store, so they may lie in pages.
// Each access is of a u8, a u64 or a Vector, at an offset in the slab that is a multiple of its size.
#pragma once

#include "block.cuh"

namespace codec {

// Aligned is contiguous bytes that start at a multiple of 16.
struct Aligned {
  static constexpr u32 loadsInFlight = 4;
  u8 *bytes;

  template <class T>
  CODEC_FUNCTION T load(u32 offset) const {
    return *reinterpret_cast<const T *>(bytes + offset);
  }
  template <class T>
  CODEC_FUNCTION void store(u32 offset, T value) const {
    *reinterpret_cast<T *>(bytes + offset) = value;
  }
};

// Unaligned is contiguous bytes that start anywhere. It moves them one by one.
struct Unaligned {
  static constexpr u32 loadsInFlight = 1;
  u8 *bytes;

  template <class T>
  CODEC_FUNCTION T load(u32 offset) const {
    T value;
    __builtin_memcpy(&value, bytes + offset, sizeof value);
    return value;
  }
  template <class T>
  CODEC_FUNCTION void store(u32 offset, T value) const {
    __builtin_memcpy(bytes + offset, &value, sizeof value);
  }
};

// copyFew copies fewer bytes than a block has threads.
template <class To, class From>
CODEC_FUNCTION void copyFew(To to, u32 toOffset, From from, u32 fromOffset, u32 size) {
  if (threadIdx.x < size) to.store(toOffset + threadIdx.x, from.template load<u8>(fromOffset + threadIdx.x));
}

template <class To, class From>
CODEC_FUNCTION void copySlab(To to, From from, u32 size) {
  constexpr u32 bytes = sizeof(Vector);
  forLoaded<From::loadsInFlight>(
      threadIdx.x, size / bytes, blockDim.x, [&](u32 i) { return from.template load<Vector>(i * bytes); },
      [&](u32 i, Vector v) { to.store(i * bytes, v); });
  copyFew(to, size - size % bytes, from, size - size % bytes, size % bytes);
}

}  // namespace codec
