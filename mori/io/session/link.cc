#include "mori/io/session/link.h"

namespace mori::io {

void Link::Start(WorkPtr work) {
  has_moved_ |= works_++ == 0;
  work->link = this;
  work->queued = true;
  Hold(*work);  // until it leaves the queue
  queue_.push_back(std::move(work));
}

void Link::Dequeue(const WorkPtr& work) {
  if (std::exchange(work->queued, false)) Release(work);
}

void Link::Stop(const WorkPtr& work) {
  Abandon(work);
  Dequeue(work);
}

WorkPtr Link::Next() {
  for (; !queue_.empty(); queue_.pop_front()) {
    const WorkPtr& work = queue_.front();
    if (work->queued && work->status.ok() && work->cursor.part() != nullptr) return work;
    Dequeue(work);
  }
  return nullptr;
}

void Link::Release(const WorkPtr& work) {
  if (--work->in_flight > 0) return;
  --works_;
  finished_.push_back(work);
}

bool Link::IsStalled(absl::Duration timeout) {
  if (std::exchange(has_moved_, false)) stall_ = Deadline(timeout);
  return stall_.passed();
}

}  // namespace mori::io
