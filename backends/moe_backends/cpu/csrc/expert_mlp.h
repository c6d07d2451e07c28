// The fused expert MLP:  y[token] += weight · (w_out · activation(w_in · x[token] + b_in) + b_out).
//
// It works through the experts in waves: as many as have hidden rows that fit the cache, and at
// least one. Forward saves only `pre`, the first product. Backward gathers x again and recomputes
// the activation.
#pragma once

#include <numeric>

#include "activations.h"
#include "grouped.h"

namespace moe {

constexpr Index kWaveBytesPerThread = 384 * 1024;

// Sorted row r is assignment order[r] of [tokens, k].
struct Assignments {
  const Index* order;
  std::vector<Index> token_of_row;
  std::vector<float> weight_of_row;

  Assignments(const Index* order, Index rows, Index k, const float* weights)
      : order(order), token_of_row(rows), weight_of_row(rows) {
    for (Index row = 0; row < rows; ++row)
      token_of_row[row] = order[row] / k, weight_of_row[row] = weights[order[row]];
  }
};

template <class T>
struct ExpertMlp {
  Index tokens;
  Groups experts;
  Assignments assignments;
  Rows<const T> x;
  Stack<const T> w_in, w_out;
  const T *bias_in, *bias_out;
  Activation activation;

  Index hidden_dim() const { return w_out.depth; }

  // The rows that a wave's tokens have in a [tokens, width] matrix.
  template <class U>
  Rows<U> by_token(Rows<U> matrix, Groups wave) const {
    return {matrix.data, matrix.stride, assignments.token_of_row.data() + wave.first_row()};
  }
  const float* weights_of(Groups wave) const {
    return assignments.weight_of_row.data() + wave.first_row();
  }
};

// Null for a gradient that is not wanted. `x` and `weights` start as zeros.
template <class T>
struct ExpertMlpGrads {
  float *x, *weights;
  T *w_in, *w_out, *bias_in, *bias_out;
};

// Runs of whole experts, so that a weight gradient is summed, and rounded, once.
struct Waves {
  std::vector<Groups> all;
  Index most_rows = 0;

  template <class T>
  Waves(const ExpertMlp<T>& mlp, Index threads) {
    const Index row_bytes = (mlp.w_in.lines + mlp.hidden_dim()) * sizeof(T);
    for (Groups wave{mlp.experts.offsets, 0, 0, mlp.experts.last}; wave.last < mlp.experts.last;) {
      wave.first = wave.last++;
      while (wave.last < mlp.experts.last &&
             wave.rows_of(wave.last).end * row_bytes <= threads * kWaveBytesPerThread)
        ++wave.last;
      all.push_back(wave);
      most_rows = std::max(most_rows, wave.rows());
    }
  }
};

// Adds to y, [tokens, output_dim]. `saved` is [rows, w_in.lines], or null in inference.
template <class T>
void expert_mlp_forward(const ExpertMlp<T>& mlp, Index threads, float* y, T* saved) {
  Team team(threads);
  const Waves waves(mlp, threads);
  const Index hidden_dim = mlp.hidden_dim();
  const ScratchRows<T> unsaved(saved ? 0 : waves.most_rows, mlp.w_in.lines);
  const ScratchRows<T> hidden_scratch(waves.most_rows, hidden_dim);
  const Rows<T> hidden = hidden_scratch.rows();

  for (const Groups wave : waves.all) {
    const float* weights = mlp.weights_of(wave);
    const Rows<T> pre =
        saved ? Rows<T>{saved, mlp.w_in.lines}.from(wave.first_row()) : unsaved.rows();

    grouped_product<T>(team, wave, mlp.by_token(mlp.x, wave), mlp.w_in, {pre, mlp.bias_in});
    for_each_row(threads, wave.rows(), [&](Index row) {
      const T* in = pre[row];
      T* out = hidden[row];
      for_each_vector(hidden_dim, [=, activation = mlp.activation, weight = weights[row]](
                                      Index column, Index count) {
        store(out + column, weight * activate(activation, in + column, hidden_dim, count).value,
              count);
      });
    });
    const Rows<float> outputs = mlp.by_token(Rows<float>{y, mlp.w_out.lines}, wave);
    scattered_product<T>(team, wave, hidden, mlp.w_out, {outputs, mlp.bias_out, weights},
                         mlp.tokens);
  }
}

// The sink of the hidden layer's gradient, which comes without the routing weight and is never
// stored. It recomputes the activation, and writes the weighted hidden rows, the gradient of `pre`,
// and each panel's share of the routing weight's gradient.
template <class T>
struct ThroughActivation {
  static constexpr bool kFitsRegisters = false;

