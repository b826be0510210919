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

// Unscale, clip, update and round one element. `scale` does the first two.
template <class Copy, class Rule>
ZF_INLINE void update_element(const Rule& rule, float scale, float gradient, float& weight, float& first,
                              float& second, uint16_t& copy) {
  if constexpr (HAS_COPY<Copy>) {
    // A compute weight that is not the rounding of its master was written by the user, and wins.
    weight = Copy::is_rounding_of(copy, weight) ? weight : Copy::widen(copy);
  }
  rule(weight, gradient * scale, first, second);
  if constexpr (HAS_COPY<Copy>) copy = Copy::narrow(weight);
}

template <class Rule>
ZF_INLINE Rule rule_of(const Segment& segment) {
  static_assert(sizeof(Rule) <= sizeof segment.coefficients);
  Rule rule;
  memcpy(&rule, segment.coefficients, sizeof rule);
  return rule;
}
