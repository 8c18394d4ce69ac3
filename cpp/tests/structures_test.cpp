// The store's small structures, each against a slow and obvious model.

#include <numeric>
#include <set>

#include "store/deal.hpp"
#include "store/lazy_max.hpp"
#include "store/number.hpp"
#include "store/power.hpp"
#include "store/selector.hpp"
#include "store/sum_tree.hpp"
#include "tests/check.hpp"

using namespace replaymesh;

namespace {

// Pearson's test, with a bound that chance passes less than once in a million times.
void check_frequencies(const std::vector<double>& counts, const std::vector<double>& masses) {
  const double draws = std::accumulate(counts.begin(), counts.end(), 0.0);
  const double total = std::accumulate(masses.begin(), masses.end(), 0.0);
  double chi_square = 0, freedom = -1;
  for (size_t index = 0; index < masses.size(); ++index) {
    const double expected = draws * masses[index] / total;
    if (expected == 0) {
      CHECK_EQ(counts[index], 0);
      continue;
    }
    chi_square += (counts[index] - expected) * (counts[index] - expected) / expected;
    ++freedom;
  }
  CHECK(chi_square < freedom + 2 * std::sqrt(14 * freedom) + 28);
}

Slot add_item(ItemIndex& index, double priority) {
  const Slot slot = index.add(index.ids().next_arrival(0));
  index[slot].block = 1;
  index[slot].priority = priority;
  return slot;
}

template <class Map>
auto random_entry(Map& entries, Random& random) {
  return std::next(entries.begin(), static_cast<long>(random.next() % entries.size()));
}

}  // namespace

