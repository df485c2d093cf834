// Lets a graph refuse a launch once a handle that its calls use has been destroyed.
#pragma once

#include <memory>

namespace mori::capi {

// A member of each handle whose calls a graph can capture.
class GraphTie {
 public:
  // Ties the graph that this thread is capturing, if there is one, to the handle. `kind` names the
  // handle in the error, and must be a literal.
  void TieCapturingGraph(const char* kind) const;

 private:
  std::shared_ptr<const void> alive_ = std::make_shared<char>();
};

}  // namespace mori::capi
