#include "bindings/python/native/module.h"

#include "bindings/python/native/kept_views.h"
#include "bindings/python/native/memory.h"

namespace mori::python {
namespace {

void DefineModule(nb::module_& module) {
  // A program may end with objects open.
  nb::set_leak_warnings(false);
  module.def("version", mori_version);
  module.def("parse_dtype", [](const char* name) {
    mori_dtype dtype = 0;
    Check(mori_dtype_parse(name, &dtype));
    return dtype;
  });
  module.def("dtype_name", [](mori_dtype dtype) {
    const char* name = nullptr;
    Check(mori_dtype_name(dtype, &name));
    return name;
  });
  module.def("device_count", [](mori_device_kind kind) {
    int32_t count = 0;
    Run([&] { return mori_device_count(kind, &count); });
    return count;
  });
  module.def("job_info", [] {
    mori_job_info job{.struct_size = sizeof(job)};
    Check(mori_get_job_info(&job));
    return nb::make_tuple(job.rank, job.size, job.local_rank, job.timeout_ms);
  });
  module.def("unique_id", [] {
    char id[MORI_UNIQUE_ID_BYTES];
    Run([&] { return mori_unique_id(id, sizeof(id)); });
    return nb::str(id);
  });
  module.attr("UNIQUE_ID_BYTES") = MORI_UNIQUE_ID_BYTES;
  DefineLog(module);
  DefineMemory(module);
  DefineKeptViews(module);
  DefineCommunicator(module);
  DefineCollectives(module);
  DefineMoe(module);
  DefineShmem(module);
  DefineRdma(module);
  DefineAgent(module);
  DefineTransfers(module);
  DefineQueues(module);
}

}  // namespace
}  // namespace mori::python

NB_MODULE(_core, module) { mori::python::DefineModule(module); }
