// The mirror of group.go: a group's eight elements, one to each byte of a u64.
#pragma once

#include "layout.cuh"
#include "plain.cuh"

namespace codec {

constexpr u64 eachByte = 0x0101010101010101;
constexpr u64 each16 = 0x0001000100010001;
constexpr u64 each32 = 0x0000000100000001;
constexpr u64 topBits = 0x80 * eachByte;

CODEC_FUNCTION u32 byteOf(u64 x, u32 i) { return u8(x >> 8 * i); }
CODEC_FUNCTION u64 addBytes(u64 a, u64 b) { return ((a & ~topBits) + (b & ~topBits)) ^ ((a ^ b) & topBits); }
CODEC_FUNCTION u64 subtractBytes(u64 a, u64 b) { return ((a | topBits) - (b & ~topBits)) ^ ((a ^ ~b) & topBits); }
CODEC_FUNCTION u64 shiftUp(u64 a, u64 b) { return (a << 1 & ~eachByte) | (b >> 7 & eachByte); }
CODEC_FUNCTION u64 shiftDown(u64 a, u64 b) { return (a >> 1 & ~topBits) | (b << 7 & topBits); }

// pick returns the four bytes of x that the selector's digits number.
CODEC_FUNCTION u64 pick(u64 x, u32 selector) { return u32(__nvvm_prmt(u32(x), u32(x >> 32), selector)); }
CODEC_FUNCTION u64 unzip(u64 x) { return pick(x, 0x6420) | pick(x, 0x7531) << 32; }
CODEC_FUNCTION u64 zip(u64 x) { return pick(x, 0x5140) | pick(x, 0x7362) << 32; }

// A Group is the top and low bytes of elements that were rotated left by a bit.
struct Group {
  u64 tops, lows;
};

template <Type type, class Plain>
CODEC_FUNCTION auto loadElements(Plain plain, u32 group) {
  if constexpr (Layout<type>::wide)
    return plain.template load<Vector>(group * sizeof(Vector));
  else
    return plain.template load<u64>(group * sizeof(u64));
}

CODEC_FUNCTION Group split(u64 elements) { return {shiftUp(elements, elements), 0}; }

CODEC_FUNCTION Group split(Vector elements) {
  const u64 a = unzip(elements[0]), b = unzip(elements[1]);
  const u64 high = a >> 32 | b >> 32 << 32, low = u32(a) | b << 32;
  return {shiftUp(high, low), shiftUp(low, high)};
}

template <Type type, class Plain>
CODEC_FUNCTION void storeGroup(Plain plain, u32 group, Group g) {
  if constexpr (Layout<type>::wide) {
    const u64 high = shiftDown(g.tops, g.lows), low = shiftDown(g.lows, g.tops);
    plain.store(group * sizeof(Vector), Vector{zip(u32(low) | high << 32), zip(low >> 32 | high >> 32 << 32)});
  } else {
    plain.store(group * sizeof(u64), shiftDown(g.tops, g.tops));
  }
}

template <Type type>
constexpr u64 exponentMask = (0xff >> Layout<type>::spareBits) * eachByte;

template <Type type>
CODEC_FUNCTION u64 exponents(Group g) {
  return g.tops >> Layout<type>::spareBits & exponentMask<type>;
}

template <u32 bits>
constexpr u64 ones = (u64(1) << bits) - 1;

template <u32 bits>
CODEC_FUNCTION u32 squeeze(u64 x) {
  x &= ones<bits> * eachByte;
  x = (x | x >> (8 - bits)) & ones<2 * bits> * each16;
  x = (x | x >> (16 - 2 * bits)) & ones<4 * bits> * each32;
  return x | x >> (32 - 4 * bits);
}

template <u32 bits>
CODEC_FUNCTION u64 spread(u64 x) {
  x = (x | x << (32 - 4 * bits)) & ones<4 * bits> * each32;
  x = (x | x << (16 - 2 * bits)) & ones<2 * bits> * each16;
  return (x | x << (8 - bits)) & ones<bits> * eachByte;
}

// putKept stores every bit of a group but its exponents.
template <Type type>
CODEC_FUNCTION void putKept(const Layout<type> &l, u8 *coded, u32 group, Group g) {
  if constexpr (Layout<type>::wide) reinterpret_cast<u64 *>(coded + l.lows)[group] = g.lows;
  if constexpr (Layout<type>::spareBits == 4) reinterpret_cast<u32 *>(coded + l.spares)[group] = squeeze<4>(g.tops);
  if constexpr (Layout<type>::spareBits == 3) {
    const u32 x = squeeze<3>(g.tops);
    u8 *to = coded + l.spares + 3 * group;
    to[0] = x, to[1] = x >> 8, to[2] = x >> 16;
  }
}

// getKept returns a group whose exponents are 0.
template <Type type>
CODEC_FUNCTION Group getKept(const Layout<type> &l, const u8 *coded, u32 group) {
  Group g{};
  if constexpr (Layout<type>::wide) g.lows = reinterpret_cast<const u64 *>(coded + l.lows)[group];
  if constexpr (Layout<type>::spareBits == 4) g.tops = spread<4>(reinterpret_cast<const u32 *>(coded + l.spares)[group]);
  if constexpr (Layout<type>::spareBits == 3) {
    const u8 *from = coded + l.spares + 3 * group;
    g.tops = spread<3>(from[0] | from[1] << 8 | from[2] << 16);
  }
  return g;
}

}  // namespace codec
