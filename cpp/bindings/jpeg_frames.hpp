// A batch's JPEG frames, for the Python threads that decode them.
#pragma once

#include "bindings/python.hpp"
#include "store/frame_list.hpp"

namespace replaymesh::bindings {

// It keeps alive all that the list points into, as a thread may outlive the batch's job.
class JpegFrames {
 public:
  JpegFrames(FrameList list, std::shared_ptr<void> excerpts, py::tuple arrays)
      : list_(std::move(list)), excerpts_(std::move(excerpts)), arrays_(std::move(arrays)) {}

  size_t size() const { return list_.frames().size(); }

  py::list take(size_t begin, size_t end) const {
    py::list taken;
    for (size_t index = begin; index < std::min(end, size()); ++index) {
      const FrameList::Frame& frame = list_.frames()[index];
      const py::array_t<u8> place(frame.output->frame_bytes, frame.first_place, arrays_);
      taken.append(
          py::make_tuple(to_bytes(frame.jpeg), place, frame.output->column, frame.item_id));
    }
    return taken;
  }

  void spread(size_t begin, size_t end) const {
    end = std::min(end, size());
    size_t bytes = 0;
    for (size_t index = begin; index < end; ++index) {
      const FrameList::Frame& frame = list_.frames()[index];
      bytes +=
          frame.output->frame_bytes * (frame.other_places.size() + 2 * frame.output->is_planar);
    }
    const ReleaseGilFor copying(bytes);
    for (size_t index = begin; index < end; ++index) list_.spread(index);
  }

  void zero_blanks() const {
    const ReleaseGilFor filling(list_.blank_bytes());
    list_.zero_blanks();
  }

 private:
  FrameList list_;
  std::shared_ptr<void> excerpts_;
  py::tuple arrays_;
};

// An array of objects: each frame's bytes, or None where there is none.
inline py::object stored_frames(const std::vector<ShownValue>& values,
                                const std::vector<py::ssize_t>& shape) {
  py::list frames;
  for (const ShownValue& value : values) {
    frames.append(value.bytes.empty() ? py::object(py::none()) : to_bytes(value.bytes));
  }
  return py::module_::import("numpy").attr("array")(frames, "object").attr("reshape")(shape);
}

}  // namespace replaymesh::bindings
