// The update of one element, for each optimizer. Both the C++ and the CUDA kernels include this.
// A rule's fields are a Segment's coefficients, in the order in which optim/rules.py lists them.
#pragma once

#include "common.h"

struct Adam {
  static constexpr int STATES = 2;
  float l2, shrink, mean_rate, beta2, square_rate, step_size, root_correction, eps;

  ZF_INLINE void operator()(float& weight, float gradient, float& mean, float& square) const {
    gradient += l2 * weight;
    mean += (gradient - mean) * mean_rate;
    square = square * beta2 + gradient * gradient * square_rate;
    weight = weight * shrink - step_size * mean / (sqrtf(square) * root_correction + eps);
  }
};

// Without momentum there is no state to read or write, which is most of the cost.
template <int N>
struct Sgd {
  static constexpr int STATES = N;
  float lr, l2, momentum, intake, gradient_share, velocity_share;

  ZF_INLINE void operator()(float& weight, float gradient, float& velocity, float&) const {
    gradient += l2 * weight;
    velocity = velocity * momentum + gradient * intake;
    weight -= lr * (gradient * gradient_share + velocity * velocity_share);
  }
};

struct Lion {
  static constexpr int STATES = 1;
  float lr, shrink, update_rate, mean_rate;

  ZF_INLINE void operator()(float& weight, float gradient, float& mean, float&) const {
    float direction = mean + (gradient - mean) * update_rate;
    weight = weight * shrink - (direction > 0 ? lr : direction < 0 ? -lr : 0.0f);
    mean += (gradient - mean) * mean_rate;
  }
};

struct Adagrad {
  static constexpr int STATES = 1;
  float lr, l2, eps;

  ZF_INLINE void operator()(float& weight, float gradient, float& sum, float&) const {
    gradient += l2 * weight;
    sum += gradient * gradient;
    weight -= lr * gradient / (sqrtf(sum) + eps);
  }
};

struct NoCopy {};

template <class Copy>
constexpr bool HAS_COPY = true;
template <>
constexpr bool HAS_COPY<NoCopy> = false;

// Random bits that depend on `place` alone, so that replicas round alike. It is MurmurHash3's finaliser.
ZF_INLINE uint32_t noise_at(uint32_t place) {
  place = (place ^ place >> 16) * 0x85EBCA6Bu;
  place = (place ^ place >> 13) * 0xC2B2AE35u;
  return place ^ place >> 16;
}

template <class Rule>
ZF_INLINE void apply(const Rule& rule, float gradient, float& weight, float& first, float& second, uint32_t) {
  rule(weight, gradient, first, second);
}

// State in bf16 goes up or down with the probability that keeps the mean.
template <class Rule>
ZF_INLINE void apply(const Rule& rule, float gradient, float& weight, uint16_t& first, uint16_t& second,
                     uint32_t place) {
  float wide_first = Bf16::widen(first), wide_second = Bf16::widen(second);
  rule(weight, gradient, wide_first, wide_second);
  uint32_t noise = noise_at(place);
  first = (bits_of(wide_first) + (noise & 0xFFFF)) >> 16;
  second = (bits_of(wide_second) + (noise >> 16)) >> 16;
}

// Unscale, clip, update and round one element. `scale` does the first two.
template <class Copy, class Rule, class State>
ZF_INLINE void update_element(const Rule& rule, float scale, float gradient, float& weight, State& first,
                              State& second, uint16_t& copy, uint32_t place) {
  if constexpr (HAS_COPY<Copy>) {
    // A compute weight that is not the rounding of its master was written by the user, and wins.
    weight = Copy::is_rounding_of(copy, weight) ? weight : Copy::widen(copy);
  }
  apply(rule, gradient * scale, weight, first, second, place);
  if constexpr (HAS_COPY<Copy>) copy = Copy::narrow(weight);
}

template <class Rule>
ZF_INLINE Rule rule_of(const Segment& segment) {
  static_assert(sizeof(Rule) <= sizeof segment.coefficients);
  Rule rule;
  memcpy(&rule, segment.coefficients, sizeof rule);
  return rule;
}
