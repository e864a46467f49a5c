// Writing a function's body as formulas:
//
//   const Term x = body.input("X");
//   body.finish(formula("Round", {x / step}) * step);
//
// Unlike import's Builder, this has no graph around it, and knows no types or shapes.
#pragma once

#include "graph/graph.h"

namespace bitwright {

class FunctionBody;

/// A value in a body, or an omitted input.
struct Term {
  FunctionBody* body = nullptr;
  std::string name;

  explicit operator bool() const { return !name.empty(); }
};

using TermAttributes = std::map<std::string, Attribute>;

// ONNX's numbers for the types of attributes.
inline constexpr int kIntAttribute = 2;
inline constexpr int kStringAttribute = 3;
inline constexpr int kIntsAttribute = 7;

class FunctionBody {
 public:
  /// Declares the next input.
  Term input(const std::string& name);
  Term add(const std::string& op, const std::vector<Term>& inputs, TermAttributes attributes = {});

  Term constant(const Constant& value) { return add("Constant", {}, {{"value", value}}); }
  Term number(float value);
  Term ints(const Shape& values);
  /// The call's attribute of this name, as a vector of int64.
  Term ints_attribute(const std::string& name);

  Graph finish(const Term& result) &&;

 private:
  Graph graph_;
  std::map<std::string, Term> shared_;  // small constants, by their spelling
};

/// A standard operator with one output. The first input must be present.
Term formula(const std::string& op, const std::vector<Term>& inputs, TermAttributes attributes = {});

Term operator+(const Term& a, const Term& b);
Term operator-(const Term& a, const Term& b);
Term operator*(const Term& a, const Term& b);
Term operator/(const Term& a, const Term& b);
Term operator*(const Term& a, float b);
Term operator/(const Term& a, float b);

Term at_least(const Term& x, float least);
Term at_most(const Term& x, float most);
Term cast_term(const Term& x, DType to);
/// To the sizes in these vectors of int64, any of which may be 0.
Term reshape_term(const Term& x, const std::vector<Term>& sizes);
Term transpose_term(const Term& x, const Shape& order);
/// Along the first axis.
Term slice_term(const Term& x, Index begin, Index end);
/// What lies before `end`, a vector of one int64, along `axis`.
Term cut_to(const Term& x, const Term& end, Index axis);
/// Of a vector of int64, as a vector of one. It is 1 for an empty one.
Term product_of(const Term& sizes);

}  // namespace bitwright
