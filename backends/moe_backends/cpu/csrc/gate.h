// The softmax gate: a token's probabilities, choice, weights and statistics while its logits are in
// the cache. gating.py has the same in plain torch.
#pragma once

#include <cmath>

#include "activations.h"
#include "routing.h"

namespace moe {

constexpr float kSmallestSum = 1e-20f;
constexpr Index kRun = 64;  // Tokens that one thread sums in fp32. The runs are added in fp64.

struct Gate {
  Index tokens, experts, k, normalize;
  double scale;
  const float* logits;  // [tokens, experts]
  const bool* mask;     // Null if every token is real.

  bool is_real(Index token) const { return !mask || mask[token]; }
};

// As in records.py: each token's choice, then sums over the real tokens.
struct Gates {
  float* weights;
  Index* ids;
  float* probs;
  Index* counts;
  float *importance, *entropy, *z;
};

struct Softmax {
  float log_sum_exp, entropy;
};

inline Softmax softmax(const float* logits, Index experts, float* probs) {
  const auto padded = [&](Index e, Index count) {
    return first_lanes(count) ? load(logits + e, count) : splat(-INFINITY);
  };
  Vec most = splat(-INFINITY), sums{}, moments{};
  for_each_vector(experts, [&](Index e, Index n) { most = maximum(most, padded(e, n)); });
  const float largest = reduce_lanes(most, maximum);
  for_each_vector(experts, [&](Index e, Index count) {
    const Vec shifted = at_least(padded(e, count) - largest, -87.f);
    const Vec value = shifted == -87.f ? Vec{} : exponential(shifted);
    sums += value, moments += value * shifted;
    store(probs + e, value, count);
  });
  const float sum = sum_lanes(sums), inverse = 1 / sum, log_sum = std::log(sum);
  for_each_vector(experts,
                  [&](Index e, Index n) { store(probs + e, load(probs + e, n) * inverse, n); });
  return {largest + log_sum, log_sum - sum_lanes(moments) * inverse};
}

// What divides a token's chosen probabilities.
inline float total_of(const Gate& gate, const float* probs, const Index* ids) {
  if (!gate.normalize) return 1;
  float total = 0;
  for (Index choice = 0; choice < gate.k; ++choice) total += probs[ids[choice]];
  return total < kSmallestSum ? kSmallestSum : total;
}

inline void gate_forward(const Gate& gate, Index threads, const float* bias, Gates out) {
  const Index experts = gate.experts, k = gate.k, width = 2 * experts + 2;
  std::vector<double> sums(threads * width);  // For each thread: counts, importance, entropy and z.
  const ScratchRows<int32_t> key_scratch(threads, experts);
  const ScratchRows<float> sum_scratch(threads, experts);
  in_parallel(threads, [&, experts](Index thread) {
    int32_t* keys = key_scratch.rows()[thread];
    float* recent = sum_scratch.rows()[thread];
    double *counts = &sums[thread * width], *importance = counts + experts;
    double entropy = 0, z = 0;
    std::fill_n(recent, experts, 0.f);
    const Range mine = piece(gate.tokens, thread, threads, kRun);
    for (Index token = mine.begin; token < mine.end; ++token) {
      float* probs = out.probs + token * experts;
      Index* ids = out.ids + token * k;
      const Softmax row = softmax(gate.logits + token * experts, experts, probs);
      for (Index e = 0; e < experts; ++e) keys[e] = ordered_key(probs[e] + (bias ? bias[e] : 0));
      choose(keys, experts, k, ids);
      const float factor = gate.scale / total_of(gate, probs, ids);
      for (Index choice = 0; choice < k; ++choice)
        out.weights[token * k + choice] = probs[ids[choice]] * factor;

      if (gate.is_real(token)) {
        for (Index choice = 0; choice < k; ++choice) ++counts[ids[choice]];
        for (Index e = 0; e < experts; ++e) recent[e] += probs[e];
        entropy += row.entropy, z += row.log_sum_exp * row.log_sum_exp;
      }
      if ((token + 1) % kRun == 0 || token + 1 == mine.end)
        for (Index e = 0; e < experts; ++e) importance[e] += std::exchange(recent[e], 0.f);
    }
    importance[experts] = entropy, importance[experts + 1] = z;
  });

  for (Index thread = 1; thread < threads; ++thread)
    for (Index i = 0; i < width; ++i) sums[i] += sums[thread * width + i];
  std::copy_n(&sums[0], experts, out.counts);
  std::copy_n(&sums[experts], experts, out.importance);
  *out.entropy = sums[width - 2], *out.z = sums[width - 1];
}

// The gradient of the logits, from those of the weights [tokens, k], the importance and z.
inline void gate_backward(const Gate& gate, Index threads, const Index* all_ids,
                          const float* weight_grads, const float* importance_grad, float z_grad,
                          float* logit_grads) {
  const Index experts = gate.experts, k = gate.k;
  const ScratchRows<float> scratch(threads, experts);
  in_parallel(threads, [&, experts](Index thread) {
    float* probs = scratch.rows()[thread];
    const Range mine = piece(gate.tokens, thread, threads);
    for (Index token = mine.begin; token < mine.end; ++token) {
      const Index* ids = all_ids + token * k;
      const float* by_weight = weight_grads + token * k;
      float* grad = logit_grads + token * experts;  // First that of the probabilities.
      const Softmax row = softmax(gate.logits + token * experts, experts, probs);
      const bool real = gate.is_real(token);
      real ? std::copy_n(importance_grad, experts, grad) : std::fill_n(grad, experts, 0.f);

      const float total = total_of(gate, probs, ids);
      float mean = 0;
      if (gate.normalize && total != kSmallestSum)
        for (Index choice = 0; choice < k; ++choice)
          mean += by_weight[choice] * (probs[ids[choice]] / total);
      for (Index choice = 0; choice < k; ++choice)
        grad[ids[choice]] += float(gate.scale) * (by_weight[choice] - mean) / total;

      const float by_z = real && z_grad != 0 ? 2 * z_grad * row.log_sum_exp : 0;
      const float shift = by_z - dot(grad, probs, experts);
      for (Index e = 0; e < experts; ++e) grad[e] = probs[e] * (grad[e] + shift);
    }
  });
}

}  // namespace moe
