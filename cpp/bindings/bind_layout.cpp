#include "bindings/python.hpp"
#include "store/layout.hpp"

namespace replaymesh::bindings {

namespace {

using namespace py::literals;
using Name = const std::string&;
using MaybeColumn = std::optional<u32>;

NumberType number_type(Name kind, u32 bytes) {
  return {enum_named<NumberKind>(kind, {"opaque", "signed", "unsigned", "float", "bfloat"}), bytes};
}

Cell make_cell(Name storage, u32 bytes, Name number, u32 number_bytes, Name flag,
               u32 image_row_bytes, bool is_mutable, bool is_shared, u32 stage) {
  constexpr u8 kBits[] = {0, kTerminated, kTruncated, kTerminated | kTruncated};
  return {
      .storage = enum_named<Storage>(storage, {"flag", "inline", "blob", "compressed", "variable"}),
      .bytes = bytes,
      .number = number_type(number, number_bytes),
      .flag = kBits[enum_named<int>(flag, {"", "terminated", "truncated", "done"})],
      .image_row_bytes = image_row_bytes,
      .is_mutable = is_mutable,
      .is_shared = is_shared,
      .stage = stage};
}

Column make_column(Name role, u32 cell, bool reads_following_row, bool from_last_step,
                   bool first_step_only, u32 stack, Name number, u32 number_bytes) {
  return {.role = enum_named<Role>(
              role, {"copy", "sum", "discount", "lambda_return", "future", "future_steps"}),
          .cell = cell,
          .reads_following_row = reads_following_row,
          .from_last_step = from_last_step,
          .first_step_only = first_step_only,
          .stack = stack,
          .number = number_type(number, number_bytes)};
}

// (column, index)
using Place = std::pair<u32, u32>;
using MaybePlace = std::optional<Place>;
using Agent = std::pair<std::array<MaybePlace, 3>, std::array<bool, 3>>;

Element to_element(Place place) { return {place.first, place.second}; }

AgentFlags to_agent(const Agent& agent) {
  const auto flag = [&](size_t number) -> std::optional<Element> {
    if (!agent.first[number]) return std::nullopt;
    return to_element(*agent.first[number]);
  };
  return {flag(0), flag(1), flag(2), agent.second};
}

EndMark make_mark(Name kind, bool is_inverted, bool doubts_set_if_terminated,
                  bool doubts_unset_if_terminated, bool doubts_set_if_truncated,
                  bool is_stale_if_set, const std::vector<Place>& places) {
  EndMark mark{enum_named<EndMark::Kind>(kind, {"last_step", "first_step", "episode_id"}),
               is_inverted,
               doubts_set_if_terminated,
               doubts_unset_if_terminated,
               doubts_set_if_truncated,
               is_stale_if_set,
               {}};
  std::ranges::transform(places, std::back_inserter(mark.elements), to_element);
  return mark;
}

EndRules make_end_rules(const std::vector<Agent>& agents, const std::optional<Agent>& whole,
                        bool done_ends_all, std::vector<EndMark> marks,
                        std::optional<u32> continuous_cell) {
  EndRules rules{{}, {}, done_ends_all, std::move(marks), continuous_cell};
  std::ranges::transform(agents, std::back_inserter(rules.agents), to_agent);
  if (whole) rules.whole = to_agent(*whole);
  return rules;
}

ItemRules make_rules(Name item, u32 span, u32 stride, Name boundary, double gamma, double td_lambda,
                     bool advantage_priority, MaybeColumn reward, MaybeColumn value,
                     MaybeColumn next_value, MaybeColumn policy_version, EndRules ends) {
  return {.kind = enum_named<ItemKind>(item, {"step", "sequence", "episode"}),
          .span = span,
          .stride = stride,
          .boundary = enum_named<Boundary>(boundary, {"pad", "drop", "cross", "overhang"}),
          .gamma = gamma,
          .td_lambda = td_lambda,
          .advantage_priority = advantage_priority,
          .reward = reward,
          .value = value,
          .next_value = next_value,
          .policy_version = policy_version,
          .ends = std::move(ends)};
}

}  // namespace

void bind_layout(py::module_& module) {
  py::class_<Cell>(module, "Cell")
      .def(py::init(&make_cell), "storage"_a, "bytes"_a, "number"_a, "number_bytes"_a, "flag"_a,
           "image_row_bytes"_a, "is_mutable"_a = false, "is_shared"_a = false, "stage"_a = 0);
  py::class_<Column>(module, "Column")
      .def(py::init(&make_column), "role"_a, "cell"_a, "reads_following_row"_a, "from_last_step"_a,
           "first_step_only"_a, "stack"_a, "number"_a, "number_bytes"_a);
  py::class_<EndMark>(module, "EndMark")
      .def(py::init(&make_mark), "kind"_a, "is_inverted"_a, "doubts_set_if_terminated"_a,
           "doubts_unset_if_terminated"_a, "doubts_set_if_truncated"_a, "is_stale_if_set"_a,
           "elements"_a);
  py::class_<EndRules>(module, "EndRules")
      .def(py::init(&make_end_rules), "agents"_a, "whole"_a, "done_ends_all"_a, "marks"_a,
           "continuous_cell"_a);
  py::class_<ItemRules>(module, "ItemRules")
      .def(py::init(&make_rules), "item"_a, "span"_a, "stride"_a, "boundary"_a, "gamma"_a,
           "td_lambda"_a, "advantage_priority"_a, "reward"_a, "value"_a, "next_value"_a,
           "policy_version"_a, "ends"_a);
  py::class_<Layout, std::shared_ptr<Layout>>(module, "Layout")
      .def(py::init<std::vector<Cell>, std::vector<Column>, ItemRules>())
      .def_readonly("repeated_rows", &Layout::repeated_rows);
}

}  // namespace replaymesh::bindings
