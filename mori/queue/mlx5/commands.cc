// A field's place and width are in bits, from the most significant bit of the command's first byte.
// The comments give the fields' names in Linux's mlx5_ifc.h.
#include "mori/queue/mlx5/commands.h"

#include <algorithm>
#include <bit>

namespace mori::queue::mlx5 {
namespace {

struct Field {
  int at;
  int bits;
};

constexpr int kLongCommandBits = 0x880;
constexpr int kShortCommandBits = 0x80;
constexpr int kMigrated = 3;  // the state of a pair that has no alternate path

// The fields of a completion queue's context, of a pair's, and of that one's primary path.
constexpr Field InCq(int at, int bits) { return {0x80 + at, bits}; }
constexpr Field InPair(int at, int bits) { return {0xc0 + at, bits}; }
constexpr Field InPath(int at, int bits) { return InPair(0xc0 + at, bits); }

class CommandWriter {
 public:
  explicit CommandWriter(uint16_t opcode, int bits = kLongCommandBits) : command_(bits / 8) {
    Set({0, 16}, opcode);
  }

  CommandWriter& Set(Field field, uint64_t value) {
    for (int bit = field.at + field.bits - 1; bit >= field.at; --bit, value >>= 1)
      command_[bit / 8] |= (value & 1) << (7 - bit % 8);
    return *this;
  }
  template <size_t kBytes>
  CommandWriter& Copy(Field field, const uint8_t (&bytes)[kBytes]) {
    std::copy_n(bytes, field.bits / 8, command_.begin() + field.at / 8);
    return *this;
  }
  CommandWriter& OfPair(uint32_t number) { return Set({0x48, 24}, number); }
  Command Take() { return std::move(command_); }

