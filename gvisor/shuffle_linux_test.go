package gvisor_test

import (
	"bytes"
	_ "embed"
	"encoding/json"
	"fmt"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

//go:embed testdata/shuffle.py
var shuffle string

// A round is some file operations, each with its error if it had one, and the tree that they left.
type round struct{ Steps, Tree []string }

func TestRandomOperationsMatchAPlainDirectory(t *testing.T) {
	testenv.NeedRoot(t)
	matchPlainDirectory(t)
}

func TestRandomOperationsMatchAPlainDirectoryWithoutRoot(t *testing.T) {
	runsc := testenv.Tool(t, "runsc")
	sidecars, _ := filepath.Glob(filepath.Join(filepath.Dir(runsc), "gvisor-bin"))
	testenv.RunRootless(t, matchPlainDirectory, append(sidecars, runsc)...)
}

// matchPlainDirectory gives each seed a directory in the root and one in a volume.
func matchPlainDirectory(t *testing.T) {
	const firstSeed, seeds, rounds = 40, 16, 6
	planning := exec.CommandContext(t.Context(), testenv.Tool(t, "python3"), "-Sc", shuffle,
		"plan", t.TempDir(), strconv.Itoa(firstSeed), strconv.Itoa(seeds), strconv.Itoa(rounds))
	planning.Stderr = t.Output()
	output, err := planning.Output()
	require.NoError(t, err)
	var plans map[int][]round
	require.NoError(t, json.Unmarshal(output, &plans))

	b := createNamed(t, openManager(t), sandbox.Spec{})
	for n := range rounds {
		running, resumed := map[string]round{}, map[string]round{}
		for seed, plan := range plans {
			for _, top := range []string{"/w/", "/v/"} {
				dir := fmt.Sprint(top, seed)
				running[dir] = plan[n]
				// A look at a tree fills gVisor's caches, so every other round starts without one.
				if (seed+n)%2 == 0 || n == rounds-1 {
					resumed[dir] = round{Steps: []string{}, Tree: plan[n].Tree}
				}
			}
		}
		b.replay(fmt.Sprint("in round ", n), running)
		b.pauseAndResume()
		b.replay(fmt.Sprint("on the resume after round ", n), resumed)
	}
}

// replay does a round in each directory, and ends the test if any comes out otherwise.
func (b *named) replay(when string, want map[string]round) {
	b.t.Helper()
	input, err := json.Marshal(want)
	require.NoError(b.t, err)
	result, err := b.Exec(b.t.Context(), sandbox.Cmd{
		Args: []string{"python3", "-Sc", shuffle, "replay"}, User: "0", Dir: "/", Stdin: bytes.NewReader(input),
	})
	require.NoError(b.t, err)
	require.Zero(b.t, result.ExitCode, "%s: %s", when, result.Stderr)
	var got map[string]round
	require.NoError(b.t, json.Unmarshal(result.Stdout, &got))
	for dir := range want {
		assert.Equal(b.t, want[dir], got[dir], "%s %s", dir, when)
	}
	if b.t.Failed() {
		b.t.FailNow()
	}
}
