#pragma once

#include <map>

#include "bindings/python.hpp"
#include "store/narrowing.hpp"

namespace replaymesh::bindings {

using Shape = std::vector<py::ssize_t>;

// The wanted columns, each with its dtype and the shape of one row (or of one ragged element).
struct Projection {
  using Columns = std::vector<std::tuple<u32, py::dtype, Shape>>;
  // By column: FrameOutput's frame_bytes, is_planar and may_be_absent.
  using JpegColumns = std::map<u32, std::tuple<size_t, bool, bool>>;

  Projection(std::shared_ptr<Layout> table_layout, Columns wanted, JpegColumns jpeg,
             py::object decoding)
      : layout(std::move(table_layout)),
        columns(std::move(wanted)),
        jpeg_columns(std::move(jpeg)),
        make_decoding(std::move(decoding)),
        narrowing(*layout, numbers()),
        narrow_layout(narrowing.narrow_layout()) {}

  std::vector<u32> numbers() const {
    std::vector<u32> all;
    for (const auto& column : columns) all.push_back(std::get<u32>(column));
    return all;
  }

  // Of a column's array with so many rows, unless it is variable.
  Shape shape_of(u32 column, py::ssize_t rows, const Shape& row_shape) const {
    const ItemRules& rules = layout->rules;
    Shape shape{rows};
    if (rules.kind == ItemKind::kSequence && !layout->columns[column].first_step_only) {
      shape = {rows / rules.span, rules.span};
    }
    shape.insert(shape.end(), row_shape.begin(), row_shape.end());
    return shape;
  }

  std::shared_ptr<Layout> layout;
  Columns columns;
  JpegColumns jpeg_columns;
  // Takes JpegFrames, and returns what decodes them. With None, those columns hold bytes.
  py::object make_decoding;
  Narrowing narrowing;
  Layout narrow_layout;
};

}  // namespace replaymesh::bindings
