package lifecycle

import (
	"cmp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	allEvents     = []event{claim, ready, beginReplace, cancelReplace, stop, hold, end, release}
	allOperations = []Operation{Read, Work, Save, SetName}
)

// TestTheTable has every state against every event and every operation. A dot is a refusal.
func TestTheTable(t *testing.T) {
	const want = `
		           claim    ready   begin     cancel  stop     hold end   release  read work save name
		starting   .        running .         .       .        .    ended .        read work save .
		pooled     starting .       .         .       .        .    ended .        read work save .
		running    .        .       replacing .       stopping .    ended .        read work save name
		replacing  .        .       .         running stopping .    ended .        read work save name
		stopping   .        .       .         .       .        held ended .        read .    save name
		held       .        .       .         .       .        .    ended .        read .    save name
		ended      .        .       .         .       .        .    .     released .    .    .    .
		released   .        .       .         .       .        .    .     .        .    .    .    .`
	rows := strings.Split(want, "\n")[2:]
	require.Len(t, table, len(rows))
	for _, row := range rows {
		cells := strings.Fields(row)
		state := State(cells[0])
		got := []string{cells[0]}
		for _, e := range allEvents {
			next, _ := state.after(e)
			got = append(got, cmp.Or(string(next), "."))
		}
		for _, op := range allOperations {
			cell := "."
			if state.Allows(op) {
				cell = string(op)
			}
			got = append(got, cell)
		}
		assert.Equal(t, cells, got)
	}
}

func TestASandboxThatStopsTakingWorkNeverTakesItAgain(t *testing.T) {
	for state, row := range table {
		for e, next := range row.next {
			assert.Contains(t, table, next)
			assert.False(t, !state.Allows(Work) && next.Allows(Work), "%s, then %s", state, e)
		}
	}
}
