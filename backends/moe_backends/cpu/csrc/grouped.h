// Products in which each group of rows has its own weights, on all threads.
#pragma once

#include "stream.h"
#include "team.h"

namespace moe {

// One group's rows times some lines of its weights.
template <class T, class Sink>
void multiply_group(Groups groups, Index group, Rows<const T> input, Stack<const T> weights,
                    Range rows, Range columns, Sink sink, Workspace& workspace) {
  if (rows.size() <= 0) return;
  const Shape shape{rows.size(), columns.size(), weights.depth};
  const Operand<T> left{input.from(rows.begin)}, right = weights[group].from(columns.begin);
  const Sink target = sink.of_group(group, weights.lines).from(rows.begin, columns.begin);
  // By the whole group's rows, so that the threads' shares change no bit.
  if (groups.rows_of(group).size() <= kTileRows)
    return weights.transposed ? stream_transposed(left.rows, right.rows, shape, target, workspace)
                              : stream(left.rows, right.rows, shape, target);
  multiply(left, right, shape, target, workspace,
           weights[groups.busy_after(group)].from(columns.begin));
}

// sink[row] = weights[group of row] · input[row]. A bias is [groups, lines].
template <class T, class Sink = Destination<T, T>>
void grouped_product(Team& team, Groups groups, Rows<const T> input, Stack<const T> weights,
                     Sink sink) {
  const auto groups_met = [&](Index parts) { return divide_up(groups.count(), parts); };
  const auto work = [&](Index part, Index parts, Range columns, Workspace& workspace) {
    for_each_share(groups, part, parts, [&](Index group, Share share) {
      const Range all = groups.rows_of(group), mine = share.of(all.size());
      const Range rows{all.begin + mine.begin, all.begin + mine.end};
      multiply_group(groups, group, input, weights, rows, columns, sink, workspace);
    });
  };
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
template <class T>
void scattered_product(Team& team, Groups groups, Rows<const T> input, Stack<const T> weights,
                       Destination<float, T, true> destination, Index tokens) {
  const auto groups_met = [&](Index) { return groups.count(); };
  team.cover(groups.rows(), weights.lines, groups_met,
             [&](Index part, Index parts, Range columns, Workspace& workspace) {
               for (Index group = groups.first; group < groups.last; ++group) {
                 const Range rows = rows_of_tokens(destination.rows.index, groups.rows_of(group),
                                                   piece(tokens, part, parts));
                 multiply_group(groups, group, input, weights, rows, columns, destination,
                                workspace);
               }
             });
}

// gradient[group] = Σ output_grad[row] ⊗ input[row], over the group's rows; zeros if it has none.
template <class T, class Out>
void grouped_weight_grad(Team& team, Groups groups, Rows<const T> input, Rows<const T> output_grad,
                         Stack<Out> gradient) {
  if (gradient.transposed)
    return grouped_weight_grad(team, groups, output_grad, input, gradient.transpose());
  const auto groups_met = [&](Index parts) { return divide_up(groups.count(), parts); };
  team.cover(groups.count() * gradient.lines, gradient.depth, groups_met,
             [&](Index part, Index parts, Range columns, Workspace& workspace) {
               for_each_share(groups, part, parts, [&](Index group, Share share) {
                 const Range rows = groups.rows_of(group), lines = share.of(gradient.lines);
                 const auto target = gradient.stored(group).from(lines.begin, columns.begin);
                 if (rows.size() == 0) return clear(target, lines.size(), columns.size());
                 const Operand<T> left{output_grad.from(rows.begin, lines.begin), true};
                 const Operand<T> right{input.from(rows.begin, columns.begin), true};
                 const Shape shape{lines.size(), columns.size(), rows.size()};
                 if (shape.depth <= kTileRows)
                   return stream_outer(left.rows, right.rows, shape, target);
                 multiply(left, right, shape, Destination<Out, T>{target}, workspace);
               });
             });
}

// sums[group] = Σ scales[row] · input[row], over the group's rows. No scales means ones.
template <class T>
void grouped_sum(Index threads, Groups groups, Rows<const T> input, const float* scales,
                 Index columns, T* sums) {
  const Index panels = divide_up(columns, kPanelColumns);
  for_each_row(threads, groups.count() * panels, [&](Index task) {
    const Index group = groups.first + task / panels, start = task % panels * kPanelColumns;
    const Index width = std::min(kPanelColumns, columns - start);
    const Range rows = groups.rows_of(group);
    Vec totals[kTileVectors] = {};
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
