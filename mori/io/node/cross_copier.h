// Copies to and from another process's memory by cross-memory attach. The operating system pins and
// copies a page at a time, well below the memory's speed, so a helper thread takes half of a long
// copy.
#pragma once

#include <sys/types.h>

#include "mori/io/session/work.h"

namespace mori::io {

class CrossCopier {
 public:
  explicit CrossCopier(pid_t process) : process_(process) {}

  // Whether this process may read `address` in the other process.
  absl::Status Probe(void* address) const;

  // Copies up to `most` bytes of the work's current part, whose remote buffer is at `address`, and
  // gives how many bytes and pieces that was. An error means that the peer's process has ended; a
  // bad address fails only the work.
  struct Copied {
    int64_t bytes = 0;
    int64_t pieces = 0;
  };
  absl::StatusOr<Copied> Copy(Work& work, char* address, int64_t most) const;

 private:
  pid_t process_;
};

}  // namespace mori::io
