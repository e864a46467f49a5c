// Loops that measure how far values lie from their reference.
#pragma once

#include <span>
#include <vector>

namespace bitwright {

/// Sums over the reference x and the error e. They add from batch to batch.
struct ErrorSums {
  double count = 0;
  double x = 0;
  double e = 0;
  double xx = 0;
  double xe = 0;
  double ee = 0;

  /// Adds `other` this many times; -1 takes it out again.
  void add(const ErrorSums& other, double times = 1);
  double cosine() const;
  double pcc() const;
};

/// Adds to `sums`, and returns the largest error. Elements where both hold NaN, or the same infinity, agree
/// and are left out. Any other difference in what is finite makes the result infinite.
double add_errors(std::span<const float> reference, std::span<const float> other, ErrorSums& sums);

/// How two rows of class scores differ in their leading classes.
struct ChoiceDifference {
  bool flipped = false;  ///< the largest entry is another one
  /// A steadier estimate of the chance of that. While errors are small the chance grows in proportion to
  /// them, so this counts the flips under errors four times as large, of either sign, and divides by eight.
  double flip_chance = 0;
  double noise = 0;  ///< the variance of the errors of the reference's leading classes
};

ChoiceDifference compare_choices(std::span<const float> reference, std::span<const float> other);

/// The Kullback-Leibler divergence of `other` from `reference`, in nats. The rows are probabilities if the
/// reference's is not negative and sums to 1, and otherwise logits.
double divergence(std::span<const float> reference, std::span<const float> other,
                  std::vector<float>& scratch);

}  // namespace bitwright
