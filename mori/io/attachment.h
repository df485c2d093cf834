// One use of a peer's buffer, which keeps that mapped.
#pragma once

#include "mori/io/peer.h"

namespace mori::io {

// Destroying an Attachment drives the session, so nothing that the session owns may hold one.
class Attachment {
 public:
  // `buffer` is a result of the Initiator::Attach() of `peer`.
  Attachment(std::shared_ptr<Peer> peer, std::shared_ptr<transport::RemoteBuffer> buffer)
      : peer_(std::move(peer)), buffer_(std::move(buffer)) {}
  Attachment(const Attachment&) = delete;
  Attachment& operator=(const Attachment&) = delete;
  ~Attachment() {
    peer_
        ->Drive([&](transport::Session& session) {
          static_cast<transport::Initiator&>(session).Detach(*buffer_);
          return absl::OkStatus();
        })
        .IgnoreError();  // a session that is gone has let go of all buffers
  }

  const std::shared_ptr<transport::RemoteBuffer>& buffer() const { return buffer_; }

 private:
  std::shared_ptr<Peer> peer_;
  std::shared_ptr<transport::RemoteBuffer> buffer_;
};

}  // namespace mori::io
