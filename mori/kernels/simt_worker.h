// The worker of worker.h on lanes that run together. `LaneType` supplies the instructions: those
// that worker.h lists, and
//
//   Id(), IdInBlock(), BlockLanes(), Block(), Blocks(), Scratch()
//   Ballot(b), Sync()          among the worker's lanes
//   Swap(v, apart)             the v of the lane whose number is this one's XOR `apart`
//   BlockSync(), BlockAnd(b)   among the block's lanes; both are barriers
//   ReadOnce(p), Write(p, v)   global memory, for a Vector, a uint32_t or a uint8_t
//
// and for the scopes of scope.h, whose blocks can have any shape,
//
//   FlatId(), FlatLanes()      this lane's number in its block, and how many lanes the block has
//   Shuffle(v, id)             the v of the worker's lane `id`
#pragma once

#include <cstdint>

#include "mori/kernels/scope_ops.h"
#include "mori/kernels/simt_quantize.h"
#include "mori/kernels/simt_reduce.h"
#include "mori/kernels/simt_rows.h"
#include "mori/kernels/worker.h"

namespace mori {

template <class LaneType>
class SimtWorker {
 public:
  using Lane = LaneType;
  // What a worker has in flight in one step of a copy.
  static constexpr int64_t kCopyBytes = int64_t{8} * Lane::kWidth * sizeof(Vector);

  MORI_DEVICE int block() const { return Lane::Block(); }
  MORI_DEVICE int blocks() const { return Lane::Blocks(); }
  MORI_DEVICE int index() const { return Lane::IdInBlock() / unsigned{Lane::kWidth}; }
  MORI_DEVICE int workers_per_block() const { return Lane::BlockLanes() / unsigned{Lane::kWidth}; }
  MORI_DEVICE char* scratch() const { return Lane::Scratch(); }

  MORI_DEVICE void Sync() { Lane::Sync(); }
  MORI_DEVICE void BlockSync() { Lane::BlockSync(); }

  template <class Index, class Body>
  MORI_DEVICE void ForEach(Index count, Body body) {
    MORI_NO_UNROLL
    for (Index i = Lane::Id(); i < count; i += Lane::kWidth) body(i);
    Lane::Sync();
  }

  template <class Index, class Body>
  MORI_DEVICE bool All(Index count, Body body) {
    bool all = true;
    ForEach(count, [&](Index i) { all = all && body(i); });
    return Lane::Ballot(!all) == 0;
  }

  template <class Item, class Body>
  MORI_DEVICE int Select(int count, Item* list, Body body) {
    int selected = 0;
    MORI_NO_UNROLL
    for (int first = 0; first < count; first += Lane::kWidth) {
      const Item item = first + Lane::Id() < count ? body(first + Lane::Id()) : Item{};
      const uint64_t chosen = Lane::Ballot(static_cast<bool>(item));
      const uint64_t before = chosen & ((uint64_t{1} << Lane::Id()) - 1);
      if (item) list[selected + PopCount(before)] = item;
      selected += PopCount(chosen);
    }
    Lane::Sync();
    return selected;
  }

  template <class Size, class Body>
  MORI_DEVICE int32_t Scan(int count, Size size, Body body) {
    int32_t done = 0;
    MORI_NO_UNROLL
    for (int first = 0; first < count; first += Lane::kWidth) {
      const int i = first + Lane::Id();
      int32_t before = done;
      int32_t sum = i < count ? size(i) : 0;  // over ever larger groups of lanes
      MORI_UNROLL
      for (int apart = 1; apart < Lane::kWidth; apart *= 2) {
        const auto other = static_cast<int32_t>(Lane::Swap(sum, apart));
        if ((Lane::Id() & apart) != 0) before = AddSizes(before, other);
        sum = AddSizes(sum, other);
      }
      if (i < count) body(i, before);
      done = AddSizes(done, sum);
    }
    Lane::Sync();
    return done;
  }

  MORI_DEVICE void CopyToMany(void* const* to, int count, const void* from, int64_t bytes) {
    if (count > 0) SimtRows<Lane>::CopyToMany(to, count, from, 0, bytes);
    Lane::Sync();
  }

  MORI_DEVICE void CopyToMany(void* const* to, int count, const void* from, Range bytes) {
    if (count > 0) SimtRows<Lane>::CopyToMany(to, count, from, bytes.begin, bytes.end);
    Lane::Sync();
  }

  MORI_DEVICE void Reduce(Reduction reduction, RowLists rows, Range bytes) {
    WithReducibleType(reduction.dtype, [&](auto type) {
      SimtReducer<Lane, decltype(type)::kValue>::Reduce(reduction, rows, bytes);
    });
    Lane::Sync();
  }

  MORI_DEVICE void Convert(DType to_dtype, void* to, DType from_dtype, const void* from,
                           int64_t count) {
    WithHalfConversion(to_dtype, from_dtype, [&](auto to_type, auto from_type) {
      ScopeConvert<WarpOf<Lane>, decltype(to_type)::kValue, decltype(from_type)::kValue>(to, from,
                                                                                         count);
    });
  }

  MORI_DEVICE void QuantizeToMany(Quantizer quantizer, const QuantizedRow* to, int count,
                                  const void* from, int values) {
    if (count == 0) return;
    WithQuantizedType(quantizer.dtype, [&](auto type) {
      SimtQuantizer<Lane, decltype(type)::kValue>::ToMany(quantizer, to, count, from, values);
    });
    Lane::Sync();
  }

  template <class Row>
  MORI_DEVICE void SumFromMany(DType dtype, void* to, const Row* from, int count, int64_t bytes) {
    WithFloatType(dtype, [&](auto type) {
      SimtRows<Lane>::template SumFromMany<decltype(type)::kValue>(to, from, count, bytes);
    });
    Lane::Sync();
  }

  template <class Index, class Body>
  MORI_DEVICE void BlockForEach(Index count, Body body) {
    MORI_NO_UNROLL
    for (Index i = Lane::IdInBlock(); i < count; i += Lane::BlockLanes()) body(i);
    Lane::BlockSync();
  }

  template <class Index, class Body>
  MORI_DEVICE bool BlockAll(Index count, Body body) {
    bool all = true;
    MORI_NO_UNROLL
    for (Index i = Lane::IdInBlock(); all && i < count; i += Lane::BlockLanes()) all = body(i);
    return Lane::BlockAnd(all);
  }
};

}  // namespace mori
