// The syntax of NCCL_IB_HCA and NCCL_SOCKET_IFNAME.
#pragma once

#include "absl/strings/string_view.h"

namespace mori {

// Whether `list` allows an interface, or a port of a device. Its entries, between commas, are
// prefixes of names, each with an optional `:port` and further fields that do not count here. A
// leading `^` leaves out what the list names, and a `=` after that makes its entries whole names. A
// list without entries allows all.
bool NcclListAllows(absl::string_view list, absl::string_view name, int port = 0);

}  // namespace mori
