// What every connection does, whatever its transport. A transport joins the suite with one line:
//
//   INSTANTIATE_TEST_SUITE_P(, Conformance, ValuesIn(WithAndWithoutGpu({{"name", Open}})),
//   CaseName);
#pragma once

#include "mori/net/tests/ends.h"

namespace mori::testing {

struct TransportCase {
  std::string name;
  // Gives the NICs of both ends. Without it, they have none.
  std::function<std::pair<net::Nics, net::Nics>()> open = {};
  SocketWrapper wrap = {};
  bool needs_both_loops = false;  // whether a passive end moves nothing without its loop
  bool on_gpu = false;
};

class Conformance : public ::testing::TestWithParam<TransportCase> {
 protected:
  void SetUp() override { Connect({}); }
  void Connect(net::ConnectionOptions options, net::Receives* receives = nullptr);
  static Device* gpu() { return GetParam().on_gpu ? PlayedGpu() : nullptr; }
  static bool has_nics() { return GetParam().open != nullptr; }

  std::unique_ptr<End> here_;
  std::unique_ptr<End> there_;
};

std::vector<TransportCase> WithAndWithoutGpu(std::vector<TransportCase> cases);
std::string CaseName(const ::testing::TestParamInfo<TransportCase>& info);
inline void PrintTo(const TransportCase& transport, std::ostream* out) { *out << transport.name; }

}  // namespace mori::testing
