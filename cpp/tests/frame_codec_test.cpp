// Every kernel set that this processor can run, against a byte-by-byte model of the stored format.
// Buffers have their exact size, so that AddressSanitizer sees a step outside them.
#include "../codec/frame_codec.hpp"

#include <algorithm>
#include <functional>
#include <limits>
#include <random>

#include "../codec/kernels.hpp"
#include "../codec/stream_copy.hpp"
#include "check.hpp"

namespace {

namespace codec = replaymesh::codec;
using Bytes = std::vector<std::uint8_t>;
using Random = std::mt19937_64;

Bytes model_encoding(const Bytes& frame, const Bytes& reference) {
  Bytes bitmap((frame.size() + 511) / 512), masks;
  std::vector<Bytes> words;
  for (std::size_t group = 0; group * 64 < frame.size(); ++group) {
    unsigned mask = 0;
    for (std::size_t word = 0; word < 16; ++word) {
      const std::size_t first = group * 64 + word * 4;
      for (std::size_t i = first; i < std::min(first + 4, frame.size()); ++i) {
        if (frame[i] != reference[i]) mask |= 1u << word;
      }
      if (!(mask >> word & 1)) continue;
      words.emplace_back(&frame[first], frame.data() + std::min(first + 4, frame.size()));
      words.back().resize(4);
    }
    if (mask == 0) continue;
    bitmap[group / 8] |= 1u << (group % 8);
    masks.push_back(mask & 255);
    masks.push_back(mask >> 8);
  }
  Bytes ends((words.size() + 7) / 8), values;
  for (std::size_t i = 0; i < words.size(); ++i) {
    if (i + 1 < words.size() && words[i] == words[i + 1]) continue;
    ends[i / 8] |= 1u << (i % 8);
    for (std::uint8_t byte : words[i]) values.push_back(byte);
  }
  for (const Bytes& section : {masks, ends, values}) {
    for (std::uint8_t byte : section) bitmap.push_back(byte);
  }
  return Bytes(bitmap.begin(), bitmap.end());
}

Bytes rows_above(const Bytes& frame, std::size_t row_bytes) {
  std::size_t distance = row_bytes;
  while (distance < 64) distance += row_bytes;
  Bytes above(frame.size());
  for (std::size_t i = distance; i < frame.size(); ++i) above[i] = frame[i - distance];
  return above;
}

// Overwrites none, a few or nearly all of the bytes: singly, and in stretches of one colour.
Bytes scribbled(Bytes bytes, Random& random) {
  constexpr std::size_t kPerThousand[] = {0, 2, 20, 200, 5000};
  const std::size_t count = (bytes.size() * kPerThousand[random() % 5] + 999) / 1000;
  for (std::size_t i = 0; i < count; ++i) bytes[random() % bytes.size()] = random();
  for (std::size_t i = random() % 4; i > 0 && count > 0; --i) {
    const std::size_t first = random() % bytes.size();
    std::fill_n(&bytes[first], std::min<std::size_t>(random() % 200, bytes.size() - first), i / 2);
  }
  return bytes;
}

Bytes image(std::size_t size, std::size_t row_bytes, Random& random) {
  Bytes frame(size);
  for (std::size_t i = 0; i < size; ++i) {
    frame[i] = i < row_bytes ? random() % 3 : frame[i - row_bytes];
  }
  return scribbled(frame, random);
}

void check_round_trips(std::size_t size, std::size_t row_bytes, Random& random) {
  const Bytes key = image(size, row_bytes, random);
  const Bytes frame = scribbled(key, random);
  const Bytes key_encoding = model_encoding(key, rows_above(key, row_bytes));
  const Bytes delta_encoding = model_encoding(frame, key);
  for (const codec::Kernels* kernels : codec::supported_kernels()) {
    Bytes out(codec::encoded_bound(size), 0xAA);
    std::size_t written = codec::encode_key(*kernels, key, row_bytes, out);
    CHECK(Bytes(out.begin(), out.begin() + written) == key_encoding);
    written = codec::encode_delta(*kernels, frame, key, out);
    CHECK(Bytes(out.begin(), out.begin() + written) == delta_encoding);

    Bytes decoded(size, 0xAA);
    CHECK(codec::decode_key(*kernels, key_encoding, row_bytes, decoded));
    CHECK(decoded == key);
    decoded.assign(size, 0xAA);
    CHECK(codec::decode_delta(*kernels, delta_encoding, key, decoded));
    CHECK(decoded == frame);
  }
}

// All kernels must agree on whether to accept the input, and on what it means.
bool check_any_input(const Bytes& encoded, const Bytes& key, std::size_t row_bytes) {
  const Bytes untouched(key.size(), 0xAA);
  const bool accepted = codec::is_well_formed(codec::kPortable, encoded, key.size());
  Bytes expected_key = untouched, expected_delta = untouched;
  if (accepted) {
    CHECK(codec::decode_key(codec::kPortable, encoded, row_bytes, expected_key));
    CHECK(codec::decode_delta(codec::kPortable, encoded, key, expected_delta));
  }
  for (const codec::Kernels* kernels : codec::supported_kernels()) {
    Bytes as_key = untouched, as_delta = untouched;
    CHECK_EQ(codec::is_well_formed(*kernels, encoded, key.size()), accepted);
    CHECK_EQ(codec::decode_key(*kernels, encoded, row_bytes, as_key), accepted);
    CHECK_EQ(codec::decode_delta(*kernels, encoded, key, as_delta), accepted);
    CHECK(as_key == expected_key);
    CHECK(as_delta == expected_delta);
  }
  return accepted;
}

}  // namespace

