// A decoder's keys or values, which gain a few tokens in each run and are not copied when they do.
//
// They lie in a room that has space for more tokens after those of each head:
//
//     head 0 | t0 t1 t2 t3 . . . . |   head 1 | t0 t1 t2 t3 . . . . |
//
// A cache is a view of a room's first tokens. Tokens are written once and never changed, so a past and its
// present share them. Only the longest view of a room can grow in place, and only once; any other moves to a
// new room.
#pragma once

#include <atomic>
#include <mutex>

#include "base/shape.h"

namespace bitwright::detail {

class CacheView {
 public:
  struct Room;

  CacheView(std::shared_ptr<Room> room, Index tokens) : room_(std::move(room)), tokens_(tokens) {}

  /// Whether a run returned the tensor. If a run is given it in turn, text is being generated.
  static bool is_result(const Tensor& tensor) { return tensor.is_result_ || tensor.cache_; }

  /// `past` and then `added` along `axis`. They have the same type of whole bytes, and the same other sizes.
  static Tensor append(const Tensor& past, const Tensor& added, Index axis);

  /// The tensor's view, or null if it has none or has been copied into dense order.
  static const CacheView* of(const Tensor& tensor);

  const std::byte* data() const;
  Shape strides(const Tensor& tensor) const;
  /// Makes the copy, the first time. Its owner may write to it, so from then on it stands for the tensor.
  std::byte* dense();

 private:
  std::shared_ptr<Room> room_;
  Index tokens_;
  std::once_flag copying_;
  std::shared_ptr<std::byte> dense_;
  std::atomic<bool> is_copied_ = false;
};

}  // namespace bitwright::detail
