// Picking one option for each layer, at the least cost, so that the layers' noises fit their allowances.
#pragma once

#include "quantize/cost/costs.h"

namespace bitwright {

/// For each site, the position of one of its items.
using Picks = std::vector<std::size_t>;

/// A multiple-choice knapsack with several capacities, in which neighbours may cost each other something.
class Knapsack {
 public:
  struct Item {
    std::size_t candidate = 0;  ///< in the cost tables
    double surcharge = 0;       ///< above the candidate's cost
    std::vector<double> loads;  ///< its share of each capacity
  };

  /// `costs` must outlive it.
  Knapsack(const Costs& costs, std::vector<std::vector<Item>> items);

  double cost(const Picks& picks) const;
  /// The share that is used of the fullest capacity.
  double load(const Picks& picks) const;
  double load(std::size_t site, std::size_t item) const;
  /// What the tables add if one site picks another item.
  double cost_of_change(const Picks& picks, std::size_t site, std::size_t item) const;

  /// The cheapest picks found whose load is at most `room`, or else the lightest.
  Picks solve(double room) const;
  Picks lightest() const;
  /// What a little more room is worth there, in cost for each unit of load.
  double price(double room) const;

  /// Visits the alternatives that cost less than `picks`, and whose load is at most `room`. In a small
  /// problem they are all the picks there are; otherwise, those that differ at one or two sites.
  void for_each_cheaper(const Picks& picks, double room,
                        FunctionRef<void(const Picks&, double cost, double load)> visit) const;

 private:
  class Table;

  std::vector<double> loads(const Picks& picks) const;
  double own_cost(std::size_t site, std::size_t item) const;
  double extra(const Coupling& coupling, std::size_t first_item, std::size_t second_item) const;
  double table_cost(const Picks& picks) const;
  Picks best_at(double price) const;
  void for_each_neighbour(const Picks& picks, double room, FunctionRef<void(const Picks&)> visit) const;
  void for_each_possible(double room, FunctionRef<void(const Picks&)> visit) const;

  const Costs& costs_;
  std::vector<std::vector<Item>> items_;
  std::vector<std::vector<const Coupling*>> couplings_;  // by site
  std::size_t capacities_;
  bool is_small_;
};

}  // namespace bitwright
