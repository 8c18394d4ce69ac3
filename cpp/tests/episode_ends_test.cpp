// The ends of episodes, and the doubts about them, as a write queue finds them.
#include "store/write_queue.hpp"
#include "tests/check.hpp"

using namespace replaymesh;

namespace {

// Episodes of steps with two columns: `done` for each of two agents, and a mark.
struct Writer {
  explicit Writer(u32 streams) : queue(layout(), streams, SIZE_MAX, 0), stream_count(streams) {}

  static std::shared_ptr<const Layout> layout() {
    std::vector<Cell> cells(2);
    cells[0].bytes = 2, cells[1].bytes = 1;
    std::vector<Column> columns(2);
    columns[1].cell = 1;
    ItemRules rules;
    rules.kind = ItemKind::kEpisode;
    for (u32 agent : {0, 1}) rules.ends.agents.push_back({{}, {}, Element{0, agent}, {}});
    rules.ends.marks.push_back({.kind = EndMark::kLastStep, .elements = {{1, 0}}});
    return std::make_shared<const Layout>(cells, columns, rules);
  }

  // An empty `marks` is an absent field.
  std::optional<Doubt> add(const std::vector<u8>& done, const std::vector<u8>& marks = {}) {
    const ColumnInput columns[] = {{done.data()}, {marks.empty() ? nullptr : marks.data()}};
    return queue.add({columns, done.size() / 2 / stream_count});
  }

  WriteQueue queue;
  size_t stream_count;
};

}  // namespace

TEST(an_episode_ends_with_the_last_agent_of_its_own_stream) {
  Writer writer(2);
  CHECK(!writer.add({1, 0, 0, 1}));
  CHECK(!writer.add({0, 1, 0, 1}));
  CHECK_EQ(writer.queue.item_count(), 1);
  CHECK(!writer.queue.in_episode(0) && writer.queue.in_episode(1));

  writer.queue.end_episodes(nullptr);
  CHECK(!writer.add({0, 1, 1, 0}));
  CHECK_EQ(writer.queue.item_count(), 2);
}

TEST(a_doubt_queues_nothing_and_comes_once) {
  Writer writer(1);
  const std::vector<u8> done{1, 0, 0, 0, 0, 1}, marks{0, 1, 0};
  CHECK(writer.add(done, marks).value().kind == Doubt::kUnseenEnd);
  CHECK_EQ(writer.queue.unfinished_steps(), 0);

  // The first agent's end was not kept either.
  CHECK(!writer.add({0, 1}));
  CHECK_EQ(writer.queue.item_count(), 0);
  writer.queue.end_episodes(nullptr);
  CHECK(!writer.add(done, marks));
  CHECK_EQ(writer.queue.item_count(), 2);
}

TEST(an_agent_that_has_ended_and_is_left_out_is_stored_as_ended) {
  const auto layout = Writer::layout();
  EpisodeEnds ends(*layout, 1);
  const u8 done[] = {0, 1, 0, 0}, present[] = {1, 0};
  const ColumnInput columns[] = {{done, nullptr, present}, {}};
  CHECK(!ends.read({columns, 2}));
  for (size_t index : {0, 1}) {
    Bytes values[] = {{done + 2 * index, 2}, {}};
    ends.restore_flags(index, values);
    CHECK(values[0][0] == 0 && values[0][1] == 1);
  }
}

TEST(a_mark_before_end_episodes_is_no_doubt) {
  Writer writer(1);
  CHECK(!writer.add({0, 0}, {1}));
  writer.queue.end_episodes(nullptr);
  CHECK(!writer.add({0, 0}, {1}));
  CHECK(writer.add({0, 0}).has_value());
}
