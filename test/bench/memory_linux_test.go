package bench

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

// withMemorySnapshot returns the engine with a snapshot to start from, in which a process holds size random bytes.
func (e engine) withMemorySnapshot(size int) engine { return e.startHolder(size).frozen().engine }

func (e engine) starting() benchSide {
	var sb sandbox.Sandbox
	return func() (_, _ func()) { return func() { sb = e.create() }, func() { e.close(sb) } }
}

// shareMemory is true of gVisor's stubs for one guest process, each of which reports all of it.
func shareMemory(a, b int) bool {
	const addressSpaces = 1 // KCMP_VM
	order, _, errno := unix.Syscall(unix.SYS_KCMP, uintptr(a), uintptr(b), addressSpaces)
	return errno == 0 && order == 0
}

// sumSmaps sums one figure of smaps_rollup over the address spaces of some processes, in MiB.
func sumSmaps(figure string, pids []int) (total float64) {
	for i, pid := range pids {
		if slices.ContainsFunc(pids[:i], func(earlier int) bool { return shareMemory(earlier, pid) }) {
			continue
		}
		_, rest, _ := strings.Cut(testenv.ReadProc(pid, "smaps_rollup"), "\n"+figure+":")
		var kibibytes float64
		_, _ = fmt.Sscan(rest, &kibibytes) // a process that has gone has none
		total += kibibytes / 1024
	}
	return total
}

func ownMemory() float64 {
	var stats runtime.MemStats
	debug.FreeOSMemory()
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc+stats.StackInuse) / mebibyte
}

// idleCost is each of many sandboxes' share of their processes' memory, and of this one's.
func (e engine) idleCost(count int) func() float64 {
	return func() float64 {
		before, ids := ownMemory(), []string(nil)
		for range count {
			sb := e.create()
			defer e.close(sb)
			e.exec(sb, runTrue)
			ids = append(ids, sb.Info().ID)
		}
		total := ownMemory() - before
		for _, id := range ids {
			total += sumSmaps("Pss", testenv.ProcessesOf(id))
		}
		return total / float64(count)
	}
}

func (r bareRuntime) idleCost(count int) func() float64 {
	return func() float64 {
		var ids []string
		for range count {
			id, _, remove := r.detach("run")
			defer remove()
			ids = append(ids, id)
		}
		var pids []int
		for _, id := range ids {
			pids = append(pids, r.processesOf(id)...)
		}
		slices.Sort(pids)
		return sumSmaps("Pss", slices.Compact(pids)) / float64(count)
	}
}

// processesOf finds runsc's gofer by the id in its arguments.
func (r bareRuntime) processesOf(id string) []int {
	text, err := r.command("state", id).Output()
	require.NoError(r.b, err)
	var state struct{ PID int }
	require.NoError(r.b, json.Unmarshal(text, &state))
	pids := append(testenv.Descendants(state.PID), state.PID)
	entries, err := os.ReadDir("/proc")
	require.NoError(r.b, err)
	for _, entry := range entries {
		pid, err := strconv.Atoi(filepath.Base(entry.Name()))
		if err == nil && strings.Contains(testenv.ReadProc(pid, "cmdline"), id) {
			pids = append(pids, pid)
		}
	}
	return pids
}

func BenchmarkIdleMemory(b *testing.B) {
	onEachEngine(b, func(b *testing.B, e engine) {
		count := sized(16, 1)
		comparedWith(e.program+" run").atMostMore(4).measure(b, "MiB", e.idleCost(count),
			e.bareRuntime("sleep", "3600").idleCost(count))
	})
}
