#include "store/frame_list.hpp"

#include <map>
#include <string_view>
#include <unordered_map>

#include "store/vector_width.hpp"

namespace replaymesh {

namespace {

FOR_EACH_VECTOR_WIDTH
void split_channels(const u8* __restrict from, size_t pixels, u8* __restrict red,
                    u8* __restrict green, u8* __restrict blue) {
  for (size_t pixel = 0; pixel < pixels; ++pixel) {
    red[pixel] = from[3 * pixel];
    green[pixel] = from[3 * pixel + 1];
    blue[pixel] = from[3 * pixel + 2];
  }
}

}  // namespace

FrameList::FrameList(const Layout& layout, const Assembly& assembly,
                     std::vector<FrameOutput> outputs)
    : outputs_(std::move(outputs)) {
  // By content, as an excerpt repeats a frame for each item. One cell's frames have one shape.
  std::map<u32, std::unordered_map<std::string_view, size_t>> by_cell;
  for (const FrameOutput& output : outputs_) {
    auto& known = by_cell[layout.columns[output.column].cell];
    u8* next_place = output.data;
    for (const auto& [value, item] : assembly.shown_values(output.column)) {
      u8* place = std::exchange(next_place, next_place + output.frame_bytes);
      if (!item || (value.empty() && output.may_be_absent)) {
        blanks_.emplace_back(place, output.frame_bytes);
        blank_bytes_ += output.frame_bytes;
        continue;
      }
      const std::string_view content(reinterpret_cast<const char*>(value.data()), value.size());
      const auto [entry, is_new] = known.try_emplace(content, frames_.size());
      if (is_new) {
        frames_.push_back({value, item->id, &output, place, {}});
      } else {
        frames_[entry->second].other_places.push_back(place);
      }
    }
  }
}

void FrameList::spread(size_t index) const {
  const Frame& frame = frames_.at(index);
  const size_t bytes = frame.output->frame_bytes, pixels = bytes / 3;
  u8* first = frame.first_place;
  if (frame.output->is_planar) {
    const std::vector<u8> decoded(first, first + bytes);
    split_channels(decoded.data(), pixels, first, first + pixels, first + 2 * pixels);
  }
  for (u8* place : frame.other_places) std::memcpy(place, first, bytes);
}

void FrameList::zero_blanks() const {
  for (const std::span<u8> blank : blanks_) std::ranges::fill(blank, u8{0});
}

}  // namespace replaymesh
