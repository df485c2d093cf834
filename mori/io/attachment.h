// One use of a peer's buffer, which keeps that mapped.
#pragma once

#include "mori/io/session/initiator.h"

namespace mori::io {

// Destroying an Attachment drives the session, so nothing that a session owns may hold one.
class Attachment {
 public:
  // `buffer` is a result of the Attach() of `session`.
  Attachment(std::shared_ptr<Initiator> session, std::shared_ptr<RemoteBuffer> buffer)
      : session_(std::move(session)), buffer_(std::move(buffer)) {}
  Attachment(const Attachment&) = delete;
  Attachment& operator=(const Attachment&) = delete;
  ~Attachment() {
    session_->DriveIfRunning([&] { session_->Detach(*buffer_); });
  }

  const std::shared_ptr<Initiator>& session() const { return session_; }
  const std::shared_ptr<RemoteBuffer>& buffer() const { return buffer_; }

 private:
  std::shared_ptr<Initiator> session_;
  std::shared_ptr<RemoteBuffer> buffer_;
};

}  // namespace mori::io
