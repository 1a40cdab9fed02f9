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
	// Past these, only files that kept their contents are found to be renamed.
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

func join(from, to *change, similarity int) {
	to.old, to.similarity, to.NeedsApproval, from.old = from.old, similarity, to.NeedsApproval || from.NeedsApproval, side{}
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
		if k := (key{ch.old.sum, ch.old.isLink(), part(ch.old.path)}); ch.old.exists() {
			waiting[k] = append(waiting[k], ch)
		}
	}
	for _, ch := range added {
		if k := (key{ch.current.sum, ch.current.isLink(), part(ch.current.path)}); !ch.old.exists() && len(waiting[k]) > 0 {
			join(waiting[k][0], ch, 100)
			waiting[k] = waiting[k][1:]
		}
	}
}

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
			if similarity := int(100 * shared[i] / max(from.old.size(), ch.current.size())); from.old.exists() && similarity > most {
				best, most = from, similarity
			}
		}
		if best != nil {
			join(best, ch, min(most, 99))
		}
	}
	return nil
}

// bytesByLine says how much of a file each distinct line makes up.
func bytesByLine(ctx context.Context, forest merkle.Forest, s side) (map[uint64]int64, error) {
	var text bytes.Buffer
	err := s.copy(ctx, forest, &text)
	counts, hash := map[uint64]int64{}, fnv.New64a()
	for line := range bytes.Lines(text.Bytes()) {
		hash.Reset()
		hash.Write(line)
		counts[hash.Sum64()] += int64(len(line))
	}
	return counts, err
}
