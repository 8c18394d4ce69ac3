// The frame codec, in each instruction set that this processor has: any frame comes back exactly,
// and any bytes are decoded or refused.

#include "codec/kernels.hpp"
#include "fuzz/samples.hpp"

namespace replaymesh::fuzz {

namespace {

using Frame = std::vector<u8>;

void decode_anything(const codec::Kernels& kernels, const Frame& encoded, const Frame& key,
                     size_t row_bytes) {
  const bool is_well_formed = codec::is_well_formed(kernels, encoded, key.size());
  Frame frame = key;
  expect(codec::decode_key(kernels, encoded, row_bytes, frame) == is_well_formed,
         "a key frame agrees");
  expect(codec::decode_delta(kernels, encoded, key, frame) == is_well_formed, "a delta agrees");
  expect(is_well_formed || frame == key, "a refusal leaves the frame alone");
}

Frame repainted(Frame frame, Choices& choices) {
  for (int strokes = choices.ConsumeIntegralInRange(0, 20); strokes > 0; --strokes) {
    const size_t at = choices.ConsumeIntegralInRange<size_t>(0, frame.size());
    const size_t end = choices.ConsumeIntegralInRange(at, frame.size());
    const u8 colour = choices.ConsumeIntegral<u8>(), slope = colour % 3;
    for (size_t index = at; index < end; ++index) frame[index] = colour + slope * index;
  }
  return frame;
}

void run(Choices choices) {
  const auto supported = codec::supported_kernels();
  const codec::Kernels& kernels = *supported[choices.ConsumeIntegral<u8>() % supported.size()];
  const size_t size = choices.ConsumeIntegralInRange<size_t>(1, 9000);
  const size_t row_bytes = choices.ConsumeIntegralInRange<size_t>(1, size);
  const Frame key = repainted(Frame(size), choices), frame = repainted(key, choices);
  Frame room(codec::encoded_bound(size)), decoded(size);

  const Frame as_key(room.begin(),
                     room.begin() + codec::encode_key(kernels, frame, row_bytes, room));
  expect(codec::decode_key(kernels, as_key, row_bytes, decoded) && decoded == frame,
         "a key frame returns");
  decoded.assign(size, 0xaa);
  const Frame as_delta(room.begin(), room.begin() + codec::encode_delta(kernels, frame, key, room));
  expect(codec::decode_delta(kernels, as_delta, key, decoded) && decoded == frame,
         "a delta returns");

  decode_anything(kernels, corrupt(choices.ConsumeBool() ? as_key : as_delta, choices), key,
                  row_bytes);
  decode_anything(kernels, choices.ConsumeRemainingBytes<u8>(), key, row_bytes);
}

}  // namespace

}  // namespace replaymesh::fuzz

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  replaymesh::fuzz::run({data, size});
  return 0;
}