  Activation activation;
  Index hidden_dim;
  const float* weights;
  Rows<const T> pre;
  Rows<T> hidden, pre_grad;
  Rows<float> weight_grad_shares;

  ThroughActivation of_group(Index, Index) const { return *this; }
  ThroughActivation from(Index row, Index column) const {
    return {activation,
            hidden_dim,
            weights + row,
            pre.from(row, column),
            hidden.from(row, column),
            pre_grad.from(row, column),
            weight_grad_shares.from(row, column / kPanelColumns)};
  }

  MOE_INLINE void prefetch(Index height, Index width) const {
    prefetch_rows(hidden, {0, height}, {0, width});
    for (Index half = 0; half <= is_gated(activation) * hidden_dim; half += hidden_dim) {
      prefetch_rows(pre, {0, height}, {half, half + width});
      prefetch_rows(pre_grad, {0, height}, {half, half + width});
    }
  }

  MOE_INLINE void write(const Tile& tile, Index height, Index width) const {
    for (Index row = 0; row < height; ++row) {
      const float weight = weights[row];
      const T* in = pre[row];
      T *out = hidden[row], *in_grad = pre_grad[row];
      Vec weight_grad{};
      for_each_vector(width, [&](Index column, Index count) __attribute__((always_inline)) {
        const Activated activated = activate(activation, in + column, hidden_dim, count);
        const Vec grad = load(tile[row] + column, count);
        weight_grad += grad * activated.value;
        store(out + column, weight * activated.value, count);
        store(in_grad + column, weight * grad * activated.by_gate, count);
        if (is_gated(activation))
          store(in_grad + hidden_dim + column, weight * grad * activated.by_linear, count);
      });
      *weight_grad_shares[row] = sum_lanes(weight_grad);
    }
  }
};

// A gradient is stored as its weights are.
template <class T>
Stack<T> shaped_like(Stack<const T> weights, T* gradient) {
  return {gradient, weights.lines, weights.depth, weights.transposed};
}

template <class T>
void expert_mlp_backward(const ExpertMlp<T>& mlp, Index threads, Rows<const T> y_grad,
                         const T* saved, ExpertMlpGrads<T> grads) {
  Team team(threads);
  const Waves waves(mlp, threads);
  const Index hidden_dim = mlp.hidden_dim(), pre_dim = mlp.w_in.lines, output_dim = mlp.w_out.lines;
  const Index panels = divide_up(hidden_dim, kPanelColumns);
  const ScratchRows<float> share_scratch(waves.most_rows, panels);
  const ScratchRows<T> hidden_scratch(waves.most_rows, hidden_dim);
  const ScratchRows<T> pre_grad_scratch(waves.most_rows, pre_dim);
  const Rows<float> shares = share_scratch.rows();
  const Rows<T> hidden = hidden_scratch.rows(), pre_grad = pre_grad_scratch.rows();

  for (const Groups wave : waves.all) {
    const float* weights = mlp.weights_of(wave);
    const Rows<const T> pre = Rows<const T>{saved, pre_dim}.from(wave.first_row());
    const Rows<const T> output_grad = mlp.by_token(y_grad, wave);

    grouped_product<T>(
        team, wave, output_grad, mlp.w_out.transpose(),
        ThroughActivation<T>{mlp.activation, hidden_dim, weights, pre, hidden, pre_grad, shares});
    if (grads.weights)
      for_each_row(threads, wave.rows(), [&](Index row) {
        float sum = std::accumulate(shares[row], shares[row] + panels, 0.f);
        if (mlp.bias_out)
          sum += dot(output_grad[row], mlp.bias_out + wave.group_of(row) * output_dim, output_dim);
        grads.weights[mlp.assignments.order[wave.first_row() + row]] = sum;
      });

    if (grads.w_out)
      grouped_weight_grad<T>(team, wave, hidden, output_grad, shaped_like(mlp.w_out, grads.w_out));
    if (grads.bias_out)
      grouped_sum(threads, wave, output_grad, weights, output_dim, grads.bias_out);
    if (grads.w_in)
      grouped_weight_grad<T>(team, wave, mlp.by_token(mlp.x, wave), pre_grad,
                             shaped_like(mlp.w_in, grads.w_in));
    if (grads.bias_in) grouped_sum<T>(threads, wave, pre_grad, nullptr, pre_dim, grads.bias_in);
    if (grads.x) {
      const Rows<float> x_grad = mlp.by_token(Rows<float>{grads.x, mlp.w_in.depth}, wave);
      scattered_product<T>(team, wave, pre_grad, mlp.w_in.transpose(), {x_grad}, mlp.tokens);
    }
  }
}

}  // namespace moe
