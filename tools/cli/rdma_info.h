// The part of `mori info` about RDMA.
#pragma once

#include <string>
#include <utility>
#include <vector>

namespace mori::cli {

// Each line's heading, which may be empty, and its text.
std::vector<std::pair<std::string, std::string>> DescribeRdma();
std::vector<std::pair<std::string, std::string>> DescribeLibfabric();

}  // namespace mori::cli
