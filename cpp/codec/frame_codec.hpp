// Lossless compression of image-like frames. A key frame stands alone; a delta is read against
// the decoded key frame. All functions are thread-safe, and none needs aligned or padded memory.
// An output must not overlap an input. format.hpp describes the bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace replaymesh::codec {

using Input = std::span<const std::uint8_t>;
using Output = std::span<std::uint8_t>;

// The room that an encoder's `out` must have, for a frame of this size.
std::size_t encoded_bound(std::size_t frame_bytes);

// Both return the number of bytes written. `row_bytes` is one row of the image, at least 1.
// They throw std::invalid_argument if `out` is too small or the key frame has another size.
std::size_t encode_key(Input frame, std::size_t row_bytes, Output out);
std::size_t encode_delta(Input frame, Input key_frame, Output out);

// Whether `encoded`, of either kind, decodes to a frame of this size. Cheaper than decoding.
bool is_well_formed(Input encoded, std::size_t frame_bytes);

// Both fill `frame`, or leave it alone and return false for input that is not well formed.
bool decode_key(Input encoded, std::size_t row_bytes, Output frame);
bool decode_delta(Input encoded, Input key_frame, Output frame);

}  // namespace replaymesh::codec
