// The worker of worker.h as one CPU thread: one lane, and a block of its own.
#pragma once

#include <cstdint>

#include "mori/kernels/cpu_lane.h"
#include "mori/kernels/cpu_rows.h"
#include "mori/kernels/worker.h"

namespace mori {

class CpuWorker {
 public:
  using Lane = CpuLane;
  static constexpr int64_t kCopyBytes = 256 << 10;

  // `streaming` is for a kernel that writes more than the cache would keep.
  CpuWorker(int block, int blocks, char* scratch, bool streaming,
            const CpuRows& rows = SupportedCpuRows().front())
      : rows_(rows), block_(block), blocks_(blocks), scratch_(scratch), streaming_(streaming) {}

  int block() const { return block_; }
  int blocks() const { return blocks_; }
  static int index() { return 0; }
  static int workers_per_block() { return 1; }
  char* scratch() const { return scratch_; }

  void Sync() {}
  void BlockSync() {}

  template <class Index, class Body>
  void ForEach(Index count, Body body) {
    for (Index i = 0; i < count; ++i) body(i);
  }

  template <class Index, class Body>
  bool All(Index count, Body body) {
    for (Index i = 0; i < count; ++i) {
      if (!body(i)) return false;
    }
    return true;
  }

  template <class Item, class Body>
  int Select(int count, Item* list, Body body) {
    int selected = 0;
    for (int i = 0; i < count; ++i) {
      if (const Item item = body(i)) list[selected++] = item;
    }
    return selected;
  }

  template <class Size, class Body>
  int32_t Scan(int count, Size size, Body body) {
    int32_t sum = 0;
    for (int i = 0; i < count; ++i) {
      const int32_t own = size(i);
      body(i, sum);
      sum = AddSizes(sum, own);
    }
    return sum;
  }

  void CopyToMany(void* const* to, int count, const void* from, int64_t bytes) {
    rows_.copy_to_many(to, count, from, bytes, streaming_);
  }

  void CopyToMany(void* const* to, int count, const void* from, Range bytes) {
    for (int i = 0; i < count; ++i) {
      void* part = static_cast<char*>(to[i]) + bytes.begin;
      CopyToMany(&part, 1, static_cast<const char*>(from) + bytes.begin, bytes.size());
    }
  }

  void Reduce(Reduction reduction, RowLists rows, Range bytes) {
    rows_.reduce(reduction, rows, bytes);
  }

  void Convert(DType to_dtype, void* to, DType from_dtype, const void* from, int64_t count) {
    rows_.convert(to_dtype, to, from_dtype, from, count);
  }

  void SumFromMany(DType dtype, void* to, const void* const* from, int count, int64_t bytes) {
    rows_.sum_from_many(dtype, to, from, count, bytes, streaming_);
  }

  void SumFromMany(DType dtype, void* to, const WeightedRow* from, int count, int64_t bytes) {
    rows_.sum_weighted(dtype, to, from, count, bytes, streaming_);
  }

  void QuantizeToMany(Quantizer quantizer, const QuantizedRow* to, int count, const void* from,
                      int values) {
    rows_.quantize_to_many(quantizer, to, count, from, values, streaming_);
  }

  template <class Index, class Body>
  void BlockForEach(Index count, Body body) {
    ForEach(count, body);
  }

  template <class Index, class Body>
  bool BlockAll(Index count, Body body) {
    return All(count, body);
  }

 private:
  const CpuRows& rows_;
  int block_;
  int blocks_;
  char* scratch_;
  bool streaming_;
};

}  // namespace mori
