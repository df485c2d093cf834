// GPU code embedded in the program by the kernel_images() build rule.
#pragma once

namespace mori {

struct KernelImage {
  const unsigned char* begin;
  const unsigned char* end;

  // True if the program was built without this vendor.
  bool empty() const { return begin == end; }
};

struct KernelImages {
  KernelImage cuda;
  KernelImage hip;
};

}  // namespace mori
