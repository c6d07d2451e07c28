// The C ABI, which library.py mirrors. checks.py has checked every size before a call.
// `moe_sort` and the expert MLP check their own indices, which is quicker; checks.py checks the
// others'. Each operator returns a Status.

#include "expert_mlp.h"
#include "fp8.h"
#include "gate.h"
#include "quantized.h"
#include "signs.h"

#define MOE_EXPORT extern "C" __attribute__((visibility("default")))

using namespace moe;

enum Dtype : Index { kFloat32, kBFloat16, kFloat16 };

// A matrix for each group: [groups, lines, depth], or stored as [groups, depth, lines].
struct StackArgument {
  void* data;
  Index lines, depth, transposed;

  template <class T>
  Stack<T> as() const {
    return {static_cast<T*>(data), lines, depth, transposed != 0};
  }

  Stack<const Coded> as_codes(const Coding& coding) const {
    return {{coding, data, transposed ? lines : depth}, lines, depth, transposed != 0};
  }
};

struct MlpArgument {
  Index tokens, k, experts, rows;
  Activation activation;
  const Index *offsets, *order;
  const float* weights;
  const void *x, *bias_in, *bias_out;
  StackArgument w_in, w_out;

  bool has_sound_plan() const {
    return all_in(order, rows, {0, tokens * k}) && offsets[0] == 0 && offsets[experts] <= rows &&
           std::is_sorted(offsets, offsets + experts + 1);
  }

  template <class T>
  ExpertMlp<T, T> as() const {
    return with<T>(w_in.as<const T>(), w_out.as<const T>());
  }

  template <class T, class Weight>
  ExpertMlp<T, Weight> with(Stack<const Weight> first, Stack<const Weight> second) const {
    return {{offsets, 0, experts},
            {order, offsets[experts], tokens, k, weights},
            {static_cast<const T*>(x), w_in.depth},
            first,
            second,
            static_cast<const T*>(bias_in),
            static_cast<const T*>(bias_out),
            {activation, w_out.depth}};
  }
};

namespace {

enum Status { kDone, kOutOfMemory, kBadIndex };

template <class Work>
int guarded(Work work) {
  try {
    work();
    return kDone;
  } catch (const std::bad_alloc&) {
    return kOutOfMemory;
  }
}

// Calls work(T{}) for the element type, which is one of the two that have products.
template <class Work>
int typed(Dtype dtype, Work work) {
  return guarded([&] { dtype == kBFloat16 ? work(BFloat16{}) : work(float{}); });
}

// The same with fp16 too, for the kernels that go round torch's products.
template <class Work>
int typed_with_float16(Dtype dtype, Work work) {
  return dtype == kFloat16 ? guarded([&] { work(Float16{}); }) : typed(dtype, work);
}

}  // namespace

// These two run on any processor. Nothing else may be called unless the fit allows it.
MOE_EXPORT int moe_fit() { return int(fit()); }

// Whether the processor has matrix instructions for bf16 that these kernels do not use.
MOE_EXPORT int moe_misses_matrix_instructions() {
  return !Microkernel<BFloat16, BFloat16>::kUsesMatrixUnit && has_bfloat16_matrix_instructions();
}

// For the benchmark. `operations` gets what each thread did.
MOE_EXPORT int moe_peak(Index threads, Dtype dtype, Index steps, Index* operations) {
  return typed(dtype, [&](auto element) {
    using T = decltype(element);
    in_parallel(threads,
                [&](Index thread) { operations[thread] = Microkernel<T, T>::peak(steps); });
  });
}

MOE_EXPORT int moe_top_k(Index threads, const float* scores, Index tokens, Index experts, Index k,
                         Index* ids) {
  return guarded([&] { top_k(threads, {scores, experts}, tokens, experts, k, ids); });
}

MOE_EXPORT int moe_gate(Index threads, const Gate* gate, const float* bias, float* weights,
                        Index* ids, float* probs, Index* counts, float* importance, float* entropy,
                        float* z) {
  return guarded([&] {
    gate_forward(*gate, threads, bias, {weights, ids, probs, counts, importance, entropy, z});
  });
}

MOE_EXPORT int moe_gate_backward(Index threads, const Gate* gate, const Index* ids,
                                 const float* weight_grads, const float* importance_grad,
                                 const float* z_grad, float* logit_grads) {
  return guarded([&] {
    gate_backward(*gate, threads, ids, weight_grads, importance_grad, *z_grad, logit_grads);
  });
}

