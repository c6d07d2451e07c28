// The activations and their derivatives, to fp32's precision. NaN goes through every one.
#pragma once

#include "simd.h"

namespace moe {

// In the order of ACTIVATIONS in activations.py.
enum class Activation : Index { kRelu, kGelu, kSilu, kSwiglu, kGeglu, kClampedSwiglu };

inline bool is_gated(Activation activation) { return activation >= Activation::kSwiglu; }

MOE_INLINE Vec at_most(Vec x, float limit) { return x > limit ? splat(limit) : x; }
MOE_INLINE Vec at_least(Vec x, float limit) { return x < limit ? splat(limit) : x; }

// e^x = 2^n · e^r, with |r| <= ln(2) / 2 and Taylor's series for e^r.
MOE_INLINE Vec exponential(Vec x) {
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves an integer in the lowest bits.
  constexpr float kLog2High = 0.693359375f, kLog2Low = -2.12194440e-4f;
  x = at_least(at_most(x, 87.f), -87.f);
  const Vec shifted = x * 1.44269504f + kRounder;
  const Vec n = shifted - kRounder;
  const Vec r = x - n * kLog2High - n * kLog2Low;
  Vec series = splat(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f})
    series = series * r + term;
  return series * (Vec)(((Bits)shifted + 127) << 23);
}

struct Curve {
  Vec value, slope;
};

MOE_INLINE Curve relu(Vec x) { return {at_least(x, 0.f), x <= 0.f ? Vec{} : splat(1.f)}; }

// x · sigmoid(alpha · x)
MOE_INLINE Curve swish(Vec x, float alpha = 1.f) {
  const Vec sigmoid = 1.f / (1.f + exponential(-alpha * x));
  return {x * sigmoid, sigmoid * (1.f + alpha * x * (1.f - sigmoid))};
}

// x · Φ(x), with Φ from Abramowitz and Stegun, formula 26.2.17 (error below 7.5e-8).
MOE_INLINE Curve gelu(Vec x) {
  const Vec density = 0.39894228f * exponential(-0.5f * x * x);
  const Vec t = 1.f / (1.f + 0.2316419f * (x < 0.f ? -x : x));
  Vec series{};
  for (float term : {1.330274429f, -1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f})
    series = (series + term) * t;
  const Vec tail = density * series;
  const Vec below = x < 0.f ? tail : 1.f - tail;
  return {x * below, below + x * density};
}

// An activation's value, and its derivatives by the activated input and by the linear one.
struct Activated {
  Vec value, by_gate, by_linear;
};

MOE_INLINE Activated plain(Curve gate) { return {gate.value, gate.slope, Vec{}}; }
MOE_INLINE Activated gated(Curve gate, Vec linear) {
  return {gate.value * linear, gate.slope * linear, gate.value};
}

MOE_INLINE Activated clamped_swiglu(Vec gate, Vec linear) {
  constexpr float kLimit = 7.f, kAlpha = 1.702f, kOffset = 1.f;
  const Vec clamped = at_least(at_most(linear, kLimit), -kLimit);
  const Activated inner = gated(swish(at_most(gate, kLimit), kAlpha), clamped + kOffset);
  return {inner.value, gate <= kLimit ? inner.by_gate : Vec{},
          clamped == linear ? inner.by_linear : Vec{}};
}

// Activates `count` columns from `pre`. A gated row's linear half lies `hidden_dim` further on.
template <class T>
MOE_INLINE Activated activate(Activation activation, const T* pre, Index hidden_dim, Index count) {
  const Vec gate = load(pre, count);
  const Vec linear = is_gated(activation) ? load(pre + hidden_dim, count) : Vec{};
  switch (activation) {
    case Activation::kRelu: return plain(relu(gate));
    case Activation::kGelu: return plain(gelu(gate));
    case Activation::kSilu: return plain(swish(gate));
    case Activation::kSwiglu: return gated(swish(gate), linear);
    case Activation::kGeglu: return gated(gelu(gate), linear);
    case Activation::kClampedSwiglu: return clamped_swiglu(gate, linear);
  }
  __builtin_unreachable();
}

}  // namespace moe
