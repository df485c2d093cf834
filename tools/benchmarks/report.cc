#include "tools/benchmarks/report.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace mori::bench {
namespace {

std::string JsonString(const std::string& text) {
  std::string quoted = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\' || static_cast<unsigned char>(c) < ' ') {
      absl::StrAppendFormat(&quoted, "\\u%04x", c);
    } else {
      quoted.push_back(c);
    }
  }
  return quoted + '"';
}

}  // namespace

std::string AsTable(const Report& report) {
  std::string text = absl::StrCat(report.device, " (", report.hardware, "), ranks ", report.ranks);
  for (const auto& [name, value] : report.numbers) absl::StrAppend(&text, ", ", name, " ", value);
  for (const auto& [name, value] : report.words) absl::StrAppend(&text, ", ", name, " ", value);
  absl::StrAppendFormat(&text, "\nResults checked.\n%-18s %10s %11s %11s %9s %8s\n", "op", "MB",
                        "median us", "floor us", "x floor", "GB/s");
  for (const Measurement& m : report.measurements) {
    const auto bytes = static_cast<double>(m.bytes);
    absl::StrAppendFormat(&text, "%-18s %10.2f %11.1f %11.1f %9.2f %8.1f\n", m.op, bytes / 1e6,
                          m.median_us, m.floor_us, m.median_us / m.floor_us,
                          bytes / m.median_us / 1e3);
  }
  return text;
}

std::string AsJson(const Report& report) {
  std::string text;
  for (const Measurement& m : report.measurements) {
    absl::StrAppendFormat(
        &text,
        R"({"op": %s, "device": %s, "ranks": %d, "bytes": %d, "median_us": %.3f, "floor_us": %.3f, "hardware": %s)",
        JsonString(m.op), JsonString(report.device), report.ranks, m.bytes, m.median_us, m.floor_us,
        JsonString(report.hardware));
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
