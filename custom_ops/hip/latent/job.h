// What a block of latent attention works on.
#pragma once

#include "hip/latent/key_tiles.h"
#include "hip/latent/params.h"

namespace kvfuse {

template <class QueryType, class RotaryType, class Stored, class OutputType, int kQueryHeads,
          int kLatentSize, int kRotarySize, bool kIsPaged, bool kIsMasked, bool kIsSelective,
          int kRowTiles, int kChannelParts, int kTileSlots, int kStages, bool kIsLined>
struct LatentForm {
  using Query = QueryType;
  using RotaryQuery = RotaryType;
  using Output = OutputType;
  using Where = Addressing<kIsPaged, 1>;
  static constexpr int kHeads = kQueryHeads, kLatent = kLatentSize, kRotary = kRotarySize;
  static constexpr int kSize = kLatent + kRotary, kParts = kChannelParts, kSlots = kTileSlots;
  static constexpr bool kMasked = kIsMasked, kSelective = kIsSelective;
  static constexpr bool kScaled = sizeof(Stored) == 1;
  static constexpr LatentBlock block() {
    return {kRowTiles, kParts, kSlots, kStages, kIsLined, int(kSize * sizeof(Stored)), kWave};
  }

  static KVFUSE_DEVICE auto tile_at(char* memory) {
    if constexpr (kIsLined) {
      return LinedKeys<Stored, kLatent, kSize, kParts, kSlots, kRowTiles == 4>{memory};
    } else {
      return PaddedKeys<Stored, kLatent, kSize, kParts, kSlots, block().key_stride()>{memory};
    }
  }
};

// The token of a packed row that has only one, or else -1. LocatePages reports wrong offsets.
KVFUSE_DEVICE int single_token_of(const Slots& slots, int row) {
  const int first = slots.offsets[row], end = slots.offsets[row + 1];
  return first >= 0 && first < slots.sizes.tokens && end == first + 1 ? first : -1;
}

// Some heads of some tokens of one row, and a split of the slots that they see.
template <class Form>
struct LatentJob {
  using Where = typename Form::Where;
  static constexpr int kRows = Form::block().rows(), kTurn = LatentSplits::kTurn;
  static constexpr int kHeadTiles = QueryTile(Form::kHeads, kRows).head_tiles;
  static constexpr int kHeadsEach = QueryTile(Form::kHeads, kRows).heads;
  static constexpr int kTokens = Form::kSelective ? 1 : QueryTile(Form::kHeads, kRows).tokens;

  const LatentParams& p;
  int first_head;
  TokenRun run;
  Span span{};
  int entries = 0, splits = 1;  // The slots, or the entries of `selected`, that the splits share.

  // A prompt's last tokens see the most, so they start first.
  KVFUSE_DEVICE explicit LatentJob(const LatentParams& params) : p(params) {
    const unsigned index = grid_size().x - 1 - own_block().x;
    first_head = index % kHeadTiles * kHeadsEach;
    if (takes_singles()) {
      const int row = index / kHeadTiles, token = single_token_of(p.slots, row);
      run = {row, 0, token >= 0, token, 1};
    } else {
      run = Where::template run<kTokens>(p.slots, index / kHeadTiles);
    }
  }

  KVFUSE_DEVICE Fault check() const { return Where::check(p.slots, run, span); }

  // With a span that is out of bounds, it has no slots.
  KVFUSE_DEVICE void see(Span given) {
    span = given;
    entries = Form::kSelective ? p.selected_count : seen_by((run.count - 1) * kHeadsEach);
    const bool is_left = Where::kPaged && p.rows == LatentRowSet::kOthers && run.row_tokens == 1;
    if (is_left || check().kind != FaultKind::kNone) entries = 0;
    splits = least(most(p.splits.usual, entries / LatentSplits::kLong), p.splits.count);
  }

  KVFUSE_DEVICE bool has(int row) const {
    return row < run.count * kHeadsEach && first_head + row % kHeadsEach < Form::kHeads;
  }
  KVFUSE_DEVICE Index token(int row) const { return run.row_start + run.first + row / kHeadsEach; }
  // Counted through all tokens.
  KVFUSE_DEVICE Index head(int row) const {
    return token(row) * Form::kHeads + first_head + row % kHeadsEach;
  }
  // Its place in LatentSplits.
  KVFUSE_DEVICE Index share(int row) const {
    const Index own = takes_singles() ? run.row * Form::kHeads + first_head + row : head(row);
    return own * p.splits.count + own_block().y;
  }
  KVFUSE_DEVICE int seen_by(int row) const {
    return least(span.start + run.first + row / kHeadsEach + 1, span.total);
  }

  // This split's n-th.
  KVFUSE_DEVICE int entry(unsigned n) const {
    return (n / kTurn * splits + own_block().y) * kTurn + n % kTurn;
  }
  KVFUSE_DEVICE int tiles() const {
    const int split = own_block().y, turns = most(parts_of(entries, kTurn) - split, 0);
    return split < splits ? parts_of(turns, splits) * (kTurn / Form::kSlots) : 0;
  }

  // What memory says of an entry. Nothing waits for it until `place`.
  struct Found {
    int slot = kNowhere, page = 0;
    unsigned char is_held = 1;
  };

  KVFUSE_DEVICE Found look_up(int entry) const {
    if (entry >= entries) return {};
    Found found{entry};
    if constexpr (Form::kSelective) {
      const Index given = p.selected[token(0) * p.selected_count + entry];
      if (given < 0 || given >= seen_by(0)) return {};
      found.slot = int(given);
    }
    if constexpr (Form::kMasked)
      found.is_held = reinterpret_cast<const unsigned char*>(
          p.occupied)[run.row * p.slots.sizes.page_size + found.slot];
    found.page = Where::page(p.slots, run.row, found.slot);
    return found;
  }

  // A wrong page has been reported.
  KVFUSE_DEVICE int place(const Found& found) const {
    if (found.slot == kNowhere || !found.is_held) return kNowhere;
    return Where::place_in(p.slots, found.page, found.slot);
  }

  KVFUSE_DEVICE const char* key(int place) const {
    const Index slot = Where::origin(p.slots, run.row, 0) + place;
    return static_cast<const char*>(p.keys) + slot * Form::block().key_bytes;
  }

 private:
  KVFUSE_DEVICE bool takes_singles() const {
    return Where::kPaged && p.rows == LatentRowSet::kSingles;
  }
};

}  // namespace kvfuse
