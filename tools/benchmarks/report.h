// A benchmark's results, as a table or as one JSON object a line.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace mori::bench {

// What one call sends to other nodes, and the baselines of its time. mori/proxy/sent.h says what
// counts.
struct NetworkFigures {
  // These two are the most of any rank.
  int64_t flag_words_to_a_peer = 0;
  int64_t peers = 0;
  // These are of all ranks together.
  int64_t puts = 0;
  int64_t put_bytes = 0;
  int64_t gets = 0;
  int64_t quiets = 0;
  int64_t wire_bytes = 0;
  int64_t least_bytes = 0;  // the rows or the elements that have to cross

  double round_trip_us = 0;  // of a signalled put
  double sockets_us = 0;
};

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
  std::optional<NetworkFigures> network;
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
