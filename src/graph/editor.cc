#include "graph/editor.h"

#include <algorithm>

namespace bitwright {
namespace {

void edit_tree(Graph& graph, NameSource& names, FunctionRef<void(Editor&)> pass) {
  for (Node& node : graph.nodes) {
    edit_subgraphs(node, [&](Graph& subgraph) { edit_tree(subgraph, names, pass); });
  }
  Editor editor(graph, names);
  pass(editor);
  editor.finish();
}

// Lists each of `constants` in the graphs below `node` that read it.
void share_constants(Node& node, const std::map<std::string, Constant>& constants) {
  edit_subgraphs(node, [&](Graph& subgraph) {
    const auto share = [&](const std::string& name) {
      if (const auto found = constants.find(name); found != constants.end())
        subgraph.constants.insert(*found);
    };
    for (const ValueInfo& output : subgraph.outputs) share(output.name);
    for (Node& inner : subgraph.nodes) {
      std::ranges::for_each(inner.inputs, share);
      share_constants(inner, constants);
    }
  });
}

// Most passes add few nodes or none, and sorting a large graph's misses the cache at every comparison.
template <class Entry>
void sort_by_position(std::vector<Entry*>& entries) {
  const auto added = std::ranges::is_sorted_until(entries, {}, &Entry::position);
  std::ranges::stable_sort(added, entries.end(), {}, &Entry::position);
  std::ranges::inplace_merge(entries, added, {}, &Entry::position);
}

// As `values_read`, without its copies.
template <class Visit>
void for_each_value_read(const Node& node, const Visit& visit) {
  std::ranges::for_each(node.inputs, visit);
  if (has_subgraph(node)) std::ranges::for_each(captured_values(node), visit);
}

}  // namespace

NameSource::NameSource(const Graph& graph) {
  last_suffix_[""] = 0;
  for_each_graph(graph, [&](const Graph& each) {
    for (const ValueInfo& input : each.inputs) last_suffix_[input.name] = 0;
    for (const auto& [name, constant] : each.constants) last_suffix_[name] = 0;
    for (const Node& node : each.nodes) {
      for (const std::string& output : node.outputs) last_suffix_[output] = 0;
    }
  });
}

std::string NameSource::fresh(const std::string& hint) {
  std::string name = hint;
  while (last_suffix_.find(name) != nullptr) name = text("{}_{}", hint, ++last_suffix_[hint]);
  last_suffix_[name] = 0;
  return name;
}

Editor::Editor(Graph& graph, NameSource& names) : graph_(graph), names_(names) {
  for (const ValueInfo& output : graph.outputs) links_[output.name].is_output = true;
  for (Node& node : graph.nodes) insert(std::move(node), entries_.size());
  graph.nodes.clear();
  current_position_ = entries_.size();
}

const Editor::Links& Editor::links(const std::string& value) const {
  static const Links none;
  const Links* const found = links_.find(value);
  return found != nullptr ? *found : none;
}

const Node* Editor::producer(const std::string& value) const { return links(value).producer; }

const Node* Editor::producer(const std::string& value, std::string_view op) const {
  const Node* const node = producer(value);
  return node != nullptr && node->is(op) ? node : nullptr;
}

const std::vector<const Node*>& Editor::readers(const std::string& value) const {
  return links(value).readers;
}

const Node* Editor::sole_reader(const std::string& value) const {
  const std::vector<const Node*>& nodes = readers(value);
  return nodes.size() == 1 && !is_output(value) ? nodes[0] : nullptr;
}

const Node* Editor::sole_reader(const std::string& value, std::string_view op) const {
  const Node* const node = sole_reader(value);
  return node != nullptr && node->is(op) ? node : nullptr;
}

const Constant* Editor::constant(const std::string& value) const {
  const auto found = graph_.constants.find(value);
  return found == graph_.constants.end() ? nullptr : &found->second;
}

void Editor::for_each_node(FunctionRef<void(const Node&)> visit) {
  std::vector<const Entry*> present;
  for (const Entry& entry : entries_) present.push_back(&entry);
  sort_by_position(present);
  for (const Entry* entry : present) {
    current_position_ = entry->position;
    if (entry->alive) visit(*entry);
  }
  current_position_ = entries_.size();
}

std::string Editor::add_constant(const std::string& hint, Constant constant) {
  std::string name = fresh_name(hint);
  graph_.constants.emplace(name, std::move(constant));
  return name;
}

const Node& Editor::add(Node node) { return insert(std::move(node), current_position_); }

std::string Editor::add(const std::string& hint, std::string op, std::vector<std::string> inputs,
                        std::map<std::string, Attribute> attributes) {
  return add({std::move(op), std::move(inputs), {fresh_name(hint)}, std::move(attributes)}).outputs[0];
}

const Node& Editor::replace(const Node& old, Node replacement) {
  if (replacement.name.empty()) {
    replacement.name = old.name;
    replacement.metadata = old.metadata;
  }
  remove(old);
  const Node& added = insert(std::move(replacement), entry_of(old).position);
  remove_unread_producers(values_read(old));
  return added;
}

void Editor::replace_with_constants(const Node& old, const std::vector<Constant>& values) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (old.has_output(i)) graph_.constants.insert_or_assign(old.outputs[i], values[i]);
  }
  remove(old);
  remove_unread_producers(values_read(old));
}