 private:
  Command command_;
};

uint32_t Log2(uint32_t value) { return std::bit_width(std::max(value, 1U)) - 1; }

uint32_t WordOf(const Answer& answer, int index) {
  const auto words = std::bit_cast<std::array<uint32_t, 4>>(answer.bytes);
  return be32toh(words[index]);
}

void SetPath(CommandWriter& writer, const ibv_ah_attr& path,
             const std::optional<mlx5_wqe_av>& resolved) {
  if (path.is_global != 0) {
    writer
        .Set(InPath(0x48, 8), path.grh.sgid_index)     // src_addr_index
        .Set(InPath(0x58, 8), path.grh.hop_limit)      // hop_limit
        .Set(InPath(0x64, 8), path.grh.traffic_class)  // tclass
        .Copy(InPath(0x80, 128), path.grh.dgid.raw);   // rgid_rip
  }
  if (!resolved) {
    writer
        .Set(InPath(0x28, 1), path.is_global)  // grh
        .Set(InPath(0x30, 16), path.dlid)      // rlid
        .Set(InPath(0x124, 4), path.sl);       // sl
    return;
  }
  writer
      .Set(InPath(0x121, 3), path.sl)            // eth_prio
      .Copy(InPath(0x130, 48), resolved->rmac);  // rmac_47_32, with rmac_31_0
  // For RoCE v2, and only then, the vector has a UDP source port in place of a LID.
  if (resolved->rlid == 0) return;
  writer
      .Set(InPath(0x10a, 6), path.grh.traffic_class >> 2)  // dscp
      .Set(InPath(0x110, 16), be16toh(resolved->rlid));    // udp_sport
}

}  // namespace

uint32_t Answer::syndrome() const { return WordOf(*this, 1); }
uint32_t Answer::number() const { return WordOf(*this, 2) & 0xffffff; }

Command CreateCompletions(const CompletionShape& shape) {
  return CommandWriter(0x400)
      .Set(InCq(0x6, 1), 1)                              // dbr_umem_valid
      .Set(InCq(0x20, 32), shape.memory.id)              // dbr_umem_id
      .Set(InCq(0x63, 5), Log2(shape.entries))           // log_cq_size
      .Set(InCq(0x68, 24), shape.doorbell_page)          // uar_page
      .Set(InCq(0xa0, 32), shape.event_queue)            // c_eqn_or_apu_element
      .Set(InCq(0x1c0, 64), shape.memory.record_offset)  // dbr_addr
      .Set({0x2c0, 32}, shape.memory.id)                 // cq_umem_id
      .Set({0x2e0, 1}, 1)                                // cq_umem_valid
      .Take();
}

// The zeros make a reliable pair with a receive ring of its own, which scatters nothing to
// completions.
Command CreatePair(const PairShape& shape) {
  return CommandWriter(0x500)
      .Set(InPair(0x13, 2), kMigrated)                         // pm_state
      .Set(InPair(0x28, 24), shape.protection_domain)          // pd
      .Set(InPair(0x49, 4), Log2(shape.receives))              // log_rq_size
      .Set(InPair(0x51, 4), Log2(shape.sends))                 // log_sq_size
      .Set(InPair(0x58, 2), shape.default_timestamps ? 1 : 0)  // ts_format
      .Set(InPair(0x68, 24), shape.doorbell_page)              // uar_page
      .Set(InPair(0x3e8, 24), shape.send_completions)          // cqn_snd
      .Set(InPair(0x4e8, 24), shape.receive_completions)       // cqn_rcv
      .Set(InPair(0x500, 64), shape.memory.record_offset)      // dbr_addr
      .Set(InPair(0x683, 1), 1)                                // dbr_umem_valid
      .Set(InPair(0x720, 32), shape.memory.id)                 // dbr_umem_id
      .Set({0x840, 32}, shape.memory.id)                       // wq_umem_id
      .Set({0x860, 1}, 1)                                      // wq_umem_valid
      .Take();
}

Command ToInit(uint32_t number, const ibv_qp_attr& to) {
  const auto allows = [&](unsigned access) { return (to.qp_access_flags & access) != 0 ? 1 : 0; };
  // Mode 1 is the atomics of the InfiniBand standard.
  return CommandWriter(0x502)
      .OfPair(number)
      .Set(InPair(0x13, 2), kMigrated)                          // pm_state
      .Set(InPath(0x10, 16), to.pkey_index)                     // pkey_index
      .Set(InPath(0x128, 8), to.port_num)                       // vhca_port_num
      .Set(InPair(0x48c, 4), allows(IBV_ACCESS_REMOTE_ATOMIC))  // atomic_mode
      .Set(InPair(0x490, 1), allows(IBV_ACCESS_REMOTE_READ))    // rre
      .Set(InPair(0x491, 1), allows(IBV_ACCESS_REMOTE_WRITE))   // rwe
      .Set(InPair(0x492, 1), allows(IBV_ACCESS_REMOTE_ATOMIC))  // rae
      .Take();
}

Command ToReadyToReceive(uint32_t number, const ibv_qp_attr& to, const ibv_qp_attr& initial,
                         const std::optional<mlx5_wqe_av>& resolved) {
  constexpr int kLogMessageBytes = 30;
  CommandWriter writer(0x503);
  SetPath(writer, to.ah_attr, resolved);
  return writer.OfPair(number)
      .Set(InPair(0x40, 3), to.path_mtu)                   // mtu
      .Set(InPair(0x43, 5), kLogMessageBytes)              // log_msg_max
      .Set(InPair(0xa8, 24), to.dest_qp_num)               // remote_qpn
      .Set(InPath(0x10, 16), initial.pkey_index)           // pkey_index
      .Set(InPath(0x128, 8), initial.port_num)             // vhca_port_num
      .Set(InPair(0x488, 3), Log2(to.max_dest_rd_atomic))  // log_rra_max
      .Set(InPair(0x4a3, 5), to.min_rnr_timer)             // min_rnr_nak
      .Set(InPair(0x4a8, 24), to.rq_psn)                   // next_rcv_psn
      .Take();
}

Command ToReadyToSend(uint32_t number, const ibv_qp_attr& to) {
  constexpr int kLogPacketsPerAck = 8;  // as Linux's driver has it
  return CommandWriter(0x504)
      .OfPair(number)
      .Set(InPath(0x40, 5), to.timeout)               // ack_timeout
      .Set(InPair(0x380, 4), kLogPacketsPerAck)       // log_ack_req_freq
      .Set(InPair(0x388, 3), Log2(to.max_rd_atomic))  // log_sra_max
      .Set(InPair(0x38d, 3), to.retry_cnt)            // retry_count
      .Set(InPair(0x390, 3), to.rnr_retry)            // rnr_retry
      .Set(InPair(0x3c8, 24), to.sq_psn)              // next_send_psn
      .Take();
}

Command ToError(uint32_t number) {
  return CommandWriter(0x507, kShortCommandBits).OfPair(number).Take();
}

}  // namespace mori::queue::mlx5
