//go:build linux

package main

import (
	"bytes"
	"crypto/sha512"
	"fmt"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testutil/imagetest"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

// A site is a mock with the layout of gVisor's releases.
type site struct{ dir, url string }

func startSite(t *testing.T) site {
	dir := t.TempDir()
	server := httptest.NewServer(http.FileServer(http.Dir(dir)))
	t.Cleanup(server.Close)
	return site{dir, server.URL}
}

// publish adds a file to a release, with its sum beside it, and returns the file's path.
func (s site) publish(t *testing.T, release, name string, data []byte) string {
	machine, err := exec.CommandContext(t.Context(), "uname", "-m").Output()
	require.NoError(t, err)
	path := filepath.Join(s.dir, release, strings.TrimSpace(string(machine)), name)
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
	require.NoError(t, os.WriteFile(path, data, 0o600))
	require.NoError(t, os.WriteFile(path+".sha512", fmt.Appendf(nil, "%x  %s\n", sha512.Sum512(data), name), 0o600))
	return path
}

func TestInstallGivesAWorkingGVisor(t *testing.T) {
	u, s := newUser(t), startSite(t)
	runsc, err := os.ReadFile(testenv.Tool(t, "runsc-older"))
	require.NoError(t, err)
	s.publish(t, "20260223", "runsc", runsc)
	packaged := t.TempDir()
	require.NoError(t, os.Symlink(testenv.Tool(t, "runsc-2022"), filepath.Join(packaged, "runsc")))
	u.env = append(u.env, "PATH="+bin+":"+packaged)
	assert.Contains(t, u.run("run", "true").stderr, "first run `sandbox install gvisor`")

	got := u.run("install", "gvisor", "--from", s.url, "--release", "20260223")
	require.Zero(t, got.status, got.stderr)
	for _, want := range []string{"1\n", "2\n"} {
		got = u.run("run", "--name", "kept", "--", "sh", "-c", "echo >>/count; wc -l </count")
		assert.Equal(t, outcome{stdout: want}, got)
	}
	assert.Contains(t, u.run("doctor").stdout, "\nLinux programs can run, on gvisor.\n")
}

func TestInstallTakesOnlyWhatItHasVerified(t *testing.T) {
	u, s, data := newUser(t), startSite(t), t.TempDir()
	u.env = append(u.env, "XDG_DATA_HOME="+data)
	compress := exec.CommandContext(t.Context(), testenv.Tool(t, "busybox"), "bzip2", "-c")
	compress.Stdin = bytes.NewReader(imagetest.Tar(t,
		imagetest.File("./runsc", 0o755, "#!/bin/sh\necho runsc version release-20260817.0"),
		imagetest.File("./gvisor-bin/gvisor_sentry", 0o4755, ""), imagetest.File("containerd-shim-runsc-v1", 0o755, ""),
		imagetest.File("gvisor-bin/../../../outside", 0o755, "")))
	archive, err := compress.Output()
	require.NoError(t, err)
	published := s.publish(t, "latest", "gvisor.tar.bz2", archive)
	installed := func() (files []string) {
		require.NoError(t, filepath.Walk(data, func(_ string, info fs.FileInfo, err error) error {
			if err == nil && !info.IsDir() {
				files = append(files, fmt.Sprint(info.Mode(), " ", info.Name()))
			}
			return err
		}))
		return files
	}
	refuses := func(want string, args ...string) {
		got := u.run(append([]string{"install", "gvisor", "--from", s.url}, args...)...)
		assert.Equal(t, 125, got.status)
		assert.Contains(t, got.stderr, want)
		assert.Empty(t, installed())
	}
	refuses("there is no such release", "--release", "19990101")
	refuses("nothing was installed", "--sha512", "00")
	refuses("only a mirror on loopback", "--from", "http://mirror.test")
	require.NoError(t, os.WriteFile(published, append(archive, 0), 0o600))
	refuses("nothing was installed")
	require.NoError(t, os.Remove(published+".sha512"))
	refuses("cannot be verified")

	s.publish(t, "latest", "gvisor.tar.bz2", archive)
	for range 2 {
		assert.Contains(t, u.run("install", "gvisor", "--from", s.url).stdout, "release-20260817.0 is at "+data)
		assert.Equal(t, []string{"Lrwxrwxrwx runsc", "-rwxr-xr-x gvisor_sentry", "-rwxr-xr-x runsc"}, installed())
	}
}
