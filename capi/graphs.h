// Lets a graph refuse a launch once a handle that its calls use has been destroyed.
#pragma once

#include <memory>

namespace mori::capi {

// A member of such a handle.
class GraphTie {
 public:
  // Ties the graph that this thread is capturing, if there is one, to the handle. `kind` names that
  // in the error, and is a literal.
  void Note(const char* kind) const;

 private:
  std::shared_ptr<const void> alive_ = std::make_shared<char>();
};

}  // namespace mori::capi
