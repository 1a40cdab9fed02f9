package firecracker_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/firecracker"
)

func TestGrownMemoryIsSavedAndCanBeGivenBack(t *testing.T) {
	f := open(t, firecracker.Options{})
	sb := f.createFrom(sandbox.Spec{Name: "grown", Persistence: sandbox.Memory, Limits: small})
	resize := func(mebibytes int64) error { return sb.Resize(t.Context(), sandbox.Limits{Memory: mebibytes << 20}) }
	require.NoError(t, resize(320))
	// This is more than the machine booted with.
	want := f.output(sb, "yes 0123456789abcde | head -c 1048576 >/unit; "+
		"for i in $(seq 200); do cat /unit; done >/dev/shm/ballast; wc -c </dev/shm/ballast; "+sumBallast)
	assert.Contains(t, want, "209715200\n")
	require.NoError(t, sb.Pause(t.Context()))

	sb, err := f.Resume(t.Context(), "grown", sandbox.Spec{})
	require.NoError(t, err)
	assert.Equal(t, want, f.output(sb, "wc -c </dev/shm/ballast; "+sumBallast+"; rm /dev/shm/ballast"))
	require.NoError(t, resize(64))
	assert.Less(t, f.kibibytes(f.monitor(), "Anonymous"), 200<<10)
	require.NoError(t, resize(400))
	assert.Equal(t, "held\n", f.output(sb, "dd if=/dev/zero of=/dev/null bs=350M count=1 && echo held"))
	assert.ErrorIs(t, sb.Resize(t.Context(), sandbox.Limits{CPUs: 2}), errors.ErrUnsupported)
	require.NoError(t, sb.SetPersistence(t.Context(), sandbox.Ephemeral, ""))
}
