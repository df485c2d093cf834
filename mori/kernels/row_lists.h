// The entries of the lists that a worker sums from and quantizes to. See worker.h.
#pragma once

#include "mori/base/portable.h"

namespace mori {

struct WeightedRow {
  const void* data = nullptr;
  float weight = 0;

  MORI_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
};

struct QuantizedRow {
  void* data = nullptr;
  float* scales = nullptr;

  MORI_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
};

// DataOf() and WeightOf() let one loop serve lists of plain pointers and lists of these structs.
MORI_HOST_DEVICE const void* DataOf(const void* row) { return row; }
MORI_HOST_DEVICE const void* DataOf(const WeightedRow& row) { return row.data; }
MORI_HOST_DEVICE const void* DataOf(const QuantizedRow& row) { return row.data; }

struct NoWeight {
  friend MORI_HOST_DEVICE float operator*(float value, NoWeight /*one*/) { return value; }
};
MORI_HOST_DEVICE NoWeight WeightOf(const void* /*row*/) { return {}; }
// The weight is read anew at each use: a GPU has no registers left to keep the weights of eight
// rows.
MORI_HOST_DEVICE float WeightOf(const WeightedRow& row) {
  return *static_cast<const volatile float*>(&row.weight);
}

}  // namespace mori
