package programs

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheUsersOwnAndTheNewestComeFirst(t *testing.T) {
	onPath := t.TempDir()
	t.Setenv("PATH", ".:"+onPath)
	t.Setenv("XDG_DATA_HOME", t.TempDir())
	write := func(dir, name string) string {
		require.NoError(t, os.MkdirAll(dir, 0o755))
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), nil, 0o755))
		return filepath.Join(dir, name)
	}
	find := func() string {
		path, _ := Find("engine", "engine-v*-x")
		return path
	}
	t.Chdir(filepath.Dir(write(t.TempDir(), "engine")))
	assert.Empty(t, find(), "a checkout does not choose the engine")
	write(onPath, "engine-v1.9.0-x")
	write(onPath, "engine-v1.20.0-x.debug")
	assert.Equal(t, write(onPath, "engine-v1.16.1-x"), find())
	plain := write(onPath, "engine")
	assert.Equal(t, plain, find())
	assert.Equal(t, write(OwnDir(), "engine"), find())
	if os.Geteuid() == 0 {
		require.NoError(t, os.Chown(os.Getenv("XDG_DATA_HOME"), 4242, 4242))
		assert.Equal(t, plain, find(), "nor does another user")
	}
}

func TestTheRemedyFitsTheDistribution(t *testing.T) {
	for release, want := range map[string]string{
		"NAME=\"Linux Mint\"\nID=linuxmint\nID_LIKE=\"ubuntu debian\"\n": "apt install runc`",
		"ID=\"rocky\"\nID_LIKE=\"rhel centos fedora\"\n":                 "dnf install runc`",
		"ID=arch":  "pacman -S runc`",
		"ID=nixos": "install the package runc",
	} {
		assert.Contains(t, installRemedy(release, "runc"), want)
	}
}
