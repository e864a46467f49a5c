#include "ops/fused/lookup.h"

#include <algorithm>

#include "ops/operands.h"
#include "ops/packed_matrix.h"

namespace bitwright {
namespace {

class Lookup final : public Op {
 public:
  explicit Lookup(const PackedMatrix& table) : table_(table.load()), columns_(table.columns) {}

  Prepared prepare(Inputs& in) const override {
    IndexReader::require(in, 0);
    ScratchLayout layout;
    const auto rows = layout.add<float>(checked_product(in.threads(), table_.columns));
    const auto run = [this, rows, count = in.count(0)](const Call& call) {
      const IndexReader indices(call, 0);
      for_each_item(call.pool, count, grain_for(columns_), [&](Index i, int thread) {
        float* const row = rows.in(call) + thread * table_.columns;
        decode_whole_row(table_, checked_index(indices[i], table_.rows), row);
        std::copy_n(row, columns_, call.out<float>() + i * columns_);
      });
    };
    return {{{DType::f32, joined({in.shape(0), {columns_}})}}, run, layout.bytes()};
  }

 private:
  Encoded table_;
  Index columns_;
};

}  // namespace

std::unique_ptr<Op> make_lookup(Attributes& attributes) {
  return std::make_unique<Lookup>(std::any_cast<PackedMatrix>(attributes.require<Payload>("table").value));
}

}  // namespace bitwright
