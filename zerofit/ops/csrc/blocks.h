// Block-wise int8. ops/quantising.py describes the format. Both the C++ and the CUDA kernels include this.
#pragma once

#include "common.h"

constexpr int BLOCK = 32;

struct PackedBlock {
  int8_t values[BLOCK];
  uint16_t scale;  // bf16
};

struct Fp32 {
  static ZF_INLINE float widen(float value) { return value; }
  static ZF_INLINE float narrow(float value) { return value; }
};

// As bits, in which a NaN is larger than anything.
ZF_INLINE uint32_t larger_magnitude(uint32_t largest, float value) {
  uint32_t magnitude = bits_of(value) & 0x7FFFFFFF;
  return magnitude > largest ? magnitude : largest;
}

// Rounded up, so that the largest value fits.
ZF_INLINE uint16_t scale_for(uint32_t largest) {
  uint32_t rounded_up = (bits_of(float_of(largest) / 127.0f) + 0xFFFF) >> 16;
  return largest < 0x7F800000 ? rounded_up : 0x7FC0;
}

// For a scale above 0. With any other, a block's values are all 0.
ZF_INLINE int8_t quantised(float value, float scale) {
  // Floats near 1.5 * 2^23 are 1 apart, so the addition rounds to the nearest whole number, ties to even.
  int32_t whole = int32_t(bits_of(value / scale + 0x1.8p23f) - bits_of(0x1.8p23f));
  return whole < -127 ? -127 : whole > 127 ? 127 : whole;
}

struct Conversion {
  void* values;
  PackedBlock* packed;
  int64_t blocks;
  int64_t parts;  // to add up when dequantising; 0 quantises
};
