#include "mori/ops/collectives/collective_types.h"

#include "absl/strings/str_replace.h"
#include "mori/base/keyword.h"
#include "mori/channel/call_text.h"

namespace mori {
namespace {

constexpr Keyword<AllReduceAlgorithm> kAlgorithms[] = {
    {kAlgorithmNames[0], AllReduceAlgorithm::kAuto},
    {kAlgorithmNames[1], AllReduceAlgorithm::kOneShot},
    {kAlgorithmNames[2], AllReduceAlgorithm::kTwoShot},
    {kAlgorithmNames[3], AllReduceAlgorithm::kRing},
    {kAlgorithmNames[4], AllReduceAlgorithm::kRecursiveDoubling},
};

}  // namespace

std::string AlgorithmName(AllReduceAlgorithm algorithm) {
  for (const auto& [name, value] : kAlgorithms) {
    if (value == algorithm) return std::string(name);
  }
  return absl::StrCat(static_cast<int>(algorithm));
}

absl::StatusOr<AllReduceAlgorithm> ParseAlgorithm(absl::string_view text) {
  return ParseKeyword<AllReduceAlgorithm>("the algorithm", absl::StrReplaceAll(text, {{"_", "-"}}),
                                          kAlgorithms);
}

}  // namespace mori
