package workspace_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"os/exec"
	"strconv"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/snapshot"
	"github.com/sandbox/sandbox/workspace"
)

const applyAndDie = "apply-and-die"

func TestMain(m *testing.M) {
	if len(os.Args) != 6 || os.Args[1] != applyAndDie {
		os.Exit(m.Run())
	}
	if err := applyUntil(os.Args[2], os.Args[3], snapshot.ID(os.Args[4]), snapshot.ID(os.Args[5])); err != nil {
		log.Fatal(err)
	}
}

func applyUntil(step, dir string, base, after snapshot.ID) error {
	ctx := context.Background()
	n, err := strconv.Atoi(step)
	if err != nil {
		return err
	}
	store, err := snapshot.Open(dir, snapshot.Options{})
	if err != nil {
		return err
	}
	ws, err := workspace.Open(ctx, store, base)
	if err != nil {
		return err
	}
	changes, err := ws.Changes(ctx, after, workspace.Gate{})
	if err != nil {
		return err
	}
	at(n, func() {
		_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
	}, func() { err = changes.Apply(ctx, workspace.Review{}) })
	return err
}

func TestApplyIsAllOrNothingWhenItsProcessIsKilled(t *testing.T) {
	f := busy(t)
	id, before, after := f.after(), f.read(f.host), f.read(f.guest)
	for step := 1; ; step++ {
		f.reset(before)
		output, err := exec.Command(os.Args[0], applyAndDie, fmt.Sprint(step), f.scratch+"/store", string(f.ws.Snapshot()),
			string(id)).CombinedOutput()
		if err == nil {
			require.Greater(t, step, 30)
			require.Equal(t, after, f.read(f.host))
			return
		}
		require.EqualError(t, err, "signal: killed", "%s", output)
		require.NoError(t, f.open())
		require.Contains(t, []files{before, after}, f.read(f.host), "step %d", step)
	}
}
