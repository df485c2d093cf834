#include "mori/queue/bnxt/library.h"

#include <string>

namespace mori::queue {

// rdma-core's provider uses some of these names for other structs and arguments. It has neither of
// the "mem_alloc" functions, so it is refused.
absl::StatusOr<BnxtLibrary> BnxtLibrary::Of(const verbs::Domain& domain) {
  std::string missing;
  const auto find = [&]<class Function>(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(domain.library.find_in_provider(*domain.context, name));
    if (function == nullptr && missing.empty()) missing = name;
  };
  BnxtLibrary table;
  find(table.prepare_pair, "bnxt_re_dv_qp_mem_alloc");
  find(table.prepare_completions, "bnxt_re_dv_cq_mem_alloc");
  find(table.register_pages, "bnxt_re_dv_umem_reg");
  find(table.deregister_pages, "bnxt_re_dv_umem_dereg");
  find(table.create_completions, "bnxt_re_dv_create_cq");
  find(table.destroy_completions, "bnxt_re_dv_destroy_cq");
  find(table.ask, "bnxt_re_dv_init_obj");
  find(table.measure_pair, "bnxt_re_dv_qp_get_mem_info");
  find(table.create_pair, "bnxt_re_dv_create_qp");
  find(table.modify_pair, "bnxt_re_dv_modify_qp");
  find(table.destroy_pair, "bnxt_re_dv_destroy_qp");
  find(table.find_doorbell, "bnxt_re_dv_get_default_db_region");
  if (missing.empty()) return table;
  return absl::UnimplementedError(
      absl::StrCat("kernels cannot drive ", domain.info.name, ": its provider has no ", missing,
                   "; install Broadcom's own libbnxt_re and driver, with direct verbs"));
}

}  // namespace mori::queue
