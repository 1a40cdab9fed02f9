//go:build linux

package guest

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestOnlyTheWorkloadsProcessesAreLiving(t *testing.T) {
	const ordinary, kthreadd = 4194304, 2129984
	stat := func(name, state string, flags, threads int) string {
		return fmt.Sprintf("7 (%s) %s 3 7 5 0 -1 %d 0 0 0 0 0 1 0 0 20 0 %d 0 25 8192 9 0\n", name, state, flags, threads)
	}
	running := procStat{pid: 7, parent: 3, session: 5, residentPages: 9}
	stopped := running
	stopped.stopped = true
	for name, c := range map[string]struct {
		stat string
		want procStat
	}{
		"asleep":                       {stat("sh", "S", ordinary, 1), running},
		"stopped":                      {stat("sh", "T", ordinary, 1), stopped},
		"stopped by a tracer":          {stat("sh", "t", ordinary, 1), stopped},
		"a zombie with living threads": {stat("sh", "Z", ordinary, 2), running},
		"named like a kernel thread":   {stat(") S 0 0 0 0 0 2129984", "S", ordinary, 1), running},
		"a kernel thread":              {stat: stat("kthreadd", "S", kthreadd, 1)},
		"a zombie":                     {stat: stat("sh", "Z", ordinary, 1)},
		"gone":                         {},
	} {
		got, ok := parseLiving(7, []byte(c.stat))
		assert.Equal(t, c.want, got, name)
		assert.Equal(t, c.want != procStat{}, ok, name)
	}
}
