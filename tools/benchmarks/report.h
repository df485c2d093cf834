// A benchmark's results, as a table or as one JSON object a line.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace mori::bench {

struct Measurement {
  std::string op;
  int64_t bytes = 0;  // read and written by all ranks together
  double median_us = 0;
  double floor_us = 0;
  // A report leaves out the fields below if they are zero or empty.
  double peer_us = 0;
  int64_t message_bytes = 0;
  int steps = 0;
  std::string algorithm;
};

struct Report {
  std::string device;
  std::string hardware;
  int ranks = 0;
  int nodes = 1;
  std::string peer;
  std::vector<std::pair<std::string, int64_t>> numbers;  // the shape and the settings
  std::vector<std::pair<std::string, std::string>> words;
  std::vector<Measurement> measurements;
};

std::string AsTable(const Report& report);
std::string AsJson(const Report& report);

}  // namespace mori::bench
