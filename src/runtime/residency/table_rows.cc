#include "runtime/residency/table_rows.h"

#include "base/float_mode.h"
#include "ops/operands.h"

namespace bitwright {
namespace {

class GatherByRows final : public Op {
 public:
  GatherByRows(Constant table, std::size_t indices) : table_(std::move(table)), indices_(indices) {}

  Prepared prepare(Inputs& in) const override {
    IndexReader::require(in, indices_);
    const Shape& shape = table_.shape();
    return {{{table_.dtype(), joined({in.shape(indices_), sub_shape(shape, 1, rank_of(shape))})}},
            [this](const Call& call) { run(call); }};
  }

 private:
  void run(const Call& call) const {
    constexpr Index kRowsInATask = 8;
    const FloatScope as_on_loading(Denormals::kept);
    const IndexReader indices(call, indices_);
    for_each_item(call.pool, call.inputs[indices_]->size(), kRowsInATask, [&](Index i, int) {
      const Tensor row = table_.load_rows(checked_index(indices[i], table_.shape()[0]), 1);
      std::copy_n(row.bytes(), row.byte_size(), call.out() + i * row.byte_size());
    });
  }

  Constant table_;
  std::size_t indices_;
};

}  // namespace

std::unique_ptr<Op> gather_by_rows(const Constant& table, std::size_t indices) {
  const bool has_rows = table.has_rows() && dtype_bits(table.dtype()) >= 8;
  return has_rows ? std::make_unique<GatherByRows>(table, indices) : nullptr;
}

std::unique_ptr<Op> gather_by_rows(const PackedMatrix& table) {
  if (table.format.block_rows() > 1) return nullptr;
  const auto follows_rows = [rows = table.rows](const std::optional<Constant>& part) {
    return part && part->shape()[0] == rows;  // the other parts serve the whole table
  };
  const auto is_whole = [&](const std::optional<Constant>& part) {
    return follows_rows(part) && !part->has_rows();
  };
  if (is_whole(table.parts[kPackedCodes]) || is_whole(table.parts[kPackedScales])) return nullptr;
  PackedMatrix source = table;
  for (std::optional<Constant>& part : source.parts) {
    if (part && (is_whole(part) || !follows_rows(part)))
      part = part->load();  // at most a number for each row
  }
  const auto decode = [=](Index first, Index count) {
    PackedMatrix rows = source;
    rows.rows = count;
    for (std::optional<Constant>& part : rows.parts) {
      if (follows_rows(part)) part = part->load_rows(first, count);
    }
    return rows.decoded().load();
  };
  return gather_by_rows(Constant::by_rows({DType::f32, {table.rows, table.columns}}, decode), 0);
}

}  // namespace bitwright
