// Moves a token to the rows that it gets. Each token is a few tasks: the pieces of its row, its
// scales and its labels.
#pragma once

#include <cstdint>

#include "mori/channel/access/peer_access.h"
#include "mori/ops/moe/dispatch/dispatch_args.h"

namespace mori::moe {

inline constexpr int kOtherDispatchTasks = 2;

// A row on a rank. A negative rank is nowhere.
struct RowAddress {
  int rank = -1;
  int32_t row = 0;
};

// Writes an expert id. A failed call clears the ids while others may still write them, which C++
// allows only to atomics.
template <Worker W>
MORI_DEVICE void WriteId(int32_t* to, int32_t id) {
  if constexpr (W::Lane::kWidth == 1) {
    W::Lane::Store(to, id);
  } else {
    W::Lane::Write(to, id);
  }
}

template <Worker W>
class TokenWriter {
 public:
  MORI_DEVICE TokenWriter(PeerAccess<W> access, const DispatchArgs& args, Features features)
      : access_(access), args_(args), slot_(args.slot), features_(features) {}

  // Does task `task` for `token`, which is received at address_of(hop) for each hop that makes a
  // row. `source_index` is its number among all tokens of its rank.
  template <class AddressOf>
  MORI_DEVICE void Deliver(const TokenBatch& batch, int token, int source_index, int task,
                           AddressOf address_of) {
    const auto address = [&](int k) {
      const Hop hop = batch.hops[token * slot_.top_k + k];
      return hop.makes_row() ? address_of(hop) : RowAddress{};
    };
    if (task <= args_.split.pieces)
      return Move(batch, token, task, slot_.areas.received, slot_.top_k, address);
    if (!features_.replay) Label(batch, token, source_index, address);
  }

  // Does task `task` for `token`, writing it to this rank's outbox.
  MORI_DEVICE void Post(const TokenBatch& batch, int token, int task) {
    const Areas& areas = slot_.areas;
    if (task <= args_.split.pieces) {
      return Move(batch, token, task, areas.outbox, 1,
                  [&](int) { return RowAddress{batch.rank, token}; });
    }
    worker().ForEach(slot_.top_k, [&](int k) {
      const int cell = token * slot_.top_k + k;
      const Hop hop = batch.hops[cell];
      if (!features_.replay) {
        const Labels labels = LabelsOf(batch, cell);
        slot_.Local<int32_t>(areas.outbox.expert_ids)[cell] = labels.id;
        slot_.Local<float>(areas.outbox.weights)[cell] = labels.weight;
      }
      slot_.Local<Hop>(areas.outbox_hops)[cell] = hop;
    });
  }

 private:
  struct Labels {
    int32_t id;
    float weight;
  };
  static MORI_DEVICE Labels LabelsOf(const TokenBatch& batch, int cell) {
    return {static_cast<int32_t>(Max<int64_t>(batch.ids[cell], -1)),
            batch.weights == nullptr ? 1.0F : batch.weights[cell]};
  }

  // The summed weights of the token's later slots that share the row of `cell`.
  MORI_DEVICE float RepeatedWeight(const TokenBatch& batch, int token, int cell) const {
    float sum = 0;
    MORI_NO_UNROLL
    for (int later = cell + 1; later < (token + 1) * slot_.top_k; ++later) {
      if (batch.hops[later].bin == batch.hops[cell].bin) sum += LabelsOf(batch, later).weight;
    }
    return sum;
  }

  MORI_DEVICE W& worker() const { return access_.worker(); }

  // Copies a piece of the token's row, or its scales, to address(i) for every i below `copies`.
  template <class AddressOf>
  MORI_DEVICE void Move(const TokenBatch& batch, int token, int task, const RowAreas& to,
                        int copies, AddressOf address) {
    const RowSplit& split = args_.split;
    const bool scales = task == split.pieces;
    if (features_.quantizes) {
      if (!scales)
        Quantize(batch.tokens + token * split.row_bytes, split.Piece(task), to, copies, address);
      return;
    }
    const int64_t width = scales ? args_.scales.row_bytes : split.row_bytes;
    const Range piece = scales ? Range{0, width} : split.Piece(task);
    if (piece.size() == 0) return;
    const char* from = (scales ? batch.scales : batch.tokens) + token * width + piece.begin;
    if (scales && features_.column_scales) return Scatter(from, to.scales, copies, address);
    const int64_t area = (scales ? to.scales : to.tokens) + piece.begin;
    const auto target = [&](int i) {
      const RowAddress at = address(i);
      return PeerAddress{at.rank, area + at.row * width};
    };
    access_.PutToMany(copies, target, from, piece.size(), ListOf<void*>(worker(), slot_));
  }

