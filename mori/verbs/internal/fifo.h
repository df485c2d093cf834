// A queue that allocates only when it holds more than it ever has.
#pragma once

#include <algorithm>
#include <bit>
#include <vector>

namespace mori::verbs {

template <class T>
class Fifo {
 public:
  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T& operator[](size_t index) { return slots_[(first_ + index) & mask_]; }
  const T& operator[](size_t index) const { return slots_[(first_ + index) & mask_]; }

  void Reserve(size_t count) {
    if (count <= slots_.size()) return;
    std::rotate(slots_.begin(), slots_.begin() + first_, slots_.end());
    first_ = 0;
    slots_.resize(std::bit_ceil(count));
    mask_ = slots_.size() - 1;
  }

  // Adds a slot at the end. It still has the value that it last held.
  T& Append() {
    if (size_ == slots_.size()) [[unlikely]]
      Reserve(size_ + 1);
    return (*this)[size_++];
  }
  // Removes the first `count` values, and leaves them undestroyed in their slots.
  void Drop(size_t count) {
    first_ = (first_ + count) & mask_;
    size_ -= count;
  }

  void Push(T value) { Append() = std::move(value); }
  T Pop() {
    T value = std::move((*this)[0]);
    Drop(1);
    return value;
  }

 private:
  std::vector<T> slots_;
  size_t mask_ = 0;
  size_t first_ = 0;
  size_t size_ = 0;
};

}  // namespace mori::verbs
