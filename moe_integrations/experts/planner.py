"""Plans which experts trade places, so that the ranks' loads are even."""

import math

import numpy as np

from moe_integrations.experts.expert_map import ExpertMap

LEAST_GAIN = 0.05  # Experts move only if that takes this share off the busiest rank.
_CLOSE_ENOUGH = 1.01  # Further swaps that gain less than this factor are left out.


def imbalance(expert_map: ExpertMap, loads: np.ndarray) -> float:
    """The busiest owner's load over the mean, for loads [E]. It is 1 if there is no load."""
    by_owner = loads[np.array(expert_map.table)].sum(1)
    return float(by_owner.max() / by_owner.mean()) if by_owner.any() else 1.0


def balanced(expert_map: ExpertMap, loads: np.ndarray, node: int, group: int) -> ExpertMap:
    """A more even map for loads [E], in which each expert that stays keeps its slot.

    Args:
        node: how many consecutive owners share a node.
        group: this many consecutive experts stay together: on one node, or, if all owners share a
            node, on as few owners as hold whole groups.
    """
    table = np.array(expert_map.table)
    owners, slots = table.shape
    if group == 1:
        _even_out(table, loads, node)
    else:
        home = math.lcm(group, slots) // slots
        home = node if node < owners and node % home == 0 else home
        _trade_groups(table.reshape(owners // home, -1), loads, group, max(node // home, 1))
        for rows in table.reshape(-1, home, slots):
            _even_out(rows, loads, node)
    planned = ExpertMap(tuple(map(tuple, table.tolist())), expert_map.slices)
    gains = imbalance(planned, loads) <= (1 - LEAST_GAIN) * imbalance(expert_map, loads)
    return planned if gains else expert_map


def _trade_groups(homes: np.ndarray, loads: np.ndarray, group: int, node: int) -> None:
    """Evens out the rows of `homes`, which hold whole groups, in place."""
    places = homes.argsort(1)
    groups = np.take_along_axis(homes, places, 1)[:, ::group] // group
    _even_out(groups, loads.reshape(-1, group).sum(1), node)
    experts = groups[..., None] * group + np.arange(group)
    np.put_along_axis(homes, places, experts.reshape(homes.shape), 1)


def _even_out(table: np.ndarray, loads: np.ndarray, node: int) -> None:
    """Swaps items between the rows of `table`, in place, each time to relieve the busiest row."""
    by_item = loads[table].astype(float)
    by_row, nodes = by_item.sum(1), np.arange(len(table)) // node
    swaps, peaks, mean = [], [by_row.max()], by_row.mean()
    while peaks[-1] > _CLOSE_ENOUGH * mean:
        busiest = by_row.argmax()
        # For [other row, its slot, the busiest's slot]: the load that a swap would hand over, and
        # by how much the busier of the two would then be below the present peak.
        handed = by_item[busiest] - by_item[..., None]
        gains = np.minimum(handed, (peaks[-1] - by_row)[:, None, None] - handed)
        gains[nodes == nodes[busiest]] *= 2  # A swap between nodes must gain twice as much.
        row, slot, own = np.unravel_index(gains.argmax(), gains.shape)
        if gains[row, slot, own] <= 1e-3 * mean:
            break
        swaps.append(((busiest, own), (row, slot)))
        by_row[busiest] -= handed[row, slot, own]
        by_row[row] += handed[row, slot, own]
        by_item[busiest, own], by_item[row, slot] = by_item[row, slot], by_item[busiest, own]
        peaks.append(by_row.max())
    needed = next(n for n, peak in enumerate(peaks) if peak <= _CLOSE_ENOUGH * peaks[-1])
    for a, b in swaps[:needed]:
        table[a], table[b] = table[b], table[a]
