// Number formats and the tables that Python passes in. Both the C++ and the CUDA kernels include this.
#pragma once

#ifdef __CUDACC_RTC__
// NVRTC has no system headers. sqrtf and memcpy are built in.
using int8_t = signed char;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long long;
using uintptr_t = unsigned long long;
#define ZF_INLINE __device__ __forceinline__
#else
#include <math.h>
#include <stdint.h>
#include <string.h>
#define ZF_INLINE inline __attribute__((always_inline))
#endif

#define ZF_EXPORT extern "C" __attribute__((visibility("default")))

// These enums and structs are mirrored in ops/tables.py.
enum Format : int32_t { FORMAT_NONE, FORMAT_BF16, FORMAT_FP16 };
enum RuleId : int32_t { RULE_ADAM, RULE_SGD, RULE_LION, RULE_ADAGRAD };

struct Span {
  const float* data;
  int64_t size;
};

// One parameter's fragment, with the coefficients of its group and its step count.
struct Segment {
  float* master;
  const float* gradient;
  void* state[2];  // in fp32, or both in bf16
  uint16_t* copy;  // the 16-bit compute weights, or null
  int64_t size;
  float coefficients[10];
  uint32_t seed;  // of the first element's stochastic rounding
};

ZF_INLINE uint32_t bits_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

ZF_INLINE float float_of(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// The conversions have no branches and no intrinsics, so that every compiler vectorises them for every CPU.
// They round to nearest, ties to even, as torch does.
struct Bf16 {
  static ZF_INLINE float widen(uint32_t half) { return float_of(half << 16); }

  static ZF_INLINE uint32_t narrow(float value) {
    uint32_t bits = bits_of(value);
    uint32_t rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    return (bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FC0 : rounded;
  }

  // Faster than comparing with narrow(): it stays in 32 bits, and has no case for a NaN, which is lost anyway.
  static ZF_INLINE bool is_rounding_of(uint32_t half, float value) {
    uint32_t bits = bits_of(value);
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000) == half << 16;
  }
};

struct Fp16 {
  static constexpr uint32_t REBIAS = (127 - 15) << 23;

  static ZF_INLINE float widen(uint32_t half) {
    uint32_t magnitude = half & 0x7FFF;
    uint32_t normal = (magnitude << 13) + (magnitude >= 0x7C00 ? 2 * REBIAS : REBIAS);
    uint32_t subnormal = bits_of(float(int32_t(magnitude)) * 0x1p-24f);
    return float_of((magnitude < 0x400 ? subnormal : normal) | (half & 0x8000) << 16);
  }

  static ZF_INLINE uint32_t narrow(float value) {
    uint32_t magnitude = bits_of(value) & 0x7FFFFFFF;
    uint32_t normal = (magnitude - REBIAS + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
    // Floats near 0.5 are 2^-24 apart, as fp16's subnormals are, so the addition does the rounding.
    uint32_t subnormal = bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f);
    uint32_t half = magnitude < bits_of(0x1p-14f) ? subnormal : (normal < 0x7C00 ? normal : 0x7C00);
    return (magnitude > 0x7F800000 ? 0x7E00 : half) | (bits_of(value) >> 16 & 0x8000);
  }

  static ZF_INLINE bool is_rounding_of(uint32_t half, float value) { return narrow(value) == half; }
};
