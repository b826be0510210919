// Block-wise int8, for one block. ops/quantising.py describes the format. Both the C++ and the CUDA kernels include this.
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

template <class Format, class Value>
ZF_INLINE void quantise_block(const Value* __restrict values, PackedBlock* __restrict packed) {
  float wide[BLOCK];
  uint32_t largest = 0;  // as bits, in which a NaN is larger than anything
  for (int i = 0; i < BLOCK; ++i) {
    wide[i] = Format::widen(values[i]);
    uint32_t magnitude = bits_of(wide[i]) & 0x7FFFFFFF;
    largest = magnitude > largest ? magnitude : largest;
  }
  uint32_t rounded_up = (bits_of(float_of(largest) / 127.0f) + 0xFFFF) >> 16;
  packed->scale = largest < 0x7F800000 ? rounded_up : 0x7FC0;
  float scale = Bf16::widen(packed->scale);
  if (!(scale > 0)) {
    for (int i = 0; i < BLOCK; ++i) packed->values[i] = 0;
    return;
  }
  for (int i = 0; i < BLOCK; ++i) {
    // Floats near 1.5 * 2^23 are 1 apart, so the addition rounds to the nearest whole number, ties to even.
    int32_t whole = int32_t(bits_of(wide[i] / scale + 0x1.8p23f) - bits_of(0x1.8p23f));
    packed->values[i] = whole < -127 ? -127 : whole > 127 ? 127 : whole;
  }
}

// The sum of `parts` blocks that lie `stride` blocks apart.
template <class Format, class Value>
ZF_INLINE void dequantise_block(const PackedBlock* __restrict packed, int64_t parts, int64_t stride,
                                Value* __restrict values) {
  float sums[BLOCK] = {};
  for (int64_t part = 0; part < parts; ++part, packed += stride) {
    float scale = Bf16::widen(packed->scale);
    for (int i = 0; i < BLOCK; ++i) sums[i] += packed->values[i] * scale;
  }
  for (int i = 0; i < BLOCK; ++i) values[i] = Format::narrow(sums[i]);
}

struct Conversion {
  void* values;
  PackedBlock* packed;
  int64_t blocks;
  int64_t parts;  // to add up when dequantising; 0 quantises
};

template <class Format, class Value>
ZF_INLINE void convert_block(const Conversion& job, int64_t block) {
  Value* values = static_cast<Value*>(job.values) + block * BLOCK;
  if (job.parts) {
    dequantise_block<Format>(job.packed + block, job.parts, job.blocks, values);
  } else {
    quantise_block<Format>(values, job.packed + block);
  }
}

template <class Function>
void with_format(int32_t format, Function function) {
  if (format == FORMAT_NONE) function(Fp32{}, float{});
  if (format == FORMAT_BF16) function(Bf16{}, uint16_t{});
  if (format == FORMAT_FP16) function(Fp16{}, uint16_t{});
}