MOE_EXPORT int moe_sort(const Index* ids, Index assignments, Index groups, Index* order,
                        Index* offsets) {
  if (!all_in(ids, assignments, {-1, groups})) return kBadIndex;
  return guarded([&] { sort(ids, assignments, groups, order, offsets); });
}

MOE_EXPORT int moe_combine(Index threads, Dtype dtype, const void* rows, const Index* row_of,
                           const float* weights, Index tokens, Index k, Index columns, void* y) {
  return typed_with_float16(dtype, [&](auto element) {
    using T = decltype(element);
    combine<T>(threads, {static_cast<const T*>(rows), columns}, row_of, weights, tokens, k, columns,
               static_cast<T*>(y));
  });
}

// The router's product: x [tokens, depth] by w [lines, depth], in fp32.
MOE_EXPORT int moe_linear(Index threads, Dtype dtype, const void* x, Index tokens,
                          const StackArgument* w, float* y) {
  return typed(dtype, [&](auto element) {
    using T = decltype(element);
    Team team(threads);
    const Index offsets[] = {0, tokens};
    grouped_product<T>(team, {offsets, 0, 1}, {static_cast<const T*>(x), w->depth},
                       w->as<const T>(), Destination<float, T>{{y, w->lines}});
  });
}

MOE_EXPORT int moe_linear_weight_grad(Index threads, Dtype dtype, const void* x, Index tokens,
                                      const void* y_grad, const StackArgument* gradient) {
  return typed(dtype, [&](auto element) {
    using T = decltype(element);
    Team team(threads);
    const Index offsets[] = {0, tokens};
    grouped_weight_grad<T>(team, {offsets, 0, 1}, {static_cast<const T*>(x), gradient->depth},
                           {static_cast<const T*>(y_grad), gradient->lines}, gradient->as<float>());
  });
}

MOE_EXPORT int moe_grouped_mm(Index threads, Dtype dtype, const Index* offsets, Index groups,
                              const void* input, const StackArgument* weights, const void* bias,
                              void* output) {
  return typed(dtype, [&](auto element) {
    using T = decltype(element);
    Team team(threads);
    grouped_product<T>(
        team, {offsets, 0, groups}, {static_cast<const T*>(input), weights->depth},
        weights->as<const T>(),
        Destination<T>{{static_cast<T*>(output), weights->lines}, static_cast<const T*>(bias)});
  });
}

MOE_EXPORT int moe_grouped_weight_grad(Index threads, Dtype dtype, const Index* offsets,
                                       Index groups, const void* input, const void* output_grad,
                                       const StackArgument* gradient) {
  return typed(dtype, [&](auto element) {
    using T = decltype(element);
    Team team(threads);
    grouped_weight_grad<T>(
        team, {offsets, 0, groups}, {static_cast<const T*>(input), gradient->depth},
        {static_cast<const T*>(output_grad), gradient->lines}, gradient->as<T>());
  });
}

// pre [rows, H or 2H] -> hidden [rows, H]
MOE_EXPORT int moe_activate(Index threads, Dtype dtype, const Activation* activation, Index rows,
                            Index hidden_dim, const void* pre, void* hidden) {
  return typed_with_float16(dtype, [&](auto element) {
    using T = decltype(element);
    const HiddenLayer layer{*activation, hidden_dim};
    for_each_row(threads, rows, [&](Index row) {
      layer.forward(1, static_cast<const T*>(pre) + row * layer.pre_dim(),
                    static_cast<T*>(hidden) + row * hidden_dim);
    });
  });
}

// `hidden` comes as its gradient without the routing weights, and leaves as the weighted values.
MOE_EXPORT int moe_activate_backward(Index threads, Dtype dtype, const Activation* activation,
                                     Index rows, Index hidden_dim, const void* pre,
                                     const float* weights, void* hidden, void* pre_grad,
                                     float* weight_grads) {
  return typed_with_float16(dtype, [&](auto element) {
    using T = decltype(element);
    const HiddenLayer layer{*activation, hidden_dim};
    for_each_row(threads, rows, [&](Index row) {
      const Index at = row * layer.pre_dim();
      T* values = static_cast<T*>(hidden) + row * hidden_dim;
      weight_grads[row] =
          layer.backward(hidden_dim, weights[row], values, static_cast<const T*>(pre) + at, values,
                         static_cast<T*>(pre_grad) + at);
    });
  });
}