TEST(the_stored_format_does_not_change) {
  Bytes key(134);
  key[5] = key[69] = 7;  // The second is one 64-byte row further down, so it costs nothing.
  key[133] = 9;
  Bytes out(codec::encoded_bound(key.size()));
  out.resize(codec::encode_key(key, 32, out));
  CHECK(out == Bytes{0b101, 2, 0, 2, 0, 0b11, 0, 7, 0, 0, 0, 9, 0, 0});
  Bytes decoded(key.size());
  CHECK(codec::decode_key(out, 32, decoded));
  CHECK(decoded == key);

  Bytes frame = key;
  frame[3] = frame[127] = 1;
  out.resize(codec::encoded_bound(key.size()));
  out.resize(codec::encode_delta(frame, key, out));
  CHECK(out == Bytes{0b011, 1, 0, 0, 128, 0b10, 0, 0, 0, 1});
  CHECK(codec::is_well_formed(out, key.size()));
  CHECK(codec::decode_delta(out, key, decoded));
  CHECK(decoded == frame);
}

TEST(every_small_size_round_trips) {
  Random random(1);
  for (std::size_t size = 0; size <= 1100; ++size) {
    check_round_trips(size, 1 + random() % 150, random);
  }
}

TEST(every_short_row_round_trips) {
  Random random(2);
  for (std::size_t row_bytes = 1; row_bytes <= 270; ++row_bytes) {
    for (int i = 0; i < 3; ++i) check_round_trips(random() % 3000, row_bytes, random);
  }
  check_round_trips(1000, std::numeric_limits<std::size_t>::max(), random);
}

TEST(usual_images_round_trip) {
  Random random(3);
  for (int i = 0; i < 10; ++i) {
    check_round_trips(84 * 84, 84, random);
    check_round_trips(64 * 64 * 3, 64 * 3, random);
    check_round_trips(210 * 160, 160, random);
    check_round_trips(4096 + random() % 9000, 1 + random() % 300, random);
  }
}

TEST(a_wrong_length_is_refused) {
  Random random(4);
  const Bytes key = image(701, 70, random);
  Bytes frame = key;
  for (std::size_t i = 0; i < frame.size(); i += 50) ++frame[i];
  Bytes encoded = model_encoding(frame, key);
  CHECK(check_any_input(encoded, key, 70));
  for (std::size_t size = 0; size < encoded.size(); ++size) {
    CHECK(!check_any_input(Bytes(encoded.begin(), encoded.begin() + size), key, 70));
  }
  encoded.push_back(0);
  CHECK(!check_any_input(encoded, key, 70));
}

TEST(bits_past_the_frame_are_refused) {
  const Bytes key(70);
  CHECK(check_any_input({0b010, 0b010, 0, 1, 1, 2, 0, 0}, key, 10));
  CHECK(!check_any_input({0b010, 0b100, 0, 1, 1, 2, 0, 0}, key, 10));
  CHECK(!check_any_input({0b100, 0b010, 0, 1, 1, 2, 0, 0}, key, 10));
}

TEST(the_last_word_must_end_a_run) {
  const Bytes key(64);
  CHECK(check_any_input({1, 0b11, 0, 0b010, 1, 2, 3, 4}, key, 8));
  CHECK(!check_any_input({1, 0b11, 0, 0b001, 1, 2, 3, 4}, key, 8));
  CHECK(!check_any_input({1, 0b11, 0, 0b100, 1, 2, 3, 4}, key, 8));
}

TEST(damaged_input_is_decoded_or_refused_within_bounds) {
  Random random(5);
  int accepted = 0;
  constexpr int kTrials = 4000;
  for (int trial = 0; trial < kTrials; ++trial) {
    const std::size_t row_bytes = 1 + random() % 140;
    const Bytes key = image(1 + random() % 700, row_bytes, random);
    Bytes encoded = model_encoding(scribbled(key, random), key);
    // Rotating a byte of the bitmap, masks or ends moves bits and keeps the length right.
    std::uint8_t& byte = encoded[random() % std::min<std::size_t>(encoded.size(), 24)];
    byte = trial % 2 ? std::rotl(byte, 1 + random() % 7) : random();
    accepted += check_any_input(encoded, key, row_bytes);
  }
  CHECK(accepted > kTrials / 10 && accepted < kTrials * 9 / 10);
}

TEST(a_callers_mistake_is_reported) {
  Bytes frame(100), other(99), out(codec::encoded_bound(100)), small(out.size() - 1);
  CHECK_THROWS(std::invalid_argument, codec::encode_key(frame, 10, small));
  CHECK_THROWS(std::invalid_argument, codec::encode_key(frame, 0, out));
  CHECK_THROWS(std::invalid_argument, codec::encode_delta(frame, other, out));
  CHECK(!codec::decode_key(Bytes{0}, 0, frame));
  CHECK(!codec::decode_delta(Bytes{0}, other, frame));
}

TEST(a_streamed_copy_is_exact_at_any_alignment) {
  Random random(6);
  for (std::size_t offset = 0; offset <= 16; ++offset) {
    for (std::size_t size = 0; size <= 100; ++size) {
      Bytes from(size), to(offset + size, 0xAA), expected = to;
      std::ranges::generate(from, std::ref(random));
      std::ranges::copy(from, expected.begin() + offset);
      codec::stream_copy(to.data() + offset, from.data(), size);
      codec::finish_streaming();
      CHECK(to == expected);
    }
  }
}