TEST(sum_tree_draws_in_proportion_to_mass) {
  Random random(1);
  for (u32 size : {1, 7, 8, 9, 64, 65, 700, 5000}) {
    SumTree tree;
    std::vector<double> masses(size), counts(size);
    for (u32 change = 0; change < 3 * size; ++change) {
      const auto leaf = static_cast<u32>(change < size ? change : random.next() % size);
      masses[leaf] = leaf > 0 && random.next() % 4 == 0 ? 0 : 0.5 + 4 * random.uniform();
      tree.set(leaf, masses[leaf]);
      if (change % 97 == 0) {
        CHECK_NEAR(tree.total(), std::accumulate(masses.begin(), masses.end(), 0.0), 1e-8);
      }
    }
    CHECK_EQ(tree.positive_count(), size - std::ranges::count(masses, 0.0));
    std::vector<u32> leaves(200'003);
    tree.draw(random, leaves);
    for (u32 leaf : leaves) ++counts.at(leaf);
    check_frequencies(counts, masses);
  }
}

TEST(sum_tree_draws_the_leaf_that_a_walk_along_the_masses_reaches) {
  Random random(7);
  SumTree tree;
  // Whole numbers, so that no sum is rounded.
  std::vector<double> reached;
  for (u32 leaf = 0; leaf < 3000; ++leaf) {
    tree.set(leaf, static_cast<double>(random.next() % 3));
    reached.push_back(tree.mass(leaf) + (leaf ? reached.back() : 0));
  }
  for (size_t count : {1, 2, 3, 127, 128, 129, 1001}) {
    Random same = random;
    std::vector<u32> leaves(count);
    tree.draw(random, leaves);
    for (u32 leaf : leaves) {
      const double target = same.uniform() * reached.back();
      CHECK_EQ(leaf, std::ranges::upper_bound(reached, target) - reached.begin());
    }
  }
}

TEST(sum_tree_keeps_no_trace_of_a_huge_mass) {
  Random random(2);
  SumTree tree;
  tree.set(1000, 1e-200);
  for (int round = 0; round < 10'000; ++round) {
    const auto leaf = static_cast<u32>(random.next() % 1000);
    tree.set(leaf, 1e190 * random.uniform());
    if (round % 3 == 0) tree.total();
    tree.set(leaf, 0);
  }
  CHECK_EQ(tree.total(), 1e-200);
  std::vector<u32> leaves(1000);
  tree.draw(random, leaves);
  CHECK_EQ(std::ranges::count(leaves, 1000u), 1000);
}

TEST(sum_tree_never_draws_a_zero_beside_the_smallest_masses) {
  Random random(3);
  SumTree tree;
  tree.set(200, 0);
  tree.set(17, 5e-324);
  tree.set(90, 5e-324);
  std::vector<u32> leaves(1000);
  tree.draw(random, leaves);
  for (u32 leaf : leaves) CHECK(leaf == 17 || leaf == 90);
}

TEST(ordered_selectors_pick_what_a_search_finds) {
  using enum Selection;
  for (auto make : {make_sampler, make_remover}) {
    for (Selection order : {kFifo, kLifo, kHighest, kLowest}) {
      Random random(4);
      ItemIndex index(std::make_shared<IdCounter>(), 3);
      const auto selector = make(order, index);
      std::map<u64, double> priorities;
      for (int round = 0; round < 3000; ++round) {
        const double priority = static_cast<double>(random.next() % 9) - 4;
        const u64 action = priorities.size() < 2 ? 0 : random.next() % (round < 800 ? 4 : 5);
        const Slot slot = action < 2 ? add_item(index, priority)
                                     : index.find(random_entry(priorities, random)->first);
        if (action < 3) {
          priorities[index.id_of(slot)] = index[slot].priority = priority;
          selector->put(slot, 1);
        } else {
          priorities.erase(index.id_of(slot));
          selector->erase(slot);
          index.erase(slot);
        }
        std::pair<u64, double> best = *priorities.begin();
        for (const auto& entry : priorities) {
          const bool is_better = order == kLifo ||
                                 (order == kHighest && entry.second > best.second) ||
                                 (order == kLowest && entry.second < best.second);
          if (is_better) best = entry;
        }
        Slot picked = kNoSlot;
        selector->pick(random, {&picked, 1});
        CHECK_EQ(index.id_of(picked), best.first);
        CHECK_EQ(selector->candidates(), priorities.size());
      }
    }
  }
}

TEST(random_selectors_pick_by_the_weights_that_they_report) {
  for (Selection selection : {Selection::kPrioritized, Selection::kUniform}) {
    Random random(5);
    ItemIndex index(std::make_shared<IdCounter>(), 3);
    const auto selector = make_sampler(selection, index);
    std::vector<double> weights(40), counts(40);
    for (Slot slot = 0; slot < 40; ++slot) {
      selector->put(add_item(index, 0), slot % 5);
      if (slot % 7 == 0) selector->erase(slot);
      weights[slot] = slot % 7 == 0 ? 0 : selection == Selection::kUniform ? 1 : slot % 5;
      CHECK_EQ(selector->weight(slot), weights[slot]);
    }
    CHECK_EQ(selector->total_weight(), std::accumulate(weights.begin(), weights.end(), 0.0));
    std::vector<Slot> slots(100'000);
    selector->pick(random, slots);
    for (Slot slot : slots) ++counts.at(slot);
    check_frequencies(counts, weights);
  }
}

TEST(a_uniform_remover_picks_each_of_its_items_equally_often) {
  Random random(8);
  ItemIndex index(std::make_shared<IdCounter>(), 0);
  const auto remover = make_remover(Selection::kUniform, index);
  std::vector<double> weights(50), counts(50);
  for (int round = 0; round < 2000; ++round) {
    const Slot slot = random.below(50);
    weights[slot] = random.below(2);
    weights[slot] > 0 ? remover->put(slot, slot % 5) : remover->erase(slot);
    CHECK_EQ(remover->total_weight(), std::accumulate(weights.begin(), weights.end(), 0.0));
  }
  std::vector<Slot> slots(100'000);
  remover->pick(random, slots);
  for (Slot slot : slots) ++counts.at(slot);
  check_frequencies(counts, weights);
}

TEST(item_index_agrees_with_a_map) {
  for (int page_bits : {0, 3, 8}) {
    Random random(6);
    const auto counter = std::make_shared<IdCounter>(IdCounter{(u64{255} << kIdCounterBits) + 5});
    ItemIndex index(counter, page_bits), other_table(counter, 3);
    std::map<u64, Slot> live;
    std::set<u64> used;
    u64 newest = 0;
    for (int round = 0; round < 6000; ++round) {
      const bool grows = round / 500 % 2 == 0;
      if (live.empty() || random.next() % 10 < (grows ? 7u : 2u)) {
        const Slot slot = add_item(index, 0);
        CHECK(index.id_of(slot) > newest && used.insert(index.id_of(slot)).second);
        live[newest = index.id_of(slot)] = slot;
      } else {
        const auto leaving = random.next() % 2 ? live.begin() : random_entry(live, random);
        index.erase(leaving->second);
        live.erase(leaving);
      }
      if (round % 50 == 0) CHECK(used.insert(other_table.id_of(add_item(other_table, 0))).second);

      CHECK_EQ(index.size(), live.size());
      CHECK(index.next_id() > newest);
      if (!live.empty()) CHECK_EQ(index.oldest(), live.begin()->second);
      const u64 id = newest - random.next() % 600;
      CHECK_EQ(index.find(id), live.contains(id) ? live[id] : kNoSlot);
    }
    CHECK(index.slot_count() < used.size());
  }
}

TEST(item_index_takes_logged_ids_in_any_order) {
  ItemIndex index(std::make_shared<IdCounter>(), 3);
  for (u64 id : {500, 21, 503, 17, 499}) {
    index[index.add_with_id(id, id)].block = 1;
    CHECK_EQ(index.id_of(index.find(id)), id);
    CHECK(index.id_of(index.oldest()) <= id);
  }
  CHECK_EQ(index.id_of(index.oldest()), 17);
  CHECK(index.id_of(add_item(index, 0)) > 503);
}

TEST(items_are_in_order_of_arrival_however_they_come_and_go) {
  for (int page_bits : {0, 8}) {
    Random random(7);
    ItemIndex index(std::make_shared<IdCounter>(), page_bits);
    std::map<u64, Slot> live;
    u64 wanted = 0, id = 0;
    for (int round = 0; round < 30'000; ++round) {
      if (live.empty() || random.next() % 10 < (round / 5000 % 2 ? 2u : 8u)) {
        // Stretches of neighbouring ids and arrivals, as a log has them, starting anywhere.
        if (random.next() % 20 == 0) wanted = random.next() % (round + 99) * kArrivalStep;
        if (random.next() % 20 == 0) id = random.next() % 9000;
        while (index.find(++id) != kNoSlot) continue;
        u64 arrival = wanted += kArrivalStep;
        while (live.contains(arrival)) ++arrival;
        index[live[arrival] = index.add_with_id(id, wanted)].block = 1;
      } else {
        auto leaving = live.lower_bound(random.next() % (round + 99) * kArrivalStep);
        if (leaving == live.end()) leaving = live.begin();
        index.erase(leaving->second);
        live.erase(leaving);
      }
      if (round % 100 > 0 || live.empty()) continue;
      CHECK_EQ(index.oldest(), live.begin()->second);
      const u64 begin = round % 200 ? random_entry(live, random)->first : 0;
      auto expected = live.lower_bound(begin);
      CHECK_EQ(index.count_older(begin), std::distance(live.begin(), expected));
      index.for_each_by_age(begin, [&](Slot slot) {
        CHECK(expected != live.end() && expected->second == slot);
        CHECK_EQ(index.arrival_of(slot), (expected++)->first);
        return true;
      });
      CHECK(expected == live.end());
    }
  }
}

TEST(lazy_max_follows_values_that_rise_and_fall) {
  Random random(7);
  LazyMax lazy;
  std::map<size_t, double> values;
  const auto value_at = [&](size_t index) {
    return values.contains(index) ? values[index] : LazyMax::kNone;
  };
  CHECK_EQ(lazy.highest(value_at), LazyMax::kNone);
  for (size_t round = 1; round < 2500; ++round) {
    const auto highest = [&] {
      return std::ranges::max_element(values, {}, [](auto& entry) { return entry.second; });
    };
    const u64 action = values.empty() ? 0 : random.next() % 5;
    // The range widens, so that the tree gains levels while it holds values.
    const size_t index = action < 2   ? random.next() % (round * round / 8 + 1)
                         : action < 4 ? highest()->first
                                      : random_entry(values, random)->first;
    if (action < 3) {
      lazy.raise(index, values[index] = static_cast<double>(random.next() % 200) - 100);
    } else {
      values.erase(index);
    }
    if (random.next() % 3) continue;
    CHECK_EQ(lazy.highest(value_at), values.empty() ? LazyMax::kNone : highest()->second);
  }
}

TEST(dealt_rows_have_the_right_chances_in_every_place) {
  const std::vector<double> shares{0.01, 3, 0.5, 1e-300, 1.49};
  for (size_t batch_size : {1, 3, 64}) {
    const size_t batches = 5000;
    const Deal deal = deal_rows(shares, batch_size, batches, 8);
    for (size_t owner = 0; owner < shares.size(); ++owner) {
      CHECK_EQ(std::ranges::count(deal.owners, owner), deal.counts[owner]);
      const auto in_first =
          std::count(deal.owners.begin(), deal.owners.begin() + batch_size, owner);
      CHECK_NEAR(in_first, batch_size * shares[owner] / 5, 1);
    }
    for (size_t place : {size_t{0}, batch_size - 1}) {
      std::vector<double> counts(shares.size());
      for (size_t batch = 0; batch < batches; ++batch)
        ++counts[deal.owners[batch * batch_size + place]];
      check_frequencies(counts, shares);
    }
  }
}

TEST(short_floats_have_their_known_values) {
  CHECK_EQ(read_short_float(0x3c00, 10), 1.0);
  CHECK_EQ(read_short_float(0xc100, 10), -2.5);
  CHECK_EQ(read_short_float(0x7bff, 10), 65504.0);
  CHECK_EQ(read_short_float(0x0001, 10), 0x1p-24);
  CHECK_EQ(read_short_float(0xfc00, 10), -INFINITY);
  CHECK(std::isnan(read_short_float(0x7c01, 10)));
  for (u32 bits = 0; bits < 0x10000; ++bits) {
    // A bfloat16 is the upper half of a float.
    const double expected = std::bit_cast<float>(bits << 16);
    const double actual = read_short_float(static_cast<std::uint16_t>(bits), 7);
    CHECK(actual == expected || (std::isnan(actual) && std::isnan(expected)));
  }
}

TEST(short_floats_round_to_the_nearest_and_ties_to_even) {
  for (int fraction_bits : {7, 10}) {
    const auto value = [&](int bits) { return read_short_float(bits, fraction_bits); };
    const int infinity = 0x7fff >> fraction_bits << fraction_bits;
    for (int bits = 0; bits < infinity; ++bits) {
      const double gap =
          bits + 1 < infinity ? value(bits + 1) - value(bits) : value(bits) - value(bits - 1);
      const double middle = value(bits) + gap / 2;
      CHECK_EQ(to_short_float(-value(bits), fraction_bits), bits | 0x8000);
      CHECK_EQ(to_short_float(std::nextafter(middle, 0), fraction_bits), bits);
      CHECK_EQ(to_short_float(middle, fraction_bits), bits + bits % 2);
      CHECK_EQ(to_short_float(std::nextafter(middle, INFINITY), fraction_bits), bits + 1);
    }
    CHECK_EQ(to_short_float(1e308, fraction_bits), infinity);
    CHECK_EQ(to_short_float(5e-324, fraction_bits), 0);
    CHECK(std::isnan(value(to_short_float(NAN, fraction_bits))));
  }
}

TEST(integers_keep_their_sign_at_every_width) {
  const u8 ones[8] = {255, 255, 255, 255, 255, 255, 255, 255};
  for (u32 bytes : {1, 2, 4, 8}) CHECK_EQ(read_integer({NumberKind::kSigned, bytes}, ones), -1);
  CHECK_EQ(read_integer({NumberKind::kUnsigned, 1}, ones), 255);
  CHECK_EQ(read_integer({NumberKind::kUnsigned, 4}, ones), 4294967295);
}

TEST(powers_agree_with_the_standard_library) {
  Random random(8);
  for (double exponent : {0.0, 0.01, 0.4, 0.6, 1.0, 2.5, 5.0, 6.0, 40.0}) {
    // With the first set of values, all take the fast way.
    for (double odd_one : {1.0, 0.0, 5e-324, 1e-51, 2e50}) {
      std::vector<double> values{odd_one, 1e-50, 1e50, std::sqrt(2.0), std::sqrt(0.5)};
      while (values.size() < 2003) values.push_back(std::pow(10, 100 * random.uniform() - 50));
      std::vector<double> raised = values;
      raise_all(raised, exponent);
      for (size_t index = 0; index < values.size(); ++index) {
        const double wanted = std::pow(values[index], exponent);
        if (raised[index] != wanted) CHECK_NEAR(raised[index] / wanted, 1, 2e-13);
      }
    }
  }
}

TEST(short_copies_move_their_bytes_and_no_others) {
  for (size_t count = 0; count < 200; ++count) {
    std::vector<u8> from(count), to(count);
    std::iota(from.begin(), from.end(), u8{1});
    copy_few_bytes(to.data(), from.data(), count);
    CHECK(to == from);
  }
}
