#include "mori/channel/opaque_dtype.h"

#include <algorithm>
#include <cstdint>

#include "absl/strings/str_cat.h"
#include "mori/base/dtype_name.h"
#include "mori/base/signature.h"

namespace mori {
namespace {

constexpr absl::string_view kCommonNames[] = {
    "bool",          "int8",           "int16",           "uint16",
    "uint32",        "uint64",         "complex32",       "complex64",
    "complex128",    "int4",           "uint4",           "float8_e3m4",
    "float8_e4m3",   "float8_e8m0fnu", "float8_e5m2fnuz", "float8_e4m3b11fnuz",
    "float6_e2m3fn", "float6_e3m2fn",  "float4_e2m1fn",   "float4_e2m1fn_x2"};
constexpr int kFirstHashed = kFirstOpaqueDType + 32;
static_assert(kFirstOpaqueDType + std::ssize(kCommonNames) <= kFirstHashed);

}  // namespace

DType OpaqueDType(absl::string_view name) {
  const auto* const common = std::ranges::find(kCommonNames, name);
  if (common != std::end(kCommonNames))
    return static_cast<DType>(kFirstOpaqueDType + (common - std::begin(kCommonNames)));
  uint64_t hash = 0;
  for (const char letter : name) hash = SignatureOf(hash, static_cast<uint8_t>(letter));
  return static_cast<DType>(kFirstHashed + hash % (UINT8_MAX + 1 - kFirstHashed));
}

std::string MovedDTypeName(DType dtype) {
  if (!IsOpaque(dtype)) return DTypeName(dtype);
  const int index = static_cast<int>(dtype) - kFirstOpaqueDType;
  if (index < std::ssize(kCommonNames)) return absl::StrCat("bytes of ", kCommonNames[index]);
  return absl::StrCat("bytes of opaque dtype ", static_cast<int>(dtype));
}

}  // namespace mori