void Editor::bypass(const Node& node, std::string value) {
  const std::string& old_value = node.outputs[0];
  // Standing in first keeps `value` read, and so alive, while the readers move over.
  const Node& identity = replace(node, {"Identity", {value}, {old_value}});
  for (const Node* reader : std::vector(readers(old_value))) {
    for (std::size_t i = 0; i < reader->inputs.size(); ++i) {
      if (reader->inputs[i] == old_value) set_input(*reader, i, value);
    }
  }
  remove_unread_producers(identity.outputs);
}

void Editor::set_input(const Node& node, std::size_t position, const std::string& value) {
  std::vector<std::string>& inputs = entry_of(node).inputs;
  if (!value.empty()) links_[value].readers.push_back(&node);
  std::vector<std::string> edited = inputs;  // `value` may be one of the inputs
  edited.resize(std::max(edited.size(), position + 1));
  const std::string old_value = std::exchange(edited[position], value);
  inputs = std::move(edited);
  unlink_reader(old_value, node);
  remove_unread_producers({old_value});
}

void Editor::finish() {
  for (const Entry& entry : entries_) {
    if (entry.alive && is_unread(entry)) remove_unread_producers(entry.outputs);
  }
  std::erase_if(graph_.constants,
                [&](const auto& named) { return readers(named.first).empty() && !is_output(named.first); });
  std::vector<Entry*> alive;
  for (Entry& entry : entries_) {
    if (entry.alive) alive.push_back(&entry);
  }
  sort_by_position(alive);
  for (std::size_t i = 0; i < alive.size(); ++i) alive[i]->position = i;
  const bool in_order = is_in_order(alive);
  graph_.nodes.reserve(alive.size());
  for (Node* node : alive) graph_.nodes.push_back(std::move(*node));
  // A subgraph lists the constants that it reads, and a pass may just have made one of its captures constant.
  for (Node& node : graph_.nodes) share_constants(node, graph_.constants);
  if (!in_order) sort_nodes(graph_);
}

bool Editor::is_in_order(const std::vector<Entry*>& entries) const {
  return std::ranges::all_of(entries, [&](const Entry* entry) {
    const auto comes_later = [&](const Node* reader) { return entry_of(*reader).position > entry->position; };
    return std::ranges::all_of(entry->outputs, [&](const std::string& output) {
      return std::ranges::all_of(readers(output), comes_later);
    });
  });
}

const Node& Editor::insert(Node node, std::size_t position) {
  Entry& entry = entries_.emplace_back(Entry{std::move(node), position});

  for (const std::string& output : entry.outputs) {
    if (!output.empty()) links_[output].producer = &entry;
  }
  for_each_value_read(entry, [&](const std::string& value) {
    if (!value.empty()) links_[value].readers.push_back(&entry);
  });
  return entry;
}

void Editor::unlink_reader(const std::string& value, const Node& node) {
  if (value.empty()) return;
  std::vector<const Node*>& nodes = links_[value].readers;
  nodes.erase(std::ranges::find(nodes, &node));
}

void Editor::remove(const Node& node) {
  if (!std::exchange(entry_of(node).alive, false)) return;
  for (const std::string& output : node.outputs) {
    if (producer(output) == &node) links_[output].producer = nullptr;
  }
  for_each_value_read(node, [&](const std::string& value) { unlink_reader(value, node); });
}

bool Editor::is_unread(const Node& node) const {
  return std::ranges::all_of(
      node.outputs, [&](const std::string& output) { return readers(output).empty() && !is_output(output); });
}

void Editor::remove_unread_producers(std::vector<std::string> values) {
  while (!values.empty()) {
    const Node* const node = producer(values.back());
    values.pop_back();
    if (node == nullptr || !is_unread(*node)) continue;
    remove(*node);
    for (std::string& value : values_read(*node)) values.push_back(std::move(value));
  }
}

void edit_graphs(Graph& graph, FunctionRef<void(Editor&)> pass) {
  NameSource names(graph);
  edit_tree(graph, names, pass);
}

void edit_nodes(Graph& graph, FunctionRef<void(Editor&, const Node&)> rewrite) {
  edit_graphs(graph, [&](Editor& editor) {
    editor.for_each_node(
        [&](const Node& node) { with_context(describe(node), [&] { rewrite(editor, node); }); });
  });
}

}  // namespace bitwright
