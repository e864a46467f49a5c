// A graph cut into regions, each a layer with the operators that follow it, and seen running once.
#pragma once

#include "quantize/cost/costs.h"
#include "quantize/cost/excerpt.h"
#include "runtime/engine.h"

namespace bitwright {

/// What a layer handles in one run of the model. A layer in a loop counts every pass.
struct LayerLoad {
  double products = 0;  ///< multiply-adds
  double weights = 0;   ///< those that are read, which for a table is the rows that are looked up
  double inputs = 0;
  double outputs = 0;
  double calls = 0;
};

/// Two sites between which values pass, or which read the same ones.
struct Adjacency {
  std::array<std::size_t, 2> sites;  ///< the earlier one first
  bool share_input = false;
  double values = 0;
};

class Regions {
 public:
  /// For a node that depends on no layer's elements: masks, positions and shapes.
  static constexpr std::size_t kNone = -1;

  /// A site, or a layer for which there is no choice. Those in one node's subgraphs share its region.
  struct Member {
    Layer layer;
    std::string pattern;
    std::size_t site = kNone;
    std::size_t region = 0;
    LayerLoad load;
  };

  /// Runs the float model once on `workload.sample`. All three must outlive this.
  Regions(const Graph& graph, const Menu& menu, const Workload& workload);

  /// Regions are numbered in the graph's order.
  std::size_t count() const { return count_; }
  /// The region of each of the graph's own nodes: its layer's, or else the latest that it depends on.
  const std::vector<std::size_t>& of_nodes() const { return of_nodes_; }
  std::size_t of_value(const std::string& value) const;

  /// The sites come first, in their order.
  const std::vector<Member>& members() const { return members_; }
  /// Between sites, leaving out attentions and tables, whose results are floats in any case.
  std::vector<Adjacency> adjacencies() const;

  /// Of each layer's operands and result, and of each value that leaves its region. Absent if it never ran.
  std::optional<TensorType> type_of_value(const std::string& value) const;
  const ValueRanges& ranges() const { return ranges_; }
  /// Runs the model again, for copies of some of those values.
  TensorMap capture(const std::unordered_set<std::string>& values) const;

 private:
  struct Seen {
    TensorType type;
    double elements = 0;  // over all the calls
    double calls = 0;
  };

  void find_members(const Menu& menu);
  void assign_nodes();
  Graph watched_graph() const;
  LayerLoad load_of(const Member& member) const;
  Seen seen(const std::string& value) const;

  const Graph& graph_;
  const TensorMap& sample_;
  std::vector<Member> members_;
  std::size_t count_ = 0;
  std::vector<std::size_t> of_nodes_;
  std::unordered_map<std::string, std::size_t> of_values_;
  std::unordered_map<std::string, Seen> seen_;
  ValueRanges ranges_;
  std::optional<Engine> engine_;
};

}  // namespace bitwright