  template <class AddressOf>
  MORI_DEVICE void Quantize(const char* row, Range piece, const RowAreas& to, int copies,
                            AddressOf address) {
    const int64_t first = piece.begin / 2;
    const int64_t first_scale = to.scales + first / kScaleGroup * 4 * args_.scales.step();
    auto* list = ListOf<QuantizedRow>(worker(), slot_);
    const int count = worker().Select(copies, list, [&](int i) {
      const RowAddress at = address(i);
      if (at.rank < 0) return QuantizedRow{};
      return QuantizedRow{
          access_.PeerPointer({at.rank, to.tokens + at.row * args_.row_bytes + first}),
          access_.template PeerPointer<float>(
              {at.rank, first_scale + args_.scales.OffsetOf(at.row)})};
    });
    worker().QuantizeToMany(args_.quantizer, list, count, row + piece.begin,
                            static_cast<int>(piece.size() / 2));
  }

  // Writes one token's scales in column-major order, to address(i) for every i below `copies`.
  template <class AddressOf>
  MORI_DEVICE void Scatter(const char* from, int64_t area, int copies, AddressOf address) {
    auto* list = ListOf<uint32_t*>(worker(), slot_);
    const int count = worker().Select(copies, list, [&](int i) {
      const RowAddress at = address(i);
      return at.rank < 0 ? nullptr
                         : access_.template PeerPointer<uint32_t>(
                               {at.rank, area + args_.scales.OffsetOf(at.row)});
    });
    worker().ForEach(static_cast<int>(args_.scales.row_bytes / 4), [&](int word) {
      const uint32_t bits = reinterpret_cast<const uint32_t*>(from)[word];
      MORI_NO_UNROLL
      for (int i = 0; i < count; ++i)
        W::Lane::Write(list[i] + int64_t{word} * args_.scales.step(), bits);
    });
  }

  // Gives each of a token's rows its ids and weights, and says where it came from.
  template <class AddressOf>
  MORI_DEVICE void Label(const TokenBatch& batch, int token, int source_index, AddressOf address) {
    const Areas& areas = slot_.areas;
    const auto write = [&](RowAddress at, int column, int cell, Labels labels) {
      // A rank that has a replica must not also run a slot that went to another one.
      const bool shared = features_.placed && !features_.by_expert;
      if (shared && batch.hops[cell].bin != at.rank) labels.id = -1;
      if (features_.by_expert && slot_.bins.merges) [[unlikely]]
        labels.weight += RepeatedWeight(batch, token, cell);
      const int64_t offset = 4 * (int64_t{at.row} * slot_.labels.value() + column);
      const PeerAddress id{at.rank, areas.received.expert_ids + offset};
      WriteId<W>(access_.template PeerPointer<int32_t>(id), labels.id);
      access_.PutInLane({at.rank, areas.received.weights + offset}, labels.weight);
      if (column != 0) return;
      access_.PutInLane({at.rank, areas.source_ranks + int64_t{4} * at.row}, batch.rank);
      access_.PutInLane({at.rank, areas.source_indices + int64_t{4} * at.row}, source_index);
    };
    const int columns = slot_.labels.value();
    if constexpr (W::Lane::kWidth == 1) {
      // A single lane finds each row once, and skips the hops that make none.
      for (int k = 0; k < slot_.top_k; ++k) {
        const RowAddress at = address(k);
        for (int column = 0; at.rank >= 0 && column < columns; ++column) {
          const int cell = token * slot_.top_k + (features_.by_expert ? k : column);
          write(at, column, cell, LabelsOf(batch, cell));
        }
      }
    } else {
      worker().ForEach(slot_.top_k * columns, [&](int i) {
        const int column = i % slot_.labels;
        const int cell = token * slot_.top_k + (features_.by_expert ? i : column);
        const Labels labels = LabelsOf(batch, cell);
        const RowAddress at = address(i / slot_.labels);
        if (at.rank >= 0) write(at, column, cell, labels);
      });
    }
  }

  PeerAccess<W> access_;
  const DispatchArgs& args_;
  const Slot& slot_;
  Features features_;
};

}  // namespace mori::moe
