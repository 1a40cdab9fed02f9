package firecracker_test

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/firecracker"
)

func TestSixteenMountsOutlastAPauseAndACrash(t *testing.T) {
	f := open(t, firecracker.Options{})
	sb := f.createFrom(sandbox.Spec{Name: "many", Persistence: sandbox.Memory, Limits: small})
	var want strings.Builder
	mount := func(first, last int) {
		for n := first; n <= last; n++ {
			f.output(sb, fmt.Sprintf("mkdir -p /source/d; echo %d >/source/d/file", n))
			id, err := sb.Snapshot(t.Context(), sandbox.SnapshotOptions{Dir: "/source"})
			require.NoError(t, err)
			require.NoError(t, sb.Mount(t.Context(), sandbox.Mount{Path: fmt.Sprintf("/m%02d", n), Snapshot: id}))
			fmt.Fprintln(&want, n)
		}
	}
	mount(1, 10)
	require.NoError(t, sb.Pause(t.Context()))
	sb, err := f.Resume(t.Context(), "many", sandbox.Spec{})
	require.NoError(t, err)
	mount(11, 16)
	assert.Equal(t, want.String(), f.output(sb, "cat /m*/d/file"))
	assert.ErrorIs(t, sb.Mount(t.Context(), sandbox.Mount{Path: "/m17"}), sandbox.ErrLimit)

	// To salvage a renamed directory takes the disk below it.
	f.output(sb, "for m in /m*; do mv $m/d $m/renamed; done; sync")
	monitor, err := os.FindProcess(f.monitor())
	require.NoError(t, err)
	require.NoError(t, monitor.Kill())
	<-sb.Done()
	sb, err = f.Resume(t.Context(), "many", sandbox.Spec{})
	require.NoError(t, err)
	assert.Equal(t, want.String(), f.output(sb, "cat /m*/renamed/file"))
}
