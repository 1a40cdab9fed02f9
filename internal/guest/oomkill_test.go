//go:build linux

package guest

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/sandbox/sandbox/internal/sys/procstat"
)

func TestVictimsAreTheLargestAndThenThoseThatGrow(t *testing.T) {
	for name, c := range map[string]struct {
		before, now map[int]int
		want        []int
	}{
		"no process":          {},
		"the first kill":      {now: map[int]int{2: 90, 3: 100, 4: 95}, want: []int{3}},
		"a steady neighbour":  {map[int]int{2: 90}, map[int]int{2: 90, 3: 100}, []int{3}},
		"a small, new parent": {map[int]int{}, map[int]int{2: 5, 3: 100}, []int{3}},
		"many that grow": {
			map[int]int{2: 70, 3: 70, 4: 70, 5: 70}, map[int]int{2: 103, 3: 102, 4: 101, 5: 100}, []int{2, 3, 4},
		},
	} {
		var living []livingProcess
		for pid, pages := range c.now {
			living = append(living, livingProcess{pid: pid, Stat: procstat.Stat{ResidentPages: pages}})
		}
		assert.Equal(t, c.want, chooseVictims(living, c.before), name)
	}
}
