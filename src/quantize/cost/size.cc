#include "quantize/cost/size.h"

#include <algorithm>

#include "base/dtype.h"
#include "cluster/trials.h"
#include "io/onnx.h"
#include "ops/packed_matrix.h"
#include "quantize/cost/excerpt.h"
#include "quantize/cost/offers.h"
#include "quantize/layers/weights.h"
#include "rewrite/import/import.h"

namespace bitwright {
namespace {

double written_bytes(Model model) {
  narrow_exact_constants(model.graph);
  return static_cast<double>(onnx_bytes(model));
}

double whole_file_bytes(const Model& model, const Plan& plan) {
  return written_bytes(convert_roughly(model, model.graph, annotate(model.graph, plan, true), plan));
}

// What one layer adds to the file.
struct LayerBytes {
  double all = 0;      // without the functions
  double weights = 0;  // the part of it that a layer with the same weights would not need again
  std::map<std::string, double> functions;  // by name and overload
};

LayerBytes count_layer_bytes(const Model& like, const Graph& alone, const Annotation& annotation) {
  Model model = convert_roughly(like, alone, {{annotation}});
  narrow_exact_constants(model.graph);
  LayerBytes bytes;
  const auto nothing = static_cast<double>(onnx_bytes({}));
  for (const Function& function : model.functions)
    bytes.functions[function.name + function.overload] =
        static_cast<double>(onnx_bytes({{}, {function}})) - nothing;
  const Graph body{.nodes = model.graph.nodes, .constants = model.graph.constants};
  bytes.all = static_cast<double>(onnx_bytes({body})) - nothing;
  const Layer& layer = annotation.layer;
  if (layer.weights.size() != 1) return bytes;
  for (const auto& [name, constant] : body.constants) {  // a weight's parts are named after it
    const bool is_bias = name.ends_with("_bias") || (layer.bias && name.starts_with(layer.bias->edge.value));
    if (name.starts_with(layer.weights[0].edge.value) && !is_bias)
      bytes.weights += static_cast<double>(byte_size(constant.dtype(), constant.size()));
  }
  return bytes;
}

// Equal for layers that take equal room under equal settings, but for the lengths of their names.
std::string outline_of(Graph alone) {
  narrow_exact_constants(alone);
  std::string outline;
  for (const Node& node : alone.nodes) {
    outline += text("{}/{}(", node.op, node.attributes.size());
    for (const std::string& input : node.inputs) {
      const auto constant = alone.constants.find(input);
      outline += constant != alone.constants.end() ? to_string(constant->second.type()) : "_";
    }
  }
  return outline;
}

// A few elements from all over the weight's rows, whichever way it is laid out.
std::string fingerprint_of(const Weight& weight) {
  constexpr Index kProbes = 61;
  const auto [groups, outer, channels, inner] = weight.layout;
  const Tensor values = weight.constant.load();
  std::string print = text("{}x{}:", weight.layout.rows(), weight.layout.row_length());
  for (Index i = 0; i < kProbes; ++i) {
    const Index row = i * weight.layout.rows() / kProbes;
    const Index column = i * 7 % kProbes * weight.layout.row_length() / kProbes;
    const Index at =
        ((row / channels * outer + column / inner) * channels + row % channels) * inner + column % inner;
    print.append(reinterpret_cast<const char*>(values.bytes()) + at * sizeof(float), sizeof(float));
  }
  return print;
}

bool have_same_rows(const Weight& a, const Weight& b) {
  if (a.constant.identity() == b.constant.identity() && a.layout == b.layout) return true;
  const Tensor p = rows_first(a).load();
  const Tensor q = rows_first(b).load();
  return p.shape() == q.shape() && std::equal(p.bytes(), p.bytes() + p.byte_size(), q.bytes());
}

// The sites whose one weight holds the same rows, where there are several. A float file may well hold a tied
// table twice, once transposed; in any other format it is stored once.
std::vector<std::vector<std::size_t>> find_ties(const Menu& menu) {
  std::vector<std::vector<std::size_t>> ties;
  std::unordered_multimap<std::string, std::size_t> by_fingerprint;
  const auto weight_of = [&](std::size_t site) -> const Weight& {
    return menu.sites[site].layer().weights[0];
  };
  for (std::size_t site = 0; site < menu.sites.size(); ++site) {
    if (menu.sites[site].layer().weights.size() != 1 || weight_of(site).constant.dtype() != DType::f32)
      continue;
    const std::string print = fingerprint_of(weight_of(site));
    auto [each, end] = by_fingerprint.equal_range(print);
    while (each != end && !have_same_rows(weight_of(ties[each->second][0]), weight_of(site))) ++each;
    if (each != end) {
      ties[each->second].push_back(site);
    } else {
      by_fingerprint.emplace(print, ties.size());
      ties.push_back({site});
    }
  }
  std::erase_if(ties, [](const std::vector<std::size_t>& sites) { return sites.size() < 2; });
  return ties;
}

// Equal for tied layers that can read one copy of their weight.
std::string storage_of(const Annotation& annotation) {
  if (annotation.is_float()) return text("{}", annotation.layer.weights[0].constant.identity());
  const bool is_transposed =
      has_blocks_along_outputs(annotation.weights) && annotation.pattern != "embedding";
  return to_string(annotation.weights) + (is_transposed ? " transposed" : "");
}

class SizePricer {
 public:
  SizePricer(const Model& model, const Menu& menu)
      : model_(model), menu_(menu), types_(infer_types(model.graph)) {
    for_each_graph(model.graph, [&](const Graph& graph) {
      for (const Node& node : graph.nodes) places_.emplace(node_id(node), std::pair(&graph, &node));
    });
  }

