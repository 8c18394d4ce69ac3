// Decides, for one compressed cell of one stream, how each frame is stored.
#pragma once

#include "codec/frame_codec.hpp"
#include "store/rows.hpp"

namespace replaymesh {

class FrameEncoder {
 public:
  BlobRef write(Bytes frame, const Cell& cell, HeapWriter& heap, ByteBuffer& scratch) {
    if (frames_to_skip_ > 0) {
      --frames_to_skip_;
      return heap.write({Encoding::kRaw, kNoBlob, frame});
    }
    scratch.truncate(0);
    const size_t room = codec::encoded_bound(frame.size());
    const codec::Output out{scratch.extend(room), room};
    const size_t worthwhile = frame.size() - frame.size() / 4;

    if (key_ != kNoBlob && deltas_ < kDeltasPerKey) {
      const size_t size = codec::encode_delta(frame, key_frame_.bytes(), out);
      if (size < std::min(worthwhile, key_bytes_)) {
        ++deltas_;
        next_skip_ = 1;
        return heap.write({Encoding::kDelta, key_, out.first(size)});
      }
      if (deltas_ == 0 && key_bytes_ == frame.size()) {
        // Neither way paid, as with a camera's noise. Try less and less often.
        key_ = kNoBlob;
        frames_to_skip_ = std::exchange(next_skip_, std::min(2 * next_skip_, kLongestSkip));
        return heap.write({Encoding::kRaw, kNoBlob, frame});
      }
    }
    const size_t size = codec::encode_key(frame, cell.image_row_bytes, out);
    const Blob key = size < worthwhile ? Blob{Encoding::kKeyFrame, kNoBlob, out.first(size)}
                                       : Blob{Encoding::kRaw, kNoBlob, frame};
    key_frame_.truncate(0);
    key_frame_.append(frame);
    key_bytes_ = key.bytes.size();
    deltas_ = 0;
    return key_ = heap.write(key);
  }

  // The blob that later frames may refer to, so that the heap must keep it.
  BlobRef key() const { return key_; }

 private:
  static constexpr u32 kDeltasPerKey = 15;
  static constexpr u32 kLongestSkip = 128;

  BlobRef key_ = kNoBlob;
  ByteBuffer key_frame_;
  size_t key_bytes_ = 0;
  u32 deltas_ = 0;
  u32 frames_to_skip_ = 0;
  u32 next_skip_ = 1;
};

}  // namespace replaymesh
