package procstat

import (
	"fmt"
	"os"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestParse(t *testing.T) {
	const ordinary, dying, kthreadd = 4194304, 4195340, 2129984
	line := func(name, state string, flags, threads, pending int) string {
		return fmt.Sprintf("7 (%s) %s 3 7 5 0 -1 %d 0 0 0 0 1 2 30 400 20 0 %d 0 25 8192 9 "+
			"18446744073709551615 0 0 0 0 0 %d 0 0\n", name, state, flags, threads, pending)
	}
	for name, c := range map[string]struct {
		line                                string
		alive, stopped, killed, ofTheKernel bool
	}{
		"asleep":                       {line: line("sh", "S", ordinary, 1, 0), alive: true},
		"stopped":                      {line: line("sh", "T", ordinary, 1, 0), alive: true, stopped: true},
		"stopped by a tracer":          {line: line("sh", "t", ordinary, 1, 0), alive: true, stopped: true},
		"a zombie":                     {line: line("sh", "Z", ordinary, 1, 0)},
		"a zombie with living threads": {line: line("sh", "Z", ordinary, 2, 0), alive: true},
		"about to be killed":           {line: line("sh", "R", ordinary, 1, 256), alive: true, killed: true},
		"about to be interrupted":      {line: line("sh", "R", ordinary, 1, 2), alive: true},
		"dying of a signal":            {line: line("sh", "R", dying, 1, 0), alive: true, killed: true},
		"a kernel thread":              {line: line("kthreadd", "S", kthreadd, 1, 0), alive: true, ofTheKernel: true},
		"named like a kernel thread":   {line: line(") S 0 0 0 0 0 2129984", "S", ordinary, 1, 0), alive: true},
	} {
		want := Stat{
			Parent: 3, Session: 5, ResidentPages: 9, CPU: 4330 * time.Millisecond, Started: 250 * time.Millisecond,
			IsAlive: c.alive, IsStopped: c.stopped, IsKilled: c.killed, IsKernelThread: c.ofTheKernel,
		}
		assert.Equal(t, want, parse([]byte(c.line)), name)
	}
}

func TestRead(t *testing.T) {
	assert.Zero(t, Read(t.TempDir()), "a process that has gone")
	if runtime.GOOS == "linux" {
		own := Read("/proc/self")
		assert.True(t, own.IsAlive)
		assert.Equal(t, os.Getppid(), own.Parent)
	}
}