// `y_totals` and `x_grad_totals` are room for the sums in fp32, which may be the results' own.
MOE_EXPORT int moe_expert_mlp(Index threads, Dtype dtype, const MlpArgument* mlp, void* y,
                              float* y_totals, void* saved) {
  if (!mlp->has_sound_plan()) return kBadIndex;
  return typed(dtype, [&](auto element) {
    using T = decltype(element);
    expert_mlp_forward(mlp->as<T>(), threads, {static_cast<T*>(y), y_totals, mlp->w_out.lines},
                       static_cast<T*>(saved));
  });
}

MOE_EXPORT int moe_expert_mlp_backward(Index threads, Dtype dtype, const MlpArgument* mlp,
                                       const void* y_grad, const void* saved, void* x_grad,
                                       float* x_grad_totals, float* weight_grad, void* w_in_grad,
                                       void* w_out_grad, void* bias_in_grad, void* bias_out_grad) {
  if (!mlp->has_sound_plan()) return kBadIndex;
  return typed(dtype, [&](auto element) {
    using T = decltype(element);
    expert_mlp_backward<T>(mlp->as<T>(), threads, {static_cast<const T*>(y_grad), mlp->w_out.lines},
                           static_cast<const T*>(saved),
                           {{static_cast<T*>(x_grad), x_grad_totals, mlp->w_in.depth},
                            weight_grad,
                            static_cast<T*>(w_in_grad),
                            static_cast<T*>(w_out_grad),
                            static_cast<T*>(bias_in_grad),
                            static_cast<T*>(bias_out_grad)});
  });
}

// In these two, a stack's data are its codes.
MOE_EXPORT int moe_quantized_mm(Index threads, Dtype dtype, const Index* offsets, Index groups,
                                const void* input, const StackArgument* weights,
                                const Coding* coding, const void* bias, void* output) {
  return typed(dtype, [&](auto element) {
    using T = decltype(element);
    Team team(threads);
    grouped_product<T>(
        team, {offsets, 0, groups}, {static_cast<const T*>(input), weights->depth},
        weights->as_codes(*coding),
        Destination<T>{{static_cast<T*>(output), weights->lines}, static_cast<const T*>(bias)});
  });
}

MOE_EXPORT int moe_quantized_mlp(Index threads, Dtype dtype, const MlpArgument* mlp,
                                 const Coding* in, const Coding* out, void* y, float* y_totals) {
  if (!mlp->has_sound_plan()) return kBadIndex;
  return typed(dtype, [&](auto element) {
    using T = decltype(element);
    expert_mlp_forward<T>(mlp->with<T>(mlp->w_in.as_codes(*in), mlp->w_out.as_codes(*out)), threads,
                          {static_cast<T*>(y), y_totals, mlp->w_out.lines}, nullptr);
  });
}

MOE_EXPORT int moe_pack_signs(Index threads, const float* x, Index n, uint8_t* bits) {
  return guarded([&] { pack_signs(threads, x, n, bits); });
}

MOE_EXPORT int moe_compress_signs(Index threads, const float* x, const float* error, Index n,
                                  uint8_t* bits, float* scale) {
  return guarded([&] { *scale = compress_signs(threads, x, error, n, bits); });
}

MOE_EXPORT int moe_feed_back(Index threads, const float* x, float* error, Index n,
                             const float* scale) {
  return guarded([&] { feed_back(threads, x, error, n, *scale); });
}

MOE_EXPORT int moe_expand_signs(Index threads, const uint8_t* bits, const float* scales, Index rows,
                                Index chunks, Index width, Index n, float* out) {
  return guarded([&] { expand_signs(threads, bits, scales, rows, chunks, width, n, out); });
}

MOE_EXPORT int moe_quantize_rows(Index threads, Dtype dtype, const void* x, Index rows,
                                 Index columns, uint8_t* codes, float* scales) {
  return typed(dtype, [&](auto element) {
    using T = decltype(element);
    quantize_rows(threads, static_cast<const T*>(x), rows, columns, codes, scales);
  });
}

MOE_EXPORT int moe_dequantize_rows(Index threads, Dtype dtype, const uint8_t* codes,
                                   const float* scales, Index rows, Index columns, void* x) {
  return typed(dtype, [&](auto element) {
    using T = decltype(element);
    dequantize_rows(threads, codes, scales, rows, columns, static_cast<T*>(x));
  });
}
