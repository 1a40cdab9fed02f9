//go:build linux

package guest

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/sys/procstat"
)

func TestAKillSelectsOnlyTheCommandsProcesses(t *testing.T) {
	// No signal is sent, so the pids need not exist. Their numbers are above any that Linux gives out.
	const root, member, otherCommand, unrelated = 1 << 23, 1<<23 + 1, 1<<23 + 2, 1<<23 + 3
	const ceiling, rootTag, otherTag, changedTag = 100, 99, 98, 5
	agentPID := os.Getpid()
	f := &forker{
		tagCeiling: ceiling,
		lastTag:    otherTag,
		waiting:    map[int]chan<- unix.WaitStatus{otherCommand: make(chan unix.WaitStatus)},
	}
	for name, c := range map[string]struct {
		stat procstat.Stat
		tag  uint64
		want bool
	}{
		"a member's child":      {procstat.Stat{Parent: member}, changedTag, true},
		"in the session":        {procstat.Stat{Parent: agentPID, Session: root}, changedTag, true},
		"a daemon with the tag": {procstat.Stat{Parent: agentPID, Session: unrelated}, rootTag, true},
		"another command's":     {procstat.Stat{Parent: agentPID, Session: unrelated}, otherTag, false},
		"a changed tag":         {procstat.Stat{Parent: agentPID, Session: unrelated}, changedTag, false},
		"a kernel thread":       {procstat.Stat{Parent: member, IsKernelThread: true}, rootTag, false},
	} {
		f.tagIsLocked = true
		tree := f.newProcessTree(process{pid: root, tag: rootTag})
		tree.members[member] = false // a zombie's children count too
		tree.readTag = func(int) uint64 { return c.tag }
		assert.Equal(t, c.want, tree.includes(unrelated, c.stat), name)
	}

	// Where tags can change, an orphan that no command accounts for is taken too. This process stands in for the
	// command, since the command's start time is read from /proc.
	f.tagIsLocked = false
	started := readStat(agentPID).Started
	for name, c := range map[string]struct {
		stat procstat.Stat
		tag  uint64
		want bool
	}{
		"a later orphan":        {procstat.Stat{Parent: agentPID, Started: started}, changedTag, true},
		"an earlier orphan":     {procstat.Stat{Parent: agentPID, Started: started - 1}, changedTag, false},
		"another command's tag": {procstat.Stat{Parent: agentPID, Started: started}, otherTag, false},
		"another session":       {procstat.Stat{Parent: agentPID, Started: started, Session: otherCommand}, 0, false},
		"not an orphan":         {procstat.Stat{Parent: otherCommand, Started: started}, changedTag, false},
	} {
		tree := f.newProcessTree(process{pid: agentPID, tag: rootTag})
		tree.readTag = func(int) uint64 { return c.tag }
		assert.Equal(t, c.want, tree.includes(unrelated, c.stat), name)
	}
}
