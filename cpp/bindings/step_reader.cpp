#include "bindings/step_reader.hpp"

namespace replaymesh::bindings {

namespace {

py::tuple lengths_of(LeadingAxes leading) {
  py::tuple axes(leading.count);
  for (int axis = 0; axis < leading.count; ++axis) axes[axis] = leading.lengths[axis];
  return axes;
}

// Values of varying size, as Python packs them: end to end, with their offsets.
ColumnInput packed_input(py::handle packed, size_t step_count) {
  const auto [data, offsets] = packed.cast<std::pair<py::array, py::array>>();
  const ColumnInput input{static_cast<const u8*>(data.data()),
                          static_cast<const i64*>(offsets.data())};
  if (static_cast<size_t>(offsets.nbytes()) != (step_count + 1) * sizeof(i64) ||
      input.offsets[0] != 0 || input.offsets[step_count] != data.nbytes() ||
      !std::is_sorted(input.offsets, input.offsets + step_count + 1)) {
    throw std::logic_error("a converted value has the wrong offsets");
  }
  return input;
}

}  // namespace

StepReader::StepReader(py::handle tree, const py::list& leaves, py::object flatten,
                       py::object convert, std::vector<u32> jpeg_columns, py::object encode)
    : root_(parse(tree)),
      array_type_(py::module_::import("numpy").attr("ndarray")),
      ragged_type_(py::module_::import("replaymesh.model.batch").attr("Ragged")),
      flatten_(std::move(flatten)),
      convert_(std::move(convert)),
      jpeg_columns_(std::move(jpeg_columns)),
      encode_(std::move(encode)) {
  for (py::str* name : {&values_name_, &lengths_name_}) PyUnicode_InternInPlace(&name->ptr());
  for (py::handle entry : leaves) {
    Leaf& leaf = leaves_.emplace_back();
    if (entry.is_none()) continue;
    const auto [dtype, shape, is_ragged, exact_from] =
        entry.cast<std::tuple<py::dtype, std::vector<py::ssize_t>, bool, double>>();
    leaf = {dtype, dtype.attr("type"), shape, dtype.kind(), static_cast<size_t>(dtype.itemsize())};
    leaf.is_ragged = is_ragged;
    leaf.exact_from = exact_from;
    leaf.bytes = leaf.element_bytes;
    for (py::ssize_t length : shape) leaf.bytes *= length;
  }
  for (u32 column : jpeg_columns_) leaves_.at(column).is_jpeg = true;
}

void StepReader::allow_rounding() {
  for (Leaf& leaf : leaves_) leaf.exact_from = INFINITY;
}

StepReader::Node StepReader::parse(py::handle tree) {
  if (py::isinstance<py::int_>(tree)) return {Node::kLeaf, tree.cast<u32>(), {}, {}, {}};
  const bool is_dict = py::isinstance<py::dict>(tree);
  Node node{
      is_dict ? Node::kDict : Node::kTuple, 0, {}, py::getattr(tree, "_fields", py::none()), {}};
  for (py::handle entry : tree) {
    node.children.push_back(is_dict ? parse(tree[entry]) : parse(entry));
    if (!is_dict) continue;
    // Keys written in source code are interned, and then match by identity.
    PyObject* key = entry.inc_ref().ptr();
    if (PyUnicode_CheckExact(key)) PyUnicode_InternInPlace(&key);
    node.children.back().key = py::reinterpret_steal<py::object>(key);
  }
  return node;
}

// Another named tuple may have the same names in another order.
bool StepReader::has_names_of(const Node& node, PyObject* tuple) {
  if (node.names.is_none() || PyTuple_CheckExact(tuple)) return true;
  return node.names.equal(py::getattr(tuple, "_fields", py::none()));
}

bool StepReader::collect(const Node& node, PyObject* value, std::span<py::object> values) {
  if (node.kind == Node::kLeaf) {
    values[node.column] = py::reinterpret_borrow<py::object>(value);
    return value != Py_None;
  }
  const auto count = static_cast<py::ssize_t>(node.children.size());
  const bool matches =
      node.kind == Node::kDict
          ? PyDict_Check(value) && PyDict_GET_SIZE(value) == count
          : PyTuple_Check(value) && PyTuple_GET_SIZE(value) == count && has_names_of(node, value);
  for (py::ssize_t index = 0; matches && index < count; ++index) {
    const Node& child = node.children[index];
    PyObject* found = node.kind == Node::kDict ? PyDict_GetItem(value, child.key.ptr())
                                               : PyTuple_GET_ITEM(value, index);
    if (!found || !collect(child, found, values)) return false;
  }
  return matches;
}

const u8* StepReader::exact_array(const Leaf& leaf, PyObject* value, LeadingAxes leading) const {
  if (reinterpret_cast<PyObject*>(Py_TYPE(value)) != array_type_.ptr()) return nullptr;
  const auto array = py::reinterpret_borrow<py::array>(value);
  const bool is_exact =
      (array.flags() & py::array::c_style) &&
      array.ndim() == leading.count + static_cast<py::ssize_t>(leaf.shape.size()) &&
      std::equal(leading.lengths, leading.lengths + leading.count, array.shape()) &&
      std::equal(leaf.shape.begin(), leaf.shape.end(), array.shape() + leading.count) &&
      array.dtype().equal(leaf.dtype);
  return is_exact ? static_cast<const u8*>(array.data()) : nullptr;
}

bool StepReader::plain_scalar(const Leaf& leaf, PyObject* value, u8* to) {
  if (leaf.element_bytes > sizeof(u64)) return false;
  if (reinterpret_cast<PyObject*>(Py_TYPE(value)) == leaf.scalar_type.ptr() && leaf.kind != 'V') {
    // A NumPy scalar's value follows its object header.
    std::memcpy(to, reinterpret_cast<const u8*>(value) + sizeof(PyObject), leaf.element_bytes);
    return true;
  }
  if (leaf.kind == 'b') {
    *to = value == Py_True;
    return PyBool_Check(value);
  }
  double number = 0;
  if (PyLong_CheckExact(value)) {
    int overflows = 0;
    const i64 integer = PyLong_AsLongLongAndOverflow(value, &overflows);
    if (overflows) return false;
    store(to, integer);
    if (leaf.kind == 'i' || leaf.kind == 'u') {
      const NumberType type{leaf.kind == 'i' ? NumberKind::kSigned : NumberKind::kUnsigned,
                            static_cast<u32>(leaf.element_bytes)};
      return read_integer(type, to) == integer && (leaf.kind == 'i' || integer >= 0);
    }
    number = static_cast<double>(integer);
  } else if (PyFloat_Check(value)) {
    number = PyFloat_AS_DOUBLE(value);
  } else {
    return false;
  }
  if (leaf.kind != 'f' || leaf.element_bytes < 4) return false;
  if (leaf.element_bytes == 4 && std::abs(number) > std::numeric_limits<float>::max()) return false;
  if (std::abs(number) >= leaf.exact_from && static_cast<float>(number) != number) return false;
  write_float({NumberKind::kFloat, static_cast<u32>(leaf.element_bytes)}, to, number);
  return true;
}

bool StepReader::read_as_is(const Leaf& leaf, PyObject* value, LeadingAxes leading, i64* scratch,
                            ColumnInput& input) const {
  if (!leaf.dtype) return false;
  if (!leaf.is_ragged) {
    u8* scalar = reinterpret_cast<u8*>(scratch);
    const bool is_scalar = leading.count == 0 && leaf.shape.empty();
    input.data =
        is_scalar && plain_scalar(leaf, value, scalar) ? scalar : exact_array(leaf, value, leading);
    return input.data != nullptr;
  }
  if (leading.count > 0 || !py::isinstance<py::array>(value)) return false;
  const auto array = py::reinterpret_borrow<py::array>(value);
  if (array.ndim() == 0) return false;
  scratch[1] = array.nbytes();
  input = {exact_array(leaf, value, {{array.shape(0)}, 1}), scratch};
  return input.data != nullptr;
}

bool StepReader::read_ragged(const Leaf& leaf, py::object& value, size_t step_count,
                             CallMemory& memory, ColumnInput& input) const {
  using Lengths = py::array_t<i64, py::array::c_style>;
  if (!leaf.is_ragged || !py::type::handle_of(value).is(ragged_type_)) return false;
  const py::object given_values = value.attr(values_name_),
                   given_lengths = value.attr(lengths_name_);
  if (!py::isinstance<py::array>(given_values) || !Lengths::check_(given_lengths)) return false;
  const auto values = py::reinterpret_borrow<py::array>(given_values);
  const auto lengths = py::reinterpret_borrow<py::array>(given_lengths);
  if (values.ndim() == 0 || lengths.ndim() != 1) return false;
  const u8* data = exact_array(leaf, values.ptr(), {{values.shape(0)}, 1});
  if (!data || static_cast<size_t>(lengths.size()) != step_count) return false;

  i64* offsets = memory.take<i64>(step_count + 1);
  i64 left = values.shape(0);
  offsets[0] = 0;
  for (size_t step = 0; step < step_count; ++step) {
    const auto length = load<i64>(static_cast<const u8*>(lengths.data()) + step * sizeof(i64));
    if (length < 0 || length > left) return false;
    left -= length;
    offsets[step + 1] = offsets[step] + length * static_cast<i64>(leaf.bytes);
  }
  if (left > 0) return false;
  input = {data, offsets};
  value = values;
  return true;
}

void StepReader::encode_frames(LeadingAxes leading, py::handle mask, size_t step_count,
                               ReadStep& step) const {
  py::list values;
  for (u32 column : jpeg_columns_) values.append(step.owners[column]);
  const py::list encoded = call_python(encode_, values, lengths_of(leading), mask);
  for (size_t index = 0; index < jpeg_columns_.size(); ++index) {
    const u32 column = jpeg_columns_[index];
    step.owners[column] = encoded[index];
    step.columns[column] = packed_input(step.owners[column], step_count);
    step.bytes += step.columns[column].offsets[step_count];
  }
}

ReadStep StepReader::read(py::handle step, LeadingAxes leading, py::handle mask,
                          CallMemory& memory) const {
  const size_t count = leaves_.size();
  ReadStep result{CallVector<ColumnInput>(count, memory), CallVector<py::object>(count, memory),
                  CallVector<std::array<i64, 2>>(count, memory)};
  if (!collect(root_, step.ptr(), result.owners)) {
    const auto values = call_python(flatten_, step, leading.count).cast<std::vector<py::object>>();
    result.owners.assign(values.begin(), values.end());
  }
  size_t step_count = 1;
  for (int axis = 0; axis < leading.count; ++axis) step_count *= leading.lengths[axis];

  for (size_t column = 0; column < count; ++column) {
    const Leaf& leaf = leaves_[column];
    py::object& value = result.owners.at(column);
    ColumnInput& input = result.columns[column];
    result.bytes += leaf.bytes * step_count;
    if (!value) value = py::none();  // a column that is not in the tree
    if (value.is_none()) continue;
    if (read_as_is(leaf, value.ptr(), leading, result.scratch[column].data(), input)) continue;
    if (leaf.is_jpeg) continue;
    if (leading.count > 0 && read_ragged(leaf, value, step_count, memory, input)) {
      result.bytes += input.offsets[step_count];
      continue;
    }
    value = call_python(convert_, column, value, lengths_of(leading));
    if (leaf.dtype && !leaf.is_ragged) {
      py::object array = value;
      if (PyTuple_Check(value.ptr())) {
        const auto [values, present] = value.cast<std::pair<py::object, py::array>>();
        if (static_cast<size_t>(present.nbytes()) != step_count) {
          throw std::logic_error("a converted value has the wrong number of steps");
        }
        array = values;
        input.present = static_cast<const u8*>(present.data());
      }
      input.data = exact_array(leaf, array.ptr(), leading);
      if (!input.data) throw std::logic_error("a converted value has the wrong type or shape");
      continue;
    }
    input = packed_input(value, step_count);
    result.bytes += input.offsets[step_count];
  }
  if (!jpeg_columns_.empty()) encode_frames(leading, mask, step_count, result);
  return result;
}

}  // namespace replaymesh::bindings
