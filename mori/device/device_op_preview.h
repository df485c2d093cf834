// What a kernel polls to learn of device ops: their count, and the last few in short. Each read of
// host memory takes a microsecond, and with a preview the read that finds an op also fetches it.
// Every word of an op carries the op's number, so the words need not be read at one instant.
#pragma once

#include <cstdint>

#include "mori/kernels/device_op.h"

namespace mori {

struct DeviceOpPreview {
  static constexpr int kOps = 4;
  static constexpr int kWords = 1 + 3 * kOps;

  // The host's side. The ring has the op already.
  template <class Lane>
  void Post(uint64_t number, const DeviceOp& op) {
    const bool copies = op.kind == DeviceOp::Kind::kCopy;
    const auto to = reinterpret_cast<uint64_t>(op.to);
    const auto from = reinterpret_cast<uint64_t>(op.other);
    const bool fits = op.kind != DeviceOp::Kind::kAtomic && (to | from) <= kData;
    const uint64_t tag = TagOf(fits ? number : number + 1);
    const uint64_t rest = (copies ? op.value : op.value >> kDataBits) |
                          uint64_t{op.word_bytes} << 32 | (op.expected & 1) << 40;
    uint64_t* const own = &words[IndexOf(number)];
    Lane::Store(&own[0], tag | (to & kData));
    Lane::Store(&own[1], tag | ((copies ? from : op.value) & kData));
    Lane::Store(&own[2], tag | (rest & kData));
    Lane::StoreRelease(&words[0], number + 1);
  }

  // The kernel's side, on its copy.
  MORI_HOST_DEVICE uint64_t posted() const { return words[0]; }
  MORI_HOST_DEVICE bool Has(uint64_t first, uint64_t count) const {
    bool has = count <= kOps;
    for (uint64_t number = first; has && number < first + count; ++number) {
      for (int i = 0; i < 3; ++i) has &= (words[IndexOf(number) + i] & ~kData) == TagOf(number);
    }
    return has;
  }
  MORI_HOST_DEVICE DeviceOp Get(uint64_t number) const {
    const uint64_t* const own = &words[IndexOf(number)];
    const auto word_bytes = static_cast<uint8_t>(own[2] >> 32);
    const uint64_t rest = static_cast<uint32_t>(own[2]);
    void* const to = reinterpret_cast<void*>(own[0] & kData);
    if (word_bytes == 0) return {to, reinterpret_cast<void*>(own[1] & kData), rest};
    return {.to = to,
            .value = (own[1] & kData) | rest << kDataBits,
            .expected = own[2] >> 40 & 1,
            .kind = DeviceOp::Kind::kStore,
            .word_bytes = word_bytes};
  }

  uint64_t words[kWords];

 private:
  static constexpr int kDataBits = 48;
  static constexpr uint64_t kData = (uint64_t{1} << kDataBits) - 1;

  static MORI_HOST_DEVICE uint64_t TagOf(uint64_t number) { return (number + 1) << kDataBits; }
  static MORI_HOST_DEVICE int IndexOf(uint64_t number) {
    return 1 + 3 * static_cast<int>(number % kOps);
  }
};

}  // namespace mori
