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
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/exampletest"
	"github.com/sandbox/sandbox/internal/testenv"
	"github.com/sandbox/sandbox/snapshot"
)

const (
	cycles = 1000
	// The owner of the last cycles is not killed, so that what it leaks adds up.
	calmCycles = 300
	names      = 4

	ordersVariable = "SOAK_OWNER"
)

// TestKills runs owners, and kills them or their sandboxes' processes.
// SOAK_SEED picks other victims and moments.
func TestKills(t *testing.T) {
	if orders := os.Getenv(ordersVariable); orders != "" {
		own(t, strings.Split(orders, "\n"))
		return
	}
	testenv.NeedRoot(t)
	seed, err := strconv.ParseUint(cmp.Or(os.Getenv("SOAK_SEED"), "1"), 10, 64)
	require.NoError(t, err)
	k := killer{T: t, random: rand.New(rand.NewPCG(seed, 0)), stateDir: testenv.TempDir(t), image: exampletest.Image(t), counts: map[string]int{}}
	k.removeAll()
	baseline := countHost(k.stateDir)
	for k.next < cycles && !t.Failed() {
		k.runOwner()
	}
	t.Log(k.counts)
	assert.Greater(t, k.counts["saved"], cycles/3)
	hostSettles(t, baseline, k.stateDir, k.removeAll)
}

type killer struct {
	*testing.T
	random          *rand.Rand
	stateDir, image string
	next            int
	acknowledged    [names]int
	counts          map[string]int
}

func (k *killer) removeAll() {
	m := open(k.T, k.stateDir)
	for n := range names {
		for _, err := range []error{m.Remove(k.Context(), nameOf(n)), m.RemoveVolume(k.Context(), nameOf(n))} {
			require.True(k, err == nil || errors.Is(err, sandbox.ErrNotFound), err)
		}
	}
	_, err := m.Collect(k.Context())
	require.NoError(k, errors.Join(err, m.Close()))
}

func (k *killer) runOwner() {
	cmd := exec.CommandContext(k.Context(), os.Args[0], "-test.run=^TestKills$", "-test.timeout=1h")
	cmd.Env, cmd.Stderr = append(os.Environ(), fmt.Sprintf("%s=%s\n%s\n%d", ordersVariable, k.stateDir, k.image, k.next)), os.Stderr
	output, err := cmd.StdoutPipe()
	require.NoError(k, errors.Join(err, cmd.Start()))
	killed := false
	for lines := bufio.NewScanner(output); lines.Scan(); {
		var word string
		var cycle, file, volume int
		_, _ = fmt.Sscan(lines.Text(), &word, &cycle, &file, &volume) // only some lines have them all
		switch word {
		case "begin":
			k.next = cycle + 1
			killed = killed || k.strike(cycle, cmd.Process)
		case "found":
			assert.GreaterOrEqual(k, min(file, volume), k.acknowledged[cycle%names], "cycle %d: an acknowledged save was lost", cycle)
		case "saved":
			k.acknowledged[cycle%names] = cycle
		case "failed", "latest", "last-save":
		default:
			k.Log(lines.Text())
			continue
		}
		k.counts[word]++
	}
	if err := cmd.Wait(); !killed {
		require.NoError(k, err)
	}
}

// strike reports whether the victim is the owner.
func (k *killer) strike(cycle int, owner *os.Process) bool {
	fate, pause, pick := k.random.IntN(10), time.Duration(k.random.IntN(150_000))*time.Microsecond, k.random.Int()
	if fate > 2 || cycle >= cycles-10 {
		return false
	}
	time.Sleep(pause)
	if fate == 0 && cycle < cycles-calmCycles {
		k.counts["owner killed"]++
		return owner.Kill() == nil
	}
	// These are supervisors, runtimes, gVisor's kernel and gofer, agents and commands.
	if victims := testenv.Descendants(owner.Pid); len(victims) > 0 {
		k.counts["other killed"]++
		testenv.Kill(victims[pick%len(victims)])
	}
	return false
}

func nameOf(n int) string { return fmt.Sprint("soak", n) }

func own(t *testing.T, orders []string) {
	first, err := strconv.Atoi(orders[2])
	require.NoError(t, err)
	m := open(t, orders[0])
	defer m.Close()
	for _, r := range m.Recovered() {
		fmt.Println(map[bool]string{true: "latest", false: "last-save"}[r.Latest])
	}
	_, err = m.Providers(t.Context())
	require.NoError(t, err)
	baseline := countOwn()
	pool, err := m.NewPool(t.Context(), sandbox.PoolConfig{Min: 1, Spec: sandbox.Spec{Isolation: sandbox.Container, Image: orders[1], Limits: limits}})
	require.NoError(t, err)
	for cycle := first; cycle < cycles; cycle++ {
		fmt.Println("begin", cycle)
		if sb, err := pool.Claim(t.Context(), sandbox.Claim{}); err == nil {
			sb.Close()
		}
		if err := count(t, m, orders[1], cycle); err != nil {
			fmt.Println("failed", cycle)
			require.False(t, errors.Is(err, sandbox.ErrInUse) || errors.Is(err, snapshot.ErrCorrupt) || errors.Is(err, sandbox.ErrOverBudget), err)
		} else {
			fmt.Println("saved", cycle)
		}
	}
	require.NoError(t, pool.Close())
	settles(t, baseline, countOwn)
}

// count reads the number that a name and its volume have, and saves this cycle's in both.
func count(t *testing.T, m *sandbox.Manager, image string, cycle int) error {
	name := nameOf(cycle % names)
	spec := sandbox.Spec{
		Name: name, Persistence: sandbox.Filesystem, Image: image, Limits: limits, Mounts: []sandbox.Mount{{Path: "/v", Volume: name}},
		Isolation: []sandbox.Isolation{sandbox.Container, sandbox.UserKernel, sandbox.Container}[cycle%3],
	}
	sb, err := m.Resume(t.Context(), name, spec)
	if errors.Is(err, sandbox.ErrNotFound) {
		sb, err = m.Create(t.Context(), spec)
	}
	if err != nil {
		return err
	}
	defer sb.Close()
	result, err := sb.Exec(t.Context(), shell(fmt.Sprintf(`set -e; for f in /count /v/count; do
		last=0; if [ -e $f ]; then read last <$f; fi; echo $last
		echo %d >$f.new; mv $f.new $f
	done`, cycle)))
	if err != nil || result.ExitCode != 0 {
		return errors.Join(err, fmt.Errorf("exit status %d", result.ExitCode))
	}
	fmt.Println("found", cycle, strings.Join(strings.Fields(string(result.Stdout)), " "))
	return sb.Pause(t.Context())
}
