// Products in which each group of rows has its own weights, on all threads.
#pragma once

#include MOE_INSTRUCTION_SET
#include "product/sink.h"
#include "product/stream.h"
#include "team.h"

namespace moe {

// A gradient larger than this would leave the cache before anything read it.
constexpr Index kCachedGradientBytes = 4 << 20;

// quantized.h has its own `make_room` and `multiply_group`.
template <class Weight>
void make_room(Team&, Stack<const Weight>) {}

// One group's rows times some lines of its weights.
template <class Token, class Weight, class Sink>
void multiply_group(Groups groups, Index group, Rows<const Token> input,
                    Stack<const Weight> weights, Range rows, Range columns, Sink sink,
                    Workspace& workspace) {
  using Kernel = Microkernel<Token, Weight>;
  static_assert(Kernel::kStreamedRows <= kMostStreamedRows);
  if (rows.size() <= 0) return;
  const Product<Token, Weight> product{{input.from(rows.begin)},
                                       weights[group].from(columns.begin),
                                       {rows.size(), columns.size(), weights.depth},
                                       weights[groups.busy_after(group)].from(columns.begin)};
  const Sink target = sink.of_group(group, weights.lines).from(rows.begin, columns.begin);
  // By the whole group's rows, so that the threads' shares change no bit.
  if (groups.rows_of(group).size() <= Kernel::kStreamedRows)
    return stream<typename Kernel::Words>(product, target, workspace);
  Kernel::multiply(product, target, workspace);
}

// sink[row] = weights[group of row] · input[row]. A bias is [groups, lines].
template <class Token, class Weight, class Sink>
void grouped_product(Team& team, Groups groups, Rows<const Token> input,
                     Stack<const Weight> weights, Sink sink) {
  const auto groups_met = [&](Index parts) { return divide_up(groups.count(), parts); };
  const auto work = [&](Index part, Index parts, Range columns, Workspace& workspace) {
    for_each_share(groups, part, parts, [&](Index group, Share share) {
      const Range all = groups.rows_of(group), mine = share.of(all.size());
      const Range rows{all.begin + mine.begin, all.begin + mine.end};
      multiply_group(groups, group, input, weights, rows, columns, sink, workspace);
    });
  };
  make_room(team, weights);
  team.cover(groups.rows(), weights.lines, groups_met, work);
}

// The rows of a group whose token is in `tokens`. Tokens ascend within a group.
inline Range rows_of_tokens(const Index* token_of_row, Range rows, Range tokens) {
  const auto first_from = [&](Index token) {
    return std::lower_bound(token_of_row + rows.begin, token_of_row + rows.end, token) -
           token_of_row;
  };
  return {first_from(tokens.begin), first_from(tokens.end)};
}

// The same product, added to the rows of the tokens. Groups share tokens, so a thread owns a range
// of tokens and visits every group, in order.
template <class Token, class Weight, class Out, class Bias>
void scattered_product(Team& team, Groups groups, Rows<const Token> input,
                       Stack<const Weight> weights, SumByToken<Out, Bias> sink, Index tokens) {
  const auto groups_met = [&](Index) { return groups.count(); };
  make_room(team, weights);
  team.cover(groups.rows(), weights.lines, groups_met,
             [&](Index part, Index parts, Range columns, Workspace& workspace) {
               for (Index group = groups.first; group < groups.last; ++group) {
                 const Range rows = rows_of_tokens(sink.totals.index, groups.rows_of(group),
                                                   piece(tokens, part, parts));
                 multiply_group(groups, group, input, weights, rows, columns, sink, workspace);
               }
             });
}

// target = leftᵀ · right, for the rows of one group. `cached` is false if the target is too large.
template <class Token, class Out>
void outer_product(Rows<const Token> left, Rows<const Token> right, Shape shape, Rows<Out> target,
                   bool cached, Workspace& workspace) {
  using Kernel = Microkernel<Token, Token>;
  const Product<Token, Token> product{{left, true}, {right, true}, shape};
  if constexpr (Kernel::kUsesMatrixUnit)
    if (!cached && Uncached<Out>::suits(target, shape.columns)) {
      Kernel::multiply(product, Uncached<Out>{target}, workspace);
      return finish_uncached_stores();
    }
  if (shape.depth == 0) return clear(target, shape.rows, shape.columns);
  if (shape.depth <= Kernel::kStreamedRows) return stream_outer(left, right, shape, target);
  Kernel::multiply(product, Destination<Out, Token>{target}, workspace);
}

// gradient[group] = Σ output_grad[row] ⊗ input[row], over the group's rows; zeros if it has none.
template <class Token, class Out>
void grouped_weight_grad(Team& team, Groups groups, Rows<const Token> input,
                         Rows<const Token> output_grad, Stack<Out> gradient) {
  if (gradient.transposed)
    return grouped_weight_grad(team, groups, output_grad, input, gradient.transpose());
  const bool cached =
      groups.all * gradient.lines * gradient.depth * Index{sizeof(Out)} <= kCachedGradientBytes;
  const auto groups_met = [&](Index parts) { return divide_up(groups.count(), parts); };
  team.cover(groups.count() * gradient.lines, gradient.depth, groups_met,
             [&](Index part, Index parts, Range columns, Workspace& workspace) {
               for_each_share(groups, part, parts, [&](Index group, Share share) {
                 const Range rows = groups.rows_of(group), lines = share.of(gradient.lines);
                 outer_product(output_grad.from(rows.begin, lines.begin),
                               input.from(rows.begin, columns.begin),
                               {lines.size(), columns.size(), rows.size()},
                               gradient.stored(group).from(lines.begin, columns.begin), cached,
                               workspace);
               });
             });
}

// sums[group] = Σ scales[row] · input[row], over the group's rows. No scales means ones.
template <class Token, class Out>
void grouped_sum(Index threads, Groups groups, Rows<const Token> input, const float* scales,
                 Index columns, Out* sums) {
  const Index panels = divide_up(columns, kPanelColumns);
  for_each_row(threads, groups.count() * panels, [&](Index task) {
    const Index group = groups.first + task / panels, start = task % panels * kPanelColumns;
    const Index width = std::min(kPanelColumns, columns - start);
    const Range rows = groups.rows_of(group);
    Vec totals[kPanelVectors] = {};
    for (Index row = rows.begin; row < rows.end; ++row)
      for_each_vector(width, [&](Index column, Index count) {
        totals[column / kLanes] +=
            (scales ? scales[row] : 1.f) * load(input[row] + start + column, count);
      });
    for_each_vector(width, [&](Index column, Index count) {
      store(sums + group * columns + start + column, totals[column / kLanes], count);
    });
  });
}

}  // namespace moe
