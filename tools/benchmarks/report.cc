#include "tools/benchmarks/report.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "mori/base/json.h"

namespace mori::bench {
namespace {

std::string LabelOf(const Measurement& m) {
  if (m.message_bytes == 0) return m.op;
  int64_t size = m.message_bytes;
  int unit = 0;
  constexpr const char* kUnits[] = {"B", "KiB", "MiB", "GiB"};
  for (; size % 1024 == 0 && unit < 3; ++unit) size /= 1024;
  return absl::StrCat(m.op, " ", size, " ", kUnits[unit]);
}

int64_t MeanPutBytes(const NetworkFigures& n) { return n.puts == 0 ? 0 : n.put_bytes / n.puts; }

double WireOverLeast(const NetworkFigures& n) {
  return static_cast<double>(n.wire_bytes) / static_cast<double>(n.least_bytes);
}

std::string NetworkTable(const Report& report, int width) {
  std::string text;
  for (const Measurement& m : report.measurements) {
    if (!m.network) continue;
    const NetworkFigures& n = *m.network;
    if (text.empty()) {
      text = absl::StrFormat(
          "Across nodes. R, a signalled put's round trip, is %.2f us.\n"
          "%-*s %10s %6s %10s %11s %9s %11s %10s\n",
          n.round_trip_us, width, "op", "flags/peer", "peers", "mean put", "wire/least", "x R",
          "sockets us", "x sockets");
    }
    absl::StrAppendFormat(&text, "%-*s %10d %6d %10d %11s %9.2f %11.2f %10.2f%s%s\n", width,
                          LabelOf(m), n.flag_words_to_a_peer, n.peers, MeanPutBytes(n),
                          n.least_bytes == 0 ? "" : absl::StrFormat("%.4f", WireOverLeast(n)),
                          m.median_us / n.round_trip_us, n.sockets_us, m.median_us / n.sockets_us,
                          m.algorithm.empty() ? "" : "  ", m.algorithm);
  }
  return text;
}

std::string NetworkJson(const NetworkFigures& n) {
  std::string text = absl::StrFormat(
      R"(, "flag_words_to_a_peer": %d, "peers": %d, "puts": %d, "mean_put_bytes": %d, "gets": %d)"
      R"(, "quiets": %d, "wire_bytes": %d, "least_wire_bytes": %d)",
      n.flag_words_to_a_peer, n.peers, n.puts, MeanPutBytes(n), n.gets, n.quiets, n.wire_bytes,
      n.least_bytes);
  if (n.least_bytes > 0)
    absl::StrAppendFormat(&text, R"(, "wire_over_least": %.4f)", WireOverLeast(n));
  absl::StrAppendFormat(&text, R"(, "round_trip_us": %.3f, "sockets_us": %.3f)", n.round_trip_us,
                        n.sockets_us);
  return text;
}

}  // namespace

std::string AsTable(const Report& report) {
  std::string text = absl::StrCat(report.device, " (", report.hardware, "), ranks ", report.ranks);
  if (report.nodes > 1) absl::StrAppend(&text, ", nodes ", report.nodes);
  for (const auto& [name, value] : report.numbers) absl::StrAppend(&text, ", ", name, " ", value);
  for (const auto& [name, value] : report.words) absl::StrAppend(&text, ", ", name, " ", value);
  if (!report.peer.empty()) absl::StrAppend(&text, ", peer ", report.peer);
  int width = 18;
  for (const Measurement& m : report.measurements)
    width = std::max(width, static_cast<int>(LabelOf(m).size()));
  absl::StrAppendFormat(&text, "\nResults checked.\n%-*s %10s %11s %11s %9s %8s%s\n", width, "op",
                        "MB", "median us", "floor us", "x floor", "GB/s",
                        report.peer.empty() ? "" : "     peer us  speed-up");
  for (const Measurement& m : report.measurements) {
    const auto bytes = static_cast<double>(m.bytes);
    absl::StrAppendFormat(&text, "%-*s %10.2f %11.2f %11.2f %9.2f %8.1f", width, LabelOf(m),
                          bytes / 1e6, m.median_us, m.floor_us, m.median_us / m.floor_us,
                          bytes / m.median_us / 1e3);
    if (m.peer_us > 0)
      absl::StrAppendFormat(&text, " %11.2f %9.2f", m.peer_us, m.peer_us / m.median_us);
    absl::StrAppend(&text, m.algorithm.empty() ? "" : "  ", m.algorithm, "\n");
  }
  return text + NetworkTable(report, width);
}

std::string AsJson(const Report& report) {
  std::string text;
  for (const Measurement& m : report.measurements) {
    absl::StrAppendFormat(
        &text,
        R"({"op": %s, "device": %s, "ranks": %d, "bytes": %d, "median_us": %.3f, "floor_us": %.3f, "hardware": %s)",
        JsonString(m.op), JsonString(report.device), report.ranks, m.bytes, m.median_us, m.floor_us,
        JsonString(report.hardware));
    if (report.nodes > 1) absl::StrAppend(&text, R"(, "nodes": )", report.nodes);
    if (m.peer_us > 0)
      absl::StrAppendFormat(&text, R"(, "peer": %s, "peer_us": %.3f)", JsonString(report.peer),
                            m.peer_us);
    if (m.message_bytes > 0) absl::StrAppend(&text, R"(, "message_bytes": )", m.message_bytes);
    if (m.steps > 0) absl::StrAppend(&text, R"(, "steps": )", m.steps);
    if (!m.algorithm.empty()) absl::StrAppend(&text, R"(, "algorithm": )", JsonString(m.algorithm));
    if (m.network) text += NetworkJson(*m.network);
    for (const auto& [name, value] : report.numbers)
      absl::StrAppend(&text, ", ", JsonString(name), ": ", value);
    for (const auto& [name, value] : report.words) {
      absl::StrAppend(&text, ", ", JsonString(name), ": ", JsonString(value));
    }
    text += "}\n";
  }
  return text;
}

}  // namespace mori::bench
