// Decides which of a writer's steps end their episodes, and notices fields that disagree.
//
// Only writers do this. What they decide is in each row's flags, so a stored step keeps its meaning
// under any later rule.
#pragma once

#include "store/layout.hpp"
#include "store/steps_input.hpp"

namespace replaymesh {

// A sign that the table misreads its steps. A right program can give the same, so it is no error.
struct Doubt {
  enum Kind : u8 {
    // A mark shows an end, and the stream goes on with the same episode.
    kUnseenEnd,
    // A mark shows a truncation at a step that counts as terminated, or the reverse.
    kOtherEnd,
    // A mark that is 0 at an end is shown from an n-step item's first step.
    kStaleMask,
    // Within an episode, a step does not start from the `next_` value of the one before.
    kJump,
  } kind;
  // In EndRules::marks. Unused for kJump.
  u32 mark = 0;
};

class EpisodeEnds {
 public:
  EpisodeEnds(const Layout& layout, u32 streams);

  // Works out the steps' flags, and changes no stream. It stops at the first doubt of each kind
  // that it ever has; the caller may then read the same steps again.
  std::optional<Doubt> read(const StepsInput& input);
  // kTerminated and kTruncated, for a step of the input last read.
  u8 flags(const StepsInput& input, size_t index) const {
    return is_plain_ ? own_flags(input, index) : flags_[index];
  }
  // Sets the flags of agents that ended earlier and that this step leaves out, so that an item
  // which shows this step's flags still has them. Call it for the steps in order.
  void restore_flags(size_t index, std::span<Bytes> values) {
    if (restored_ < absent_flags_.size()) restore_absent_flags(index, values);
  }
  // The steps last read are being queued.
  void commit() {
    if (!is_plain_) std::swap(now_, next_);
  }
  // end_episode() was called.
  void cut(u32 stream);

 private:
  static constexpr u32 kNoMark = UINT32_MAX;
  // Beside kTerminated and kTruncated in an agent's state: it has had a step in this episode.
  static constexpr u8 kSeen = 1;

  struct Stream {
    bool in_episode = false;
    // The mark that called the last step an end, if the flags did not.
    u32 unseen_mark = kNoMark;
    std::optional<i64> episode_id;
  };
  struct State {
    std::vector<Stream> streams;
    // By stream, then by agent.
    std::vector<u8> agents;
  };

  // The flags that have a bit of their own in the row, and so are always stored as written.
  u8 own_flags(const StepsInput& input, size_t index) const {
    const auto has = [&](int column) {
      const u8* data = column < 0 ? nullptr : input.columns[column].data;
      return data && data[index];
    };
    return (has(terminated_) ? kTerminated : 0) | (has(truncated_) ? kTruncated : 0);
  }
  const u8* address(const StepsInput& input, size_t index, Element element) const;
  std::optional<bool> is_true(const StepsInput& input, size_t index,
                              const std::optional<Element>& element) const;
  std::optional<bool> is_set(const StepsInput& input, size_t index, const EndMark& mark) const;
  u8 state_of(const StepsInput& input, size_t index, const AgentFlags& agent) const;
  u8 agents_flags(const StepsInput& input, size_t index, std::span<u8> agents);
  void note_absent_flags(const StepsInput& input, size_t index, const AgentFlags& agent, u8 state);
  void restore_absent_flags(size_t index, std::span<Bytes> values);
  std::optional<Doubt> compare_marks(const StepsInput& input, size_t index, u8 flags,
                                     Stream& stream) const;

  const Layout* layout_;
  int terminated_ = -1, truncated_ = -1;
  // Whether own_flags() says everything, so that there is no state.
  bool is_plain_;
  // A bit for each kind of doubt that has been returned.
  u32 raised_ = 0;
  State now_, next_;
  std::vector<u8> flags_;
  // By step: the flags that restore_flags() sets, how many it has set, and their columns' values.
  std::vector<std::pair<size_t, Element>> absent_flags_;
  size_t restored_ = 0;
  std::vector<std::vector<u8>> restored_values_;
};

}  // namespace replaymesh
