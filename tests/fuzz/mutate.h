// Changes to an input that keep its structure, so that most mutants get past the parser.
#pragma once

#include <random>
#include <string>

namespace bitwright::fuzz {

using Random = std::minstd_rand;

/// libFuzzer's own mutations, which know nothing of the format but its dictionary.
std::string mutate_bytes(std::string bytes);

/// Changes a number, a size, a type, a name or a list of an ONNX file.
std::string mutate_model(const std::string& file, Random& random);
/// Gives `file` a part of `donor`, or feeds its result to the donor's graph.
std::string cross_models(const std::string& file, const std::string& donor, Random& random);

/// Gives `text` a line or a word of `donor`, or an extreme number.
std::string cross_texts(std::string text, const std::string& donor, Random& random);

}  // namespace bitwright::fuzz
