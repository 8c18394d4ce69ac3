// Reading a table's steps back, as they were written.

#include "bindings/excerpts.hpp"
#include "store/step_merge.hpp"

namespace replaymesh::bindings {

void bind_steps(py::module_& module) {
  module.def("as_written", &as_written);
  py::class_<StepMerge>(module, "StepMerge")
      .def(py::init<std::shared_ptr<Layout>, size_t>())
      .def("gather", &StepMerge::gather)
      .def("feed",
           [](StepMerge& self, size_t source, py::handle batch, py::handle provenance) {
             self.feed(source, Borrowed(batch).bytes(), Borrowed(provenance).bytes());
           })
      .def("end", &StepMerge::end)
      .def("take",
           [](StepMerge& self, py::handle columns) {
             MergedSteps steps = self.take(columns_in(columns));
             const auto count = static_cast<py::ssize_t>(steps.episodes.size());
             return py::make_tuple(to_memoryview(std::move(steps.excerpt)),
                                   py::array_t<i64>(count, steps.episodes.data()),
                                   py::array_t<i64>(count, steps.indices.data()));
           })
      .def_property_readonly("has_guessed", &StepMerge::has_guessed);
}

}  // namespace replaymesh::bindings
