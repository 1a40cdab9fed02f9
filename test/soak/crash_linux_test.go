//go:build soak

package soak

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/exampletest"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

const (
	nameCount = 4

	ownerVariable = "SOAK_OWNER"
)

// A fault is what happens in one cycle.
type fault string

const (
	noFault       fault = "none"
	killOwner     fault = "owner killed"
	killOne       fault = "one process killed"
	killEngines   fault = "engines killed"
	killTree      fault = "tree killed"
	terminateTree fault = "tree terminated"
	exhaustMemory fault = "memory exhausted"
	fillHostsDisk fault = "disk filled"
)

// Of each cyclesPerRound cycles, as many as there are faults get one.
const cyclesPerRound = 16

var faults = []fault{killOwner, killOne, killOne, killEngines, killTree, terminateTree, exhaustMemory, fillHostsDisk}

func (f fault) endsOwner() bool { return f == killOwner || f == killTree || f == terminateTree }

// A schedule gives the test and each owner the same faults.
type schedule struct {
	seed   uint64
	cycles int
}

// scheduleFromEnvironment reads SOAK_SEED and SOAK_CYCLES.
func scheduleFromEnvironment(t *testing.T) schedule {
	seed, seedErr := strconv.ParseUint(cmp.Or(os.Getenv("SOAK_SEED"), "1"), 10, 64)
	cycles, cyclesErr := strconv.Atoi(cmp.Or(os.Getenv("SOAK_CYCLES"), "2000"))
	require.NoError(t, errors.Join(seedErr, cyclesErr))
	return schedule{seed, cycles}
}

// at returns a cycle's fault, and a generator for its details.
func (s schedule) at(cycle int) (fault, *rand.Rand) {
	random := rand.New(rand.NewPCG(s.seed, uint64(cycle)))
	pick := random.IntN(cyclesPerRound)
	if pick >= len(faults) || cycle >= s.cycles-2*nameCount { // the last ones check what the others wrote
		return noFault, random
	}
	f := faults[pick]
	if f.endsOwner() && cycle >= s.cycles*85/100 {
		return killEngines, random // the last owner lives long, so that what it leaks adds up
	}
	return f, random
}

// TestKills runs owners, kills them or their sandboxes' processes, and checks each write that was acknowledged.
func TestKills(t *testing.T) {
	if ownerArgs := os.Getenv(ownerVariable); ownerArgs != "" {
		runAsOwner(t, strings.Split(ownerArgs, "\n"))
		return
	}
	disk := testenv.SmallDisk(t, 1<<30)
	k := faultInjector{
		T: t, schedule: scheduleFromEnvironment(t), disk: disk, stateDir: stateDirOn(disk), image: exampletest.Image(t),
		possible: map[string][]string{}, counts: map[string]int{},
	}
	k.removeAll()
	baseline := countHost(k.stateDir)
	for k.next < k.cycles && !t.Failed() {
		k.runOwner()
	}
	t.Log(k.counts)
	assert.Greater(t, k.counts["wrote"], k.cycles)
	assert.Greater(t, k.counts["found"], k.cycles)
	hostSettles(t, baseline, k.stateDir, k.removeAll)
}

func stateDirOn(disk testenv.Disk) string { return filepath.Join(disk.Dir, "state") }

// faultInjector runs owners, injects faults, and checks what the owners print.
type faultInjector struct {
	*testing.T
	schedule
	disk            testenv.Disk
	stateDir, image string
	next            int
	// possible holds the checksums that each file may have: the last acknowledged one, and any that was tried since.
	possible map[string][]string
	counts   map[string]int
}

func (k *faultInjector) removeAll() {
	m := open(k.T, k.stateDir)
	for n := range nameCount {
		for _, err := range []error{m.Remove(k.Context(), nameOf(n)), m.RemoveVolume(k.Context(), nameOf(n))} {
			require.True(k, err == nil || errors.Is(err, sandbox.ErrNotFound), err)
		}
	}
	_, err := m.Collect(k.Context())
	require.NoError(k, errors.Join(err, m.Close()))
}

func (k *faultInjector) runOwner() {
	cmd := exec.CommandContext(k.Context(), os.Args[0], "-test.run=^TestKills$", "-test.timeout=2h")
	cmd.Env = append(os.Environ(), fmt.Sprintf("%s=%s\n%s\n%d", ownerVariable, k.disk.Dir, k.image, k.next))
	cmd.Stderr = os.Stderr
	permits, inputErr := cmd.StdinPipe()
	output, outputErr := cmd.StdoutPipe()
	require.NoError(k, errors.Join(inputErr, outputErr, cmd.Start()))
	isKilled := false
	for lines := bufio.NewScanner(output); lines.Scan(); {
		var word, file, sum string
		var cycle int
		_, _ = fmt.Sscan(lines.Text(), &word, &cycle, &file, &sum) // only some lines have them all
		switch word {
		case "begin":
			k.next = cycle + 1
			isKilled = isKilled || k.injectFault(cycle, cmd.Process.Pid)
			if !isKilled {
				fmt.Fprintln(permits)
			}
		case "writing":
			k.possible[file] = append(k.possibleFor(file), sum)
		case "wrote":
			k.possible[file] = []string{sum}
		case "found":
			assert.Contains(k, k.possibleFor(file), sum, "cycle %d: %s is lost or wrong", cycle, file)
			k.possible[file] = []string{sum}
		case "failed":
			f, _ := k.at(cycle)
			assert.NotEqual(k, noFault, f, lines.Text())
		case "saved", "latest", "last-save":
		default:
			k.Log(lines.Text())
			continue
		}
		k.counts[word]++
	}
	if err := cmd.Wait(); !isKilled {
		require.NoError(k, err)
	}
	k.disk.Free(k.T) // the owner may have died while the disk was full
}

func (k *faultInjector) possibleFor(file string) []string {
	if sums, known := k.possible[file]; known {
		return sums
	}
	return []string{absent}
}

// injectFault sends the signals of the cycle's fault, and reports whether the owner is among the targets.
func (k *faultInjector) injectFault(cycle, owner int) bool {
	f, random := k.at(cycle)
	k.counts[string(f)]++
	if f == noFault || f == exhaustMemory || f == fillHostsDisk { // the owner brings those about
		return false
	}
	time.Sleep(time.Duration(random.IntN(200_000)) * time.Microsecond)
	// These are supervisors, runtimes, gVisor's kernel and gofer, agents and commands.
	targets, signal := testenv.Descendants(owner), syscall.SIGKILL
	switch {
	case f == killOwner:
		targets = []int{owner}
	case f == killOne && len(targets) > 0:
		targets = []int{targets[random.IntN(len(targets))]}
	case f == killTree:
		targets = append(targets, owner)
	case f == terminateTree:
		targets, signal = append(targets, owner), syscall.SIGTERM
	}
	random.Shuffle(len(targets), func(i, j int) { targets[i], targets[j] = targets[j], targets[i] })
	for _, pid := range targets {
		_ = syscall.Kill(pid, signal) // it may have ended with another
	}
	return f.endsOwner()
}

func nameOf(n int) string { return fmt.Sprint("soak", n) }
