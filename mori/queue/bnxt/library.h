// The direct verbs of Broadcom's own libbnxt_re, which has no header that distributions install.
//
// The library's versions add fields at the ends of structs. So each struct here ends in spare
// zeros, for the library to read or to overwrite.
#pragma once

#include <cstdint>

#include "mori/verbs/internal/domain.h"

namespace mori::queue {

struct BnxtLibrary {
  using Spare = uint64_t[16];

  // bnxt_re_dv_umem_reg_attr
  struct Pages {
    void* data = nullptr;
    size_t bytes = 0;
    uint32_t access = 0;
    Spare spare{};
  };

  // bnxt_re_dv_cq_attr
  struct CompletionSizes {
    uint32_t entries = 0;
    uint32_t entry_bytes = 0;
    Spare spare{};
  };

  // bnxt_re_dv_cq_init_attr
  struct CompletionShape {
    uint64_t prepared = 0;
    void* pages = nullptr;
    uint64_t offset = 0;
    uint32_t entries = 0;
    Spare spare{};
  };

  // bnxt_re_dv_cq
  struct CompletionFacts {
    uint32_t number = 0;
    Spare spare{};
  };

  // bnxt_re_dv_obj
  static constexpr uint64_t kAboutCompletions = 2;
  struct Question {
    void* about_pair[2] = {};
    ibv_cq* completions = nullptr;
    CompletionFacts* answer = nullptr;
    Spare spare{};
  };

  // bnxt_re_dv_qp_mem_info. A slot is 16 bytes.
  struct PairSizes {
    uint64_t prepared = 0;
    uint64_t send_address = 0;
    uint32_t send_bytes = 0;  // with the table, which follows the slots
    uint32_t send_slots = 0;
    uint32_t send_stride = 0;
    uint32_t table_stride = 0;
    uint32_t table_entries = 0;
    uint64_t receive_address = 0;
    uint32_t receive_bytes = 0;
    uint32_t receive_slots = 0;
    uint32_t receive_stride = 0;
    Spare spare{};
  };

  // bnxt_re_dv_qp_init_attr
  struct PairShape {
    ibv_qp_type type = IBV_QPT_RC;
    ibv_qp_cap capacity{};
    ibv_cq* send_completions = nullptr;
    ibv_cq* receive_completions = nullptr;
    ibv_srq* shared_receives = nullptr;
    uint64_t prepared = 0;
    void* doorbell = nullptr;  // null for the context's
    void* send_pages = nullptr;
    uint64_t send_offset = 0;
    uint32_t send_bytes = 0;
    uint32_t send_slots = 0;
    void* receive_pages = nullptr;
    uint64_t receive_offset = 0;
    uint32_t send_stride = 0;
    uint32_t table_stride = 0;
    uint32_t table_entries = 0;
    uint32_t receive_bytes = 0;
    uint32_t receive_slots = 0;
    uint32_t receive_stride = 0;
    Spare spare{};
  };

  // bnxt_re_dv_db_region_attr
  struct DoorbellRegion {
    uint32_t handle = 0;
    uint32_t index = 0;
    uint64_t bus_address = 0;
    uint64_t* doorbell = nullptr;
    Spare spare{};
  };

  // Finds the functions in the provider that runs `domain`, or says which one it lacks.
  static absl::StatusOr<BnxtLibrary> Of(const verbs::Domain& domain);

  void* (*register_pages)(ibv_context*, Pages*) = nullptr;
  int (*deregister_pages)(void*) = nullptr;
  // Once anything in the process has used a "prepare", the library needs its result for every
  // "create". Only the "create" frees that result.
  void* (*prepare_completions)(ibv_context*, int entries, CompletionSizes*) = nullptr;
  ibv_cq* (*create_completions)(ibv_context*, CompletionShape*) = nullptr;
  int (*destroy_completions)(ibv_cq*) = nullptr;
  int (*ask)(Question*, uint64_t about) = nullptr;
  int (*measure_pair)(ibv_pd*, ibv_qp_init_attr*, PairSizes*) = nullptr;
  int (*prepare_pair)(ibv_pd*, ibv_qp_init_attr*, PairSizes*) = nullptr;
  ibv_qp* (*create_pair)(ibv_pd*, PairShape*) = nullptr;
  int (*modify_pair)(ibv_qp*, ibv_qp_attr*, int mask, uint32_t extra, uint32_t value) = nullptr;
  int (*destroy_pair)(ibv_qp*) = nullptr;
  int (*find_doorbell)(ibv_context*, DoorbellRegion*) = nullptr;
};

}  // namespace mori::queue
