// The parts of the module mori._core. Its stub, _core.pyi, names the arguments.
#pragma once

#include "bindings/python/native/boundary.h"

namespace mori::python {

inline nb::tuple TupleOf(const mori_counters& counters) {
  return nb::make_tuple(counters.operations, counters.bytes, counters.network_bytes,
                        counters.retries, counters.wait_ns);
}

void DefineAgent(nb::module_& module);
void DefineCommunicator(nb::module_& module);
void DefineCollectives(nb::module_& module);
void DefineLog(nb::module_& module);
void DefineMoe(nb::module_& module);
void DefineQueues(nb::module_& module);
void DefineRdma(nb::module_& module);
void DefineShmem(nb::module_& module);
void DefineTransfers(nb::module_& module);

}  // namespace mori::python
