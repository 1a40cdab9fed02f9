package gitpatch

import (
	"slices"
	"sort"
)

const (
	// maxTable bounds the comparisons spent on finding the best edit of one stretch.
	maxTable = 1 << 16
	maxDepth = 8
)

// A pair is the numbers of a line that both texts have.
type pair struct{ old, current int }

// common finds lines to keep, in order. Short stretches get the best answer; long
// ones are split at lines that occur once on each side, so no input takes long.
func common(kept []pair, a, b []string, at pair, depth int) []pair {
	for len(a) > 0 && len(b) > 0 && a[0] == b[0] {
		kept, a, b, at = append(kept, at), a[1:], b[1:], pair{at.old + 1, at.current + 1}
	}
	tail := 0
	for ; len(a) > 0 && len(b) > 0 && a[len(a)-1] == b[len(b)-1]; tail++ {
		a, b = a[:len(a)-1], b[:len(b)-1]
	}
	switch {
	case len(a) == 0 || len(b) == 0:
	case len(a) <= maxTable/len(b):
		kept = longestCommon(kept, a, b, at)
	case depth < maxDepth:
		var done pair
		anchors := anchorsOf(a, b)
		if len(anchors) > 0 {
			anchors = append(anchors, pair{len(a), len(b)})
		}
		for _, next := range anchors {
			kept = common(kept, a[done.old:next.old], b[done.current:next.current], pair{at.old + done.old, at.current + done.current}, depth+1)
			done = next
		}
	}
	for i := range tail {
		kept = append(kept, pair{at.old + len(a) + i, at.current + len(b) + i})
	}
	return kept
}

func longestCommon(kept []pair, a, b []string, at pair) []pair {
	width := len(b) + 1
	lengths := make([]uint16, (len(a)+1)*width)
	for i := range slices.Backward(a) {
		for j := range slices.Backward(b) {
			if cell := i*width + j; a[i] == b[j] {
				lengths[cell] = lengths[cell+width+1] + 1
			} else {
				lengths[cell] = max(lengths[cell+width], lengths[cell+1])
			}
		}
	}
	for i, j := 0, 0; i < len(a) && j < len(b); {
		switch cell := i*width + j; {
		case a[i] == b[j]:
			kept, i, j = append(kept, pair{at.old + i, at.current + j}), i+1, j+1
		case lengths[cell+width] >= lengths[cell+1]:
			i++
		default:
			j++
		}
	}
	return kept
}

// anchorsOf returns the longest rising run of the lines that occur once in each text.
func anchorsOf(a, b []string) []pair {
	type tally struct{ inOld, inCurrent, where int }
	tallies := make(map[string]tally)
	for _, line := range a {
		tallies[line] = tally{inOld: tallies[line].inOld + 1}
	}
	for j, line := range b {
		if t, shared := tallies[line]; shared {
			tallies[line] = tally{t.inOld, t.inCurrent + 1, j}
		}
	}
	type link struct {
		pair
		before *link
	}
	ends := []*link{nil} // of the best run of each length
	for i, line := range a {
		if t := tallies[line]; t.inOld == 1 && t.inCurrent == 1 {
			length := sort.Search(len(ends), func(n int) bool { return n > 0 && ends[n].current > t.where })
			if length == len(ends) {
				ends = append(ends, nil)
			}
			ends[length] = &link{pair{i, t.where}, ends[length-1]}
		}
	}
	var run []pair
	for l := ends[len(ends)-1]; l != nil; l = l.before {
		run = append(run, l.pair)
	}
	slices.Reverse(run)
	return run
}
