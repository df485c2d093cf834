// The start of a serialized form: a tag that says what the bytes are, and their version.
#pragma once

#include "mori/base/wire.h"

namespace mori {

struct Format {
  const char* tag;
  int version;
  const char* what;  // the form's name in error messages

  WireWriter Start() const {
    WireWriter writer;
    writer.String(tag).Int(version);
    return writer;
  }

  absl::Status Expect(WireReader& reader) const {
    if (reader.String() != tag) return InvalidArgument("these bytes are no ", what);
    const int found = reader.Int(version, INT32_MAX);
    if (found == version) return absl::OkStatus();
    return InvalidArgument("the ", what, " has version ", found, ", but this mori reads ", version);
  }
};

}  // namespace mori
