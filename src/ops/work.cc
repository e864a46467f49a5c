#include "ops/work.h"

namespace bitwright {

Work work_on_lanes(Lane lane, double products) {
  using Unit = Work::Unit;
  constexpr std::array kUnits = {Unit::f32, Unit::bf16, Unit::int16, Unit::int8};  // by Lane
  Work work;
  work.operations[static_cast<std::size_t>(kUnits[static_cast<std::size_t>(lane)])] = 2 * products;
  return work;
}

Work work_of_products(Lane lane, std::initializer_list<Index> sizes) {
  double products = 1;
  for (const Index size : sizes) products *= static_cast<double>(size);
  return work_on_lanes(lane, products);
}

}  // namespace bitwright
