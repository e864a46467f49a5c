#include "base/kv_cache.h"

#include <algorithm>

#include "base/memory.h"

namespace bitwright {
namespace detail {
namespace {

// A room is this much larger than what first goes into it, so moves add up to three copies of each token.
Index room_for(Index tokens) { return tokens + tokens / 2 + 64; }

void copy_heads(const std::byte* from, Index from_stride, std::byte* to, Index to_stride, Index heads,
                Index bytes) {
  for (Index head = 0; head < heads; ++head)
    std::copy_n(from + head * from_stride, bytes, to + head * to_stride);
}

}  // namespace

// Every axis before that of the tokens counts as heads.
struct CacheView::Room {
  Room(const Tensor& like, Index token_axis, Index tokens)
      : axis(token_axis),
        heads(element_count(like.shape(), 0, axis)),
        token_bytes(static_cast<Index>(
            byte_size(like.dtype(), element_count(like.shape(), axis + 1, rank_of(like.shape()))))),
        capacity(room_for(tokens)),
        memory(allocate(element_count(Shape{heads, capacity, token_bytes}))),
        filled(tokens) {}

  Index head_bytes() const { return capacity * token_bytes; }

  // Threads may try at once, and one succeeds.
  bool claim(Index from, Index to) { return to <= capacity && filled.compare_exchange_strong(from, to); }

  void write(const Tensor& source, Index first) const {
    const Index bytes = source.shape()[axis] * token_bytes;
    const CacheView* const view = of(source);
    const bool in_place = view != nullptr && view->room_->axis == axis;
    copy_heads(in_place ? view->data() : source.bytes(), in_place ? view->room_->head_bytes() : bytes,
               memory.get() + first * token_bytes, head_bytes(), heads, bytes);
  }

  Index axis;
  Index heads;
  Index token_bytes;
  Index capacity;
  std::shared_ptr<std::byte> memory;
  std::atomic<Index> filled;
};

Tensor CacheView::append(const Tensor& past, const Tensor& added, Index axis) {
  Shape shape = past.shape();
  const Index old_tokens = shape[axis];
  const Index tokens = shape[axis] += added.shape()[axis];
  const CacheView* const view = of(past);
  std::shared_ptr<Room> room;
  if (view != nullptr && view->room_->axis == axis && view->room_->claim(old_tokens, tokens)) {
    room = view->room_;
  } else {
    room = std::make_shared<Room>(past, axis, tokens);
    room->write(past, 0);
  }
  room->write(added, old_tokens);
  Tensor present(past.dtype(), std::move(shape), nullptr);
  present.cache_ = std::make_shared<CacheView>(std::move(room), tokens);
  return present;
}

const CacheView* CacheView::of(const Tensor& tensor) {
  return tensor.cache_ && !tensor.cache_->is_copied_ ? tensor.cache_.get() : nullptr;
}

const std::byte* CacheView::data() const { return room_->memory.get(); }

Shape CacheView::strides(const Tensor& tensor) const {
  Shape shape = tensor.shape();
  shape[room_->axis] = room_->capacity;
  return dense_strides(shape);
}

std::byte* CacheView::dense() {
  std::call_once(copying_, [this] {
    const Index bytes = tokens_ * room_->token_bytes;
    dense_ = allocate(room_->heads * bytes);
    copy_heads(data(), room_->head_bytes(), dense_.get(), bytes, room_->heads, bytes);
    is_copied_ = true;
  });
  return dense_.get();
}

bool is_cache_view(const Tensor& tensor) { return CacheView::of(tensor) != nullptr; }

const std::byte* elements_in_place(const Tensor& tensor) {
  const CacheView* const view = CacheView::of(tensor);
  return view != nullptr ? view->data() : tensor.bytes();
}

Shape strides_in_place(const Tensor& tensor) {
  const CacheView* const view = CacheView::of(tensor);
  return view != nullptr ? view->strides(tensor) : dense_strides(tensor.shape());
}

}  // namespace detail

std::byte* Tensor::dense_cache() const { return cache_->dense(); }

}  // namespace bitwright
