package runc_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider/providertest"
	"github.com/sandbox/sandbox/runc"
)

func TestConformance(t *testing.T) {
	row := testenv.RowOf("runc")
	providertest.Run(t, providertest.Config{
		Provider: runc.New(runc.Options{}), Features: testenv.RequiredFeatures[row],
		Persistence: testenv.RequiredPersistence[row],
		Observer:    "host", Full: testenv.Full(),
	})
}

func TestConformanceRootless(t *testing.T) {
	testenv.RunRootless(t, TestConformance, testenv.Tool(t, "runc"))
}

func TestARuntimeThatEndsBeforeItReadsItsBundleIsNamed(t *testing.T) {
	testenv.NeedRoot(t)
	binary := filepath.Join(testenv.TempDir(t), "runc")
	script := fmt.Sprintf("#!/bin/sh\ncase \"$*\" in *--bundle*) echo out of order >&2; exit 7; esac\nexec %s \"$@\"\n",
		testenv.Tool(t, "runc"))
	require.NoError(t, os.WriteFile(binary, []byte(script), 0o755))
	spec := sandbox.Spec{Isolation: sandbox.Container, Image: "host"}
	_, err := open(t, runc.Options{Binary: binary}).Create(t.Context(), spec)
	assert.ErrorContains(t, err, "out of order")
}

func TestAResizeLeavesAloneTheHostsTmpfsThatALinkLedToSharedMemory(t *testing.T) {
	testenv.NeedRoot(t)
	dir, image := testenv.TempDir(t), testenv.TempDir(t)
	require.NoError(t, unix.Mount("tmpfs", dir, "tmpfs", 0, "size=1m"))
	t.Cleanup(func() { assert.NoError(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	require.NoError(t, os.WriteFile(filepath.Join(dir, "host"), nil, 0o644))
	require.NoError(t, os.Symlink("/dev/shm", filepath.Join(image, "work")))
	sb, err := open(t, runc.Options{}).Create(t.Context(), sandbox.Spec{
		Isolation: sandbox.Container, Image: "dir:" + image, Binds: []sandbox.Bind{{Host: dir, Guest: "/work"}},
	})
	require.NoError(t, err)
	defer sb.Close()
	_, err = sb.Files().Stat(t.Context(), "/dev/shm/host")
	require.NoError(t, err)

	require.NoError(t, sb.Resize(t.Context(), sandbox.Limits{Memory: 128 << 20}))
	var stat unix.Statfs_t
	require.NoError(t, unix.Statfs(dir, &stat))
	assert.EqualValues(t, 1<<20, int64(stat.Blocks)*stat.Bsize)
}
