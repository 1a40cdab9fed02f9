package gitpatch

import (
	"bufio"
	"fmt"
	"slices"
	"strings"
)

const contextLines = 3

// An edit replaces the lines between two places.
type edit struct{ from, to pair }

func editsOf(a, b []string) (edits []edit) {
	var next pair
	for _, kept := range append(common(nil, a, b, pair{}, 0), pair{len(a), len(b)}) {
		if kept != next {
			edits = append(edits, edit{next, kept})
		}
		next = pair{kept.old + 1, kept.current + 1}
	}
	return edits
}

func writeHunks(w *bufio.Writer, old, current string) {
	a, b := slices.Collect(strings.Lines(old)), slices.Collect(strings.Lines(current))
	for edits := editsOf(a, b); len(edits) > 0; {
		count := 1
		for count < len(edits) && edits[count].from.old-edits[count-1].to.old <= 2*contextLines {
			count++
		}
		first, last := edits[0].from, edits[count-1].to
		before, after := min(contextLines, first.old), min(contextLines, len(a)-last.old)
		fmt.Fprintf(w, "@@ -%s +%s @@\n", span(first.old-before, last.old+after), span(first.current-before, last.current+after))
		at := first.old - before
		for _, e := range edits[:count] {
			writeLines(w, ' ', a[at:e.from.old])
			writeLines(w, '-', a[e.from.old:e.to.old])
			writeLines(w, '+', b[e.from.current:e.to.current])
			at = e.to.old
		}
		writeLines(w, ' ', a[at:at+after])
		edits = edits[count:]
	}
}

func span(start, end int) string {
	return fmt.Sprintf("%d,%d", min(start+1, end), end-start)
}

func writeLines(w *bufio.Writer, mark byte, lines []string) {
	for _, line := range lines {
		if fmt.Fprintf(w, "%c%s", mark, line); !strings.HasSuffix(line, "\n") {
			fmt.Fprint(w, "\n\\ No newline at end of file\n")
		}
	}
}
