#include "mori/io/region.h"

#include "mori/base/log.h"
#include "mori/io/agent_state.h"
#include "mori/io/attachment.h"

namespace mori {

LocalRegion::LocalRegion(std::shared_ptr<io::AgentState> agent, std::shared_ptr<io::Buffer> buffer)
    : agent_(std::move(agent)), buffer_(std::move(buffer)) {
  agent_->context.directory->Add(buffer_);
}

LocalRegion& LocalRegion::operator=(LocalRegion other) noexcept {
  std::swap(agent_, other.agent_);
  std::swap(buffer_, other.buffer_);
  return *this;
}

LocalRegion::~LocalRegion() {
  if (buffer_ == nullptr) return;
  const absl::Status status = agent_->Release(*buffer_);
  if (!status.ok()) Log(LogLevel::kWarning, status.message());
}

void* LocalRegion::data() const { return buffer_->data(); }
int64_t LocalRegion::size() const { return buffer_->size(); }

std::string LocalRegion::Descriptor() const {
  const io::AgentContext& context = agent_->context;
  return io::Descriptor{agent_->address(), context.identity.id,
                        context.directory->PassFor(*buffer_)}
      .Serialize();
}

absl::Status LocalRegion::Deregister() const {
  return agent_->Withdraw(*buffer_, std::max(agent_->context.timeout, io::AgentState::kLastWait));
}

int64_t RemoteRegion::size() const { return attachment_->buffer()->size; }
bool RemoteRegion::writable() const { return attachment_->buffer()->writable; }
const std::string& RemoteRegion::peer() const { return attachment_->session()->peer().name; }

}  // namespace mori
