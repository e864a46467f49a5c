#include "graph/constant.h"

#include <algorithm>
#include <mutex>

#include "base/error.h"

namespace bitwright {
namespace {

// Results this small are kept, so that long chains of shape arithmetic are evaluated once.
constexpr std::size_t kKeptBytes = 1024;
// A band of a matrix's columns costs a read for each row, so there are few.
constexpr Index kMostBands = 8;
constexpr Index kLeastBandElements = 1 << 19;  // a huge page of floats, which costs far less than small ones

TensorType with_size(TensorType type, Index axis, Index size) {
  type.shape.at(axis) = size;
  return type;
}

Tensor with_declared_type(Tensor tensor, const TensorType& type) {
  if (type_of(tensor) != type)
    fail("a constant declared as {} came out as {}", to_string(type), to_string(type_of(tensor)));
  return tensor;
}

void require_range(const TensorType& type, Index axis, Index first, Index count) {
  if (axis >= rank_of(type.shape) || first < 0 || count < 0 || count > type.shape[axis] - first)
    fail("{} has no {} entries from {} on along axis {}", to_string(type), count, first, axis);
}

std::size_t row_bytes(const TensorType& type) {
  const Index elements = element_count(type.shape, 1, rank_of(type.shape));
  if (elements * dtype_bits(type.dtype) % 8 != 0) fail("the rows of {} are not whole bytes", to_string(type));
  return byte_size(type.dtype, elements);
}

Index band_rows(const Shape& shape) {
  const Index bands = std::clamp<Index>(element_count(shape) / kLeastBandElements, 1, kMostBands);
  return round_up(ceil_div(shape.at(0), bands), Constant::kBandRows);
}

Tensor join_bands(const TensorType& type, const Constant::MakePart& make_rows) {
  const Index rows = type.shape.at(0);
  const Index step = band_rows(type.shape);
  if (step >= rows) return make_rows(0, rows);
  Tensor whole(type.dtype, type.shape);
  for (Index first = 0; first < rows; first += step) {
    const Index count = std::min(step, rows - first);
    const Tensor band = with_declared_type(make_rows(first, count), with_size(type, 0, count));
    std::copy_n(band.bytes(), band.byte_size(), whole.bytes() + first * row_bytes(type));
  }
  return whole;
}

}  // namespace

struct Constant::State {
  std::shared_ptr<const Tensor> whole_in_use() {
    const std::scoped_lock lock(mutex);
    return in_use.lock();
  }

  TensorType type;
  Recipe recipe;
  std::mutex mutex;
  std::weak_ptr<const Tensor> in_use;
  std::shared_ptr<const Tensor> kept;
};

Constant::Constant(Tensor tensor) : state_(std::make_shared<State>()) {
  state_->type = type_of(tensor);
  state_->in_use = state_->kept = std::make_shared<const Tensor>(std::move(tensor));
}

Constant::Constant(TensorType type, std::function<Tensor()> make) : state_(std::make_shared<State>()) {
  state_->type = std::move(type);
  state_->recipe.whole = std::move(make);
}

Constant Constant::from_recipe(TensorType type, Recipe recipe) {
  Constant constant(std::move(type), nullptr);
  constant.state_->recipe = std::move(recipe);
  return constant;
}

Constant Constant::by_rows(TensorType type, MakePart rows) {
  return from_recipe(std::move(type), {.rows = std::move(rows)});
}

const TensorType& Constant::type() const { return state_->type; }

Tensor Constant::load() const {
  const std::scoped_lock lock(state_->mutex);
  std::shared_ptr<const Tensor> tensor = state_->in_use.lock();
  if (!tensor) {
    const Recipe& recipe = state_->recipe;
    tensor = std::make_shared<const Tensor>(
        with_declared_type(recipe.whole ? recipe.whole() : join_bands(type(), recipe.rows), type()));
    state_->in_use = tensor;
    if (tensor->byte_size() <= kKeptBytes) state_->kept = tensor;
  }
  return {dtype(), shape(), tensor->bytes(), tensor};
}

bool Constant::has_rows() const {
  const bool is_in_memory = !state_->recipe.whole && !state_->recipe.rows;
  return state_->recipe.rows || (is_in_memory && !shape().empty() && dtype_bits(dtype()) >= 8);
}

bool Constant::has_columns() const { return static_cast<bool>(state_->recipe.columns); }

Tensor Constant::load_rows(Index first, Index count) const {
  require_range(type(), 0, first, count);
  if (count == shape()[0]) return load();
  const TensorType part = with_size(type(), 0, count);
  std::shared_ptr<const Tensor> whole = state_->whole_in_use();
  if (!whole && state_->recipe.rows) return with_declared_type(state_->recipe.rows(first, count), part);
  if (!whole) whole = std::make_shared<const Tensor>(load());
  return {dtype(), part.shape, whole->bytes() + first * row_bytes(type()), whole};
}

Tensor Constant::load_columns(Index first, Index count) const {
  require_range(type(), 1, first, count);
  if (count == shape()[1]) return load();
  const TensorType part = with_size(type(), 1, count);
  if (has_columns() && !state_->whole_in_use())
    return with_declared_type(state_->recipe.columns(first, count), part);
  const Tensor whole = load();
  Tensor result(dtype(), part.shape);
  const std::size_t stride = row_bytes(type());
  const std::size_t start = row_bytes(with_size(type(), 1, first));
  const std::size_t length = row_bytes(part);
  for (Index row = 0; row < shape()[0]; ++row)
    std::copy_n(whole.bytes() + row * stride + start, length, result.bytes() + row * length);
  return result;
}

void Constant::for_each_band(FunctionRef<void(Index, const Tensor&)> visit) const {
  if (!has_rows() || size() == 0) return visit(0, load());
  const Index rows = shape()[0];
  const Index step = band_rows(shape());
  for (Index first = 0; first < rows; first += step)
    visit(first, load_rows(first, std::min(step, rows - first)));
}

Constant Constant::reshaped(const Shape& shape) const {
  if (shape == this->shape()) return *this;
  const TensorType type{dtype(), shape};
  Recipe recipe{[source = *this, shape] { return source.load().reshaped(shape); }};
  if (has_rows() && !shape.empty() && shape[0] == this->shape()[0]) {
    recipe.rows = [source = *this, type](Index first, Index count) {
      return source.load_rows(first, count).reshaped(with_size(type, 0, count).shape);
    };
  }
  return from_recipe(type, std::move(recipe));
}

}  // namespace bitwright
