// Divides grouped work among threads. Each output element has one owner, so there are no atomics.
#pragma once

#include <vector>

#include "product/blocks.h"

namespace moe {

// Consecutive groups of sorted rows. Row numbers count from the first group's first row.
struct Groups {
  const Index* offsets;
  Index first, last;
  Index all = last;  // In the offsets, of which these may be a part.

  Index count() const { return last - first; }
  Index first_row() const { return offsets[first]; }
  Index rows() const { return offsets[last] - first_row(); }
  Range rows_of(Index group) const {
    return {offsets[group] - first_row(), offsets[group + 1] - first_row()};
  }
  // The next group with rows, or else this one.
  Index busy_after(Index group) const {
    const Index* end = std::upper_bound(offsets + group + 1, offsets + all + 1, offsets[group + 1]);
    return end > offsets + all ? group : end - offsets - 1;
  }
  Index group_of(Index row) const {
    return std::upper_bound(offsets + first, offsets + last, first_row() + row) - offsets - 1;
  }
};

// Fetching and packing a group's weights takes about as long as multiplying this many rows.
constexpr Index kPackingRows = 24;

// A thread's part of one group.
struct Share {
  Index begin, end, whole;
  Range of(Index n) const { return {n * begin / whole, n * end / whole}; }
};

// Lines the groups up by cost, and calls work(group, share) for those in the part-th equal piece.
// So a group with half of the rows gets half of the threads.
template <class Work>
void for_each_share(Groups groups, Index part, Index parts, Work work) {
  const auto cost = [&](Index group) {
    const Index rows = groups.rows_of(group).size();
    return rows ? rows + kPackingRows : 1;
  };
  Index total = 0;
  for (Index group = groups.first; group < groups.last; ++group) total += cost(group);
  const Range mine = piece(total, part, parts);
  for (Index group = groups.first, start = 0; group < groups.last; start += cost(group++)) {
    const Share share{std::max<Index>(mine.begin - start, 0),
                      std::min(mine.end - start, cost(group)), cost(group)};
    if (share.begin < share.end) work(group, share);
  }
}

// Calls work(thread) once for each thread, on torch's OpenMP pool. `work` must not throw.
template <class Work>
void in_parallel(Index threads, Work work) {
#pragma omp parallel for num_threads(threads) schedule(static, 1) if (threads > 1)
  for (Index thread = 0; thread < threads; ++thread) work(thread);
}

template <class Work>
void for_each_row(Index threads, Index rows, Work work) {
  in_parallel(threads, [&](Index thread) {
    const Range mine = piece(rows, thread, threads);
    for (Index row = mine.begin; row < mine.end; ++row) work(row);
  });
}

class Team {
 public:
  explicit Team(Index threads) : threads_(threads) {
    thread_local std::vector<Workspace> kept;  // Fresh memory would cost page faults on each call.
    if (Index(kept.size()) < threads) kept.resize(threads);
    workspaces_ = kept.data();
  }
  Index threads() const { return threads_; }

  // A thread cannot allocate for itself, since it must not throw.
  void reserve_decoded(Index words) {
    for (Workspace* own = workspaces_; own < workspaces_ + threads_; ++own)
      if (own->decoded_words < words)
        own->decoded = Buffer<float>(words), own->decoded_words = words;
  }

  // Arranges the threads as a grid over an output of [rows, columns], and calls
  // work(row part, row parts, columns, workspace) on each. Cutting the rows makes several threads
  // pack the same weights; cutting the columns makes them read the same rows.
  // groups_met(row parts) is the number of groups whose weights one thread then packs.
  template <class GroupsMet, class Work>
  void cover(Index rows, Index columns, GroupsMet groups_met, Work work) {
    const auto cost = [&](Index column_parts) {
      const Index row_parts = threads() / column_parts;
      return (divide_up(rows, row_parts) + kPackingRows * groups_met(row_parts)) *
             (round_up(divide_up(columns, column_parts), kPanelColumns) + kLanes);
    };
    Index column_parts = 1;
    for (Index parts = 2; parts <= threads(); ++parts)
      if (threads() % parts == 0 && cost(parts) < cost(column_parts)) column_parts = parts;

    in_parallel(threads(), [&](Index thread) {
      const Range mine = piece(columns, thread % column_parts, column_parts, kPanelColumns);
      if (mine.size() > 0)
        work(thread / column_parts, threads() / column_parts, mine, workspaces_[thread]);
    });
  }

 private:
  Index threads_;
  Workspace* workspaces_;
};

}  // namespace moe
