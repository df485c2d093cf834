// The names of element types, as NumPy and PyTorch spell them.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "mori/base/dtype.h"

namespace mori {

std::string DTypeName(DType dtype);

// Parses what DTypeName() gives, and the short names too: bf16, fp8 and so on.
absl::StatusOr<DType> ParseDType(absl::string_view text);

}  // namespace mori
