// The firmware commands that make and connect an mlx5 queue pair through DEVX, which unlike the
// verbs takes rings that the host cannot touch.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "mori/verbs/internal/library.h"

namespace mori::queue::mlx5 {

using Command = std::vector<uint8_t>;

struct Answer {
  uint32_t syndrome() const;
  uint32_t number() const;  // of the queue that the command has made

  std::array<uint8_t, 16> bytes{};
};

// A ring starts its registered memory, and its doorbell record lies further on in that.
struct RingMemory {
  uint32_t id = 0;
  uint64_t record_offset = 0;
};

struct CompletionShape {
  RingMemory memory;
  uint32_t entries = 0;  // a power of two; each has 64 bytes
  uint32_t doorbell_page = 0;
  uint32_t event_queue = 0;
};

// The receives, of 16 bytes each, come first in the memory, and the sends follow at once.
struct PairShape {
  RingMemory memory;
  uint32_t receives = 0;  // a power of two, as `sends` is
  uint32_t sends = 0;
  uint32_t receive_completions = 0;
  uint32_t send_completions = 0;
  uint32_t protection_domain = 0;
  uint32_t doorbell_page = 0;
  // Which of the two timestamp formats a NIC takes depends on its firmware.
  bool default_timestamps = true;
};

Command CreateCompletions(const CompletionShape& shape);
Command CreatePair(const PairShape& shape);

// These do what ibv_modify_qp() does with `to`, for the pair that has `number`.
Command ToInit(uint32_t number, const ibv_qp_attr& to);
// `initial` is what ToInit() got. On Ethernet, `resolved` is the address vector of the path.
Command ToReadyToReceive(uint32_t number, const ibv_qp_attr& to, const ibv_qp_attr& initial,
                         const std::optional<mlx5_wqe_av>& resolved);
Command ToReadyToSend(uint32_t number, const ibv_qp_attr& to);
Command ToError(uint32_t number);

}  // namespace mori::queue::mlx5
