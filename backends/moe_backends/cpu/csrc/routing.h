// Choosing experts, sorting assignments by expert, and summing rows by token.
#pragma once

#include <climits>

#include "team.h"

namespace moe {

// An integer that orders as torch sorts floats: NaN is the largest, and -0 equals 0.
inline int32_t ordered_key(float score) {
  int32_t bits;
  std::memcpy(&bits, &score, sizeof bits);
  const int32_t magnitude = bits & INT32_MAX;
  return score != score ? INT32_MAX : bits < 0 ? -magnitude : magnitude;
}

// ids = the places of the k largest keys, best first, ties to the lower index. It spoils the keys.
inline void choose(int32_t* keys, int32_t count, Index k, Index* ids) {
  for (Index choice = 0; choice < k; ++choice) {
    // Two reductions with no early exit, which the compiler vectorises.
    int32_t best = INT32_MIN, id = count;
    for (int32_t e = 0; e < count; ++e) best = std::max(best, keys[e]);
    for (int32_t e = 0; e < count; ++e) {
      const int32_t candidate = keys[e] == best ? e : count;
      id = candidate < id ? candidate : id;
    }
    ids[choice] = id;
    keys[id] = INT32_MIN;
  }
}

inline void top_k(Index threads, Rows<const float> scores, Index tokens, int32_t experts, Index k,
                  Index* ids) {
  const ScratchRows<int32_t> scratch(threads, experts);
  in_parallel(threads, [&](Index thread) {
    int32_t* keys = scratch.rows()[thread];
    const Range mine = piece(tokens, thread, threads);
    for (Index token = mine.begin; token < mine.end; ++token) {
      std::transform(scores[token], scores[token] + experts, keys,
                     [](float s) { return ordered_key(s); });
      choose(keys, experts, k, ids + token * k);
    }
  });
}

// A stable counting sort of ids in [-1, groups), with -1 last.
// `order` is [assignments] and `offsets` [groups + 1].
inline void sort(const Index* ids, Index assignments, Index groups, Index* order, Index* offsets) {
  const auto bucket = [&](Index assignment) {
    return ids[assignment] < 0 ? groups : ids[assignment];
  };
  std::vector<Index> next(groups + 1);
  for (Index assignment = 0; assignment < assignments; ++assignment) ++next[bucket(assignment)];
  for (Index group = 0, start = 0; group <= groups; ++group) {
    offsets[group] = start;
    start += std::exchange(next[group], start);
  }
  for (Index assignment = 0; assignment < assignments; ++assignment)
    order[next[bucket(assignment)]++] = assignment;
}

// y[token] = Σ weights[token, j] · rows[row_of[token, j]], where that row is not -1.
// No weights means ones.
template <class T>
void combine(Index threads, Rows<const T> rows, const Index* row_of, const float* weights,
             Index tokens, Index k, Index columns, T* y) {
  for_each_row(threads, tokens, [&](Index token) {
    for_each_vector(columns, [&](Index column, Index count) {
      Vec sum{};
      for (Index assignment = token * k; assignment < (token + 1) * k; ++assignment)
        if (const Index row = row_of[assignment]; row >= 0)
          sum += (weights ? weights[assignment] : 1.f) * load(rows[row] + column, count);
      store(y + token * columns + column, sum, count);
    });
  });
}

}  // namespace moe
