#include "ops/fused/code_table.h"

#include "kernels/conv/codes.h"
#include "ops/operands.h"

namespace bitwright {
namespace {

void look_up_codes(const Call& call) {
  call.pool.run_ranges(call.inputs[0]->size(), 2 * kGrain, [&](Index begin, Index end) {
    code_kernels().look_up(call.in<std::uint8_t>(0) + begin, call.in<std::uint8_t>(1),
                           call.out<std::uint8_t>() + begin, end - begin);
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
