// Sign packing in SYCL, behind a C ABI. sycl.py builds it, and checks every size before it calls.
// Each function submits one kernel to an in-order queue, and returns null or an error's message.

#include <cstdint>
#include <string>
#include <sycl/sycl.hpp>

namespace {

using Index = int64_t;

// x >= 0, read from the bits, since a device may take a negative subnormal for zero.
bool at_least_zero(float x) {
  constexpr uint32_t kInfinity = 0x7f800000, kMinusZero = 0x80000000;
  const auto bits = sycl::bit_cast<uint32_t>(x);
  return bits <= kInfinity || bits == kMinusZero;
}

// The byte of signs of value(i), for its elements below n. The first takes the highest bit.
template <class Value>
uint8_t packed(Index byte, Index n, Value value) {
  uint8_t bits = 0;
  for (int bit = 0; bit < 8; ++bit)
    if (8 * byte + bit < n) bits |= at_least_zero(value(8 * byte + bit)) << (7 - bit);
  return bits;
}

template <class Work>
const char* guarded(Work work) {
  thread_local std::string message;
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

template <class Kernel>
const char* for_each(sycl::queue* queue, Index count, Kernel kernel) {
  return guarded([&] {
    if (count) queue->parallel_for(sycl::range<1>(count), [=](sycl::id<1> i) { kernel(i[0]); });
  });
}

}  // namespace

extern "C" {

const char* moe_pack_signs(sycl::queue* queue, const float* x, Index n, uint8_t* bits) {
  return for_each(queue, (n + 7) / 8,
                  [=](Index byte) { bits[byte] = packed(byte, n, [=](Index i) { return x[i]; }); });
}

// Leaves a sum of squares for each byte. Atomics would add them in a different order in each run.
const char* moe_compress_signs(sycl::queue* queue, const float* x, const float* error, Index n,
                               uint8_t* bits, float* squares) {
  return for_each(queue, (n + 7) / 8, [=](Index byte) {
    float sum = 0;
    bits[byte] = packed(byte, n, [&](Index i) {
      const float total = x[i] + error[i];
      sum += total * total;
      return total;
    });
    squares[byte] = sum;
  });
}

const char* moe_feed_back(sycl::queue* queue, const float* x, float* error, Index n,
                          const float* scale) {
  return for_each(queue, n, [=](Index i) {
    const float total = x[i] + error[i];
    if (sycl::isfinite(*scale)) error[i] = total - (at_least_zero(total) ? *scale : -*scale);
  });
}

// bits [rows, chunks, width] and scales [rows, chunks] -> out [n], the sum over the rows.
const char* moe_expand_signs(sycl::queue* queue, const uint8_t* bits, const float* scales,
                             Index rows, Index chunks, Index width, Index n, float* out) {
  return for_each(queue, n, [=](Index i) {
    const Index byte = i / 8, chunk = byte / width;
    float sum = 0;
    for (Index row = 0; row < rows; ++row) {
      const float scale = scales[row * chunks + chunk];
      sum += bits[row * chunks * width + byte] >> (7 - i % 8) & 1 ? scale : -scale;
    }
    out[i] = sum;
  });
}

// A queue on the processor, which runs the same kernels where there is no GPU. It is never freed.
const char* moe_new_cpu_queue(sycl::queue** queue) {
  return guarded(
      [&] { *queue = new sycl::queue(sycl::cpu_selector_v, sycl::property::queue::in_order()); });
}

const char* moe_wait(sycl::queue* queue) {
  return guarded([&] { queue->wait_and_throw(); });
}

}  // extern "C"
