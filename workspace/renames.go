package workspace

import (
	"bytes"
	"context"
	"crypto/sha256"
	"hash/fnv"
	"path"
	"slices"

	"github.com/sandbox/sandbox/internal/store/merkle"
)

const (
	minSimilarity = 50
	// With more candidates than maxCompared, or in files larger than maxComparedSize, only exact renames are found.
	maxCompared     = 200
	maxComparedSize = 256 << 10
)

// findRenames joins removed and added files that have the same contents, or nearly.
func (c *Changes) findRenames(ctx context.Context, forest merkle.Forest) error {
	var removed, added []*change
	for _, ch := range c.list {
		switch {
		case !ch.isReadable(), ch.old.size()+ch.current.size() == 0:
		case !ch.current.exists():
			removed = append(removed, ch)
		case !ch.old.exists():
			added = append(added, ch)
		}
	}
	joinEqual(removed, added, path.Base)
	joinEqual(removed, added, func(string) string { return "" })
	err := joinSimilar(ctx, forest, removed, added)
	c.list = slices.DeleteFunc(c.list, func(ch *change) bool { return !ch.old.exists() && !ch.current.exists() })
	return err
}

// markRenamed merges the removal from into the addition to. That leaves from with no sides, for findRenames to drop.
func markRenamed(from, to *change, similarity int) {
	to.old = from.old
	to.similarity = similarity
	to.NeedsApproval = to.NeedsApproval || from.NeedsApproval
	from.old = side{}
}

// joinEqual pairs files that agree in their contents, and in a part of their paths.
func joinEqual(removed, added []*change, part func(path string) string) {
	type key struct {
		sum    [sha256.Size]byte
		isLink bool
		part   string
	}
	waiting := map[key][]*change{}
	for _, ch := range removed {
		if ch.old.exists() {
			k := key{ch.old.sum, ch.old.isLink(), part(ch.old.path)}
			waiting[k] = append(waiting[k], ch)
		}
	}
	for _, ch := range added {
		k := key{ch.current.sum, ch.current.isLink(), part(ch.current.path)}
		if !ch.old.exists() && len(waiting[k]) > 0 {
			markRenamed(waiting[k][0], ch, 100)
			waiting[k] = waiting[k][1:]
		}
	}
}

// joinSimilar pairs each added text file with the removed file that shares most of its lines, counted in bytes.
func joinSimilar(ctx context.Context, forest merkle.Forest, removed, added []*change) error {
	isSmallText := func(s side) bool { return s.exists() && !s.binary && !s.isLink() && s.size() <= maxComparedSize }
	removed = slices.DeleteFunc(removed, func(ch *change) bool { return !isSmallText(ch.old) })
	added = slices.DeleteFunc(added, func(ch *change) bool { return ch.old.exists() || !isSmallText(ch.current) })
	if len(removed) == 0 || max(len(removed), len(added)) > maxCompared {
		return nil
	}
	type holder struct {
		index int
		bytes int64
	}
	holders := map[uint64][]holder{}
	for i, ch := range removed {
		lines, err := bytesByLine(ctx, forest, ch.old)
		if err != nil {
			return err
		}
		for line, count := range lines {
			holders[line] = append(holders[line], holder{i, count})
		}
	}
	for _, ch := range added {
		lines, err := bytesByLine(ctx, forest, ch.current)
		if err != nil {
			return err
		}
		shared := make([]int64, len(removed))
		for line, count := range lines {
			for _, h := range holders[line] {
				shared[h.index] += min(count, h.bytes)
			}
		}
		var best *change
		most := minSimilarity - 1
		for i, from := range removed {
			similarity := int(100 * shared[i] / max(from.old.size(), ch.current.size()))
			if from.old.exists() && similarity > most {
				best = from
				most = similarity
			}
		}
		if best != nil {
			markRenamed(best, ch, min(most, 99))
		}
	}
	return nil
}

// bytesByLine returns how many bytes of a file each distinct line makes up, keyed by the line's hash.
func bytesByLine(ctx context.Context, forest merkle.Forest, s side) (map[uint64]int64, error) {
	var text bytes.Buffer
	err := s.copy(ctx, forest, &text)
	counts := map[uint64]int64{}
	hash := fnv.New64a()
	for line := range bytes.Lines(text.Bytes()) {
		hash.Reset()
		hash.Write(line)
		counts[hash.Sum64()] += int64(len(line))
	}
	return counts, err
}