  Costs price(const Workload& workload) && {
    for (const Site& site : menu_.sites) {
      with_context(text("layer \"{}\"", site.name), [&] { add_site(site); });
      if (workload.progress)
        workload.progress("counting bytes", std::ssize(costs_.own), std::ssize(menu_.sites));
    }
    for (auto& [name, function] : functions_) costs_.shared.push_back(std::move(function));
    for (const std::vector<std::size_t>& sites : find_ties(menu_)) add_tie(sites);

    const Choice first(menu_.sites.size(), 0);
    Plan plan = parse_plan("search", menu_.plan_text(first));
    plan.toml.clear();
    const Index fixed = std::ssize(menu_.fixed_plans);
    const std::vector<Bytes> sizes = workload.trials.map("sizing whole plans", fixed + 1, [&](Index i) {
      return to_bytes(whole_file_bytes(model_, i < fixed ? load_plan(menu_.fixed_plans[i].name) : plan));
    });
    for (Index i = 0; i < fixed; ++i) costs_.fixed_plans.push_back(from_bytes<double>(sizes[i]));
    costs_.constant = from_bytes<double>(sizes.back()) - costs_.total(first);
    return std::move(costs_);
  }

 private:
  Graph layer_alone(const Layer& layer) const {
    std::vector<const Node*> nodes;
    for (const std::string& id : layer.nodes) nodes.push_back(places_.at(id).second);
    for (const Weight& weight : layer.weights) nodes.push_back(places_.at(weight.edge.node).second);
    std::ranges::sort(nodes, std::less());  // they lie in one vector, in the graph's order
    nodes.erase(std::unique(nodes.begin(), nodes.end()), nodes.end());
    return cut_out(*places_.at(layer.nodes[0]).first, nodes, types_, {layer.output});
  }

  void add_site(const Site& site) {
    const std::size_t number = costs_.own.size();
    std::vector<double>& own = costs_.own.emplace_back();
    std::vector<double>& weights = weight_bytes_.emplace_back();
    const std::string outline = outline_of(layer_alone(site.layer()));
    for (const Candidate& candidate : site.candidates) {
      const auto [counted, is_new] = counted_.try_emplace(outline + candidate.settings);
      LayerBytes& bytes = counted->second;
      if (is_new)
        bytes = count_layer_bytes(model_, layer_alone(candidate.annotation.layer), candidate.annotation);
      for (const auto& [name, size] : bytes.functions) {
        functions_[name].cost = size;
        functions_[name].users.push_back({number, own.size()});
      }
      own.push_back(bytes.all);
      weights.push_back(bytes.weights);
    }
  }

  // Each site that could share a copy pays its part of it, and the rest when it finds itself alone.
  void add_tie(const std::vector<std::size_t>& sites) {
    std::map<std::string, std::size_t> numbers;  // of the shared costs, by storage
    std::vector<std::vector<std::size_t>> copies;
    for (const std::size_t site : sites) {
      std::vector<std::size_t>& used = copies.emplace_back();
      for (const Candidate& candidate : menu_.sites[site].candidates) {
        const double bytes = weight_bytes_[site][used.size()];
        const auto [number, is_new] =
            numbers.try_emplace(storage_of(candidate.annotation), costs_.shared.size());
        if (is_new) costs_.shared.push_back({.cost = bytes});
        SharedCost& copy = costs_.shared[number->second];
        copy.cost = std::min(copy.cost, bytes);
        copy.users.push_back({site, used.size()});
        used.push_back(number->second);
      }
    }
    for (const auto& [storage, number] : numbers) split_among_users(costs_.shared[number]);
    for (std::size_t i = 1; i < sites.size(); ++i) {
      Coupling coupling{{sites[i - 1], sites[i]}, {}, true};
      const auto unpaid = [&](std::size_t copy) {
        return costs_.shared[copy].cost - costs_.shared[copy].share;
      };
      for (const std::size_t a : copies[i - 1]) {
        std::vector<double>& row = coupling.extra.emplace_back();
        for (const std::size_t b : copies[i]) row.push_back(a == b ? 0 : unpaid(a) + unpaid(b));
      }
      costs_.couplings.push_back(std::move(coupling));
    }
  }

  void split_among_users(SharedCost& copy) {
    std::unordered_set<std::size_t> sites;
    for (const auto& [site, candidate] : copy.users) sites.insert(site);
    copy.share = copy.cost / static_cast<double>(sites.size());
    for (const auto& [site, candidate] : copy.users) costs_.own[site][candidate] -= copy.cost - copy.share;
  }

  const Model& model_;
  const Menu& menu_;
  KnownTypes types_;
  std::unordered_map<std::string, std::pair<const Graph*, const Node*>> places_;  // by node_id
  std::unordered_map<std::string, LayerBytes> counted_;                           // by outline and settings
  std::map<std::string, SharedCost> functions_;
  std::vector<std::vector<double>> weight_bytes_;  // by site and candidate
  Costs costs_;
};

}  // namespace

Costs price_by_size(const Model& model, const Menu& menu, const Workload& workload) {
  return SizePricer(model, menu).price(workload);
}

}  // namespace bitwright
