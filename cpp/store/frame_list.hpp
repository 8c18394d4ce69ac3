// The distinct JPEG frames of a batch, and the places in its arrays where each belongs.
//
// The store has no JPEG codec. The caller decodes a frame into its first place, with its channels
// last, and then has it spread to the others.
#pragma once

#include "store/assembly.hpp"

namespace replaymesh {

struct FrameOutput {
  u32 column;
  u8* data;
  size_t frame_bytes;
  // Three channels, which come first.
  bool is_planar;
  // Whether an empty value stands for zeros. Otherwise it is listed, and fails to decode.
  bool may_be_absent;
};

class FrameList {
 public:
  struct Frame {
    Bytes jpeg;
    // Of the first row that shows it.
    u64 item_id;
    const FrameOutput* output;
    u8* first_place;
    std::vector<u8*> other_places;
  };

  // The columns must be of variable cells. The assembly's excerpts must outlive the list.
  FrameList(const Layout& layout, const Assembly& assembly, std::vector<FrameOutput> outputs);
  FrameList(FrameList&&) = default;

  const std::vector<Frame>& frames() const { return frames_; }
  size_t blank_bytes() const { return blank_bytes_; }
  // Each touches only its own places, so they may run on several threads at once.
  void spread(size_t frame) const;
  void zero_blanks() const;

 private:
  std::vector<FrameOutput> outputs_;
  std::vector<Frame> frames_;
  // Padding, and the frames of steps that lack an optional field.
  std::vector<std::span<u8>> blanks_;
  size_t blank_bytes_ = 0;
};

}  // namespace replaymesh
