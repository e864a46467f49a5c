#include "ops/code_table.h"

#include "ops/operands.h"

namespace bitwright {
namespace {

void look_up_codes(const Call& call) {
  call.pool.run_ranges(call.inputs[0]->size(), 2 * kGrain, [&](Index begin, Index end) {
    const auto* const codes = call.in<std::uint8_t>(0);
    const auto* const table = call.in<std::uint8_t>(1);
    auto* const results = call.out<std::uint8_t>();
#pragma GCC unroll 8
    for (Index i = begin; i < end; ++i) results[i] = table[codes[i]];
  });
}

Prepared code_table(Inputs& in) {
  require_dtypes(in, DType::u8);
  require_shape(in, 1, {256});
  return {{in.type(0)}, look_up_codes};
}

}  // namespace

std::unique_ptr<Op> make_code_table(Attributes& attributes) { return make<Plain, code_table>(attributes); }

}  // namespace bitwright
